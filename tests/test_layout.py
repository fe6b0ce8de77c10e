"""Imports in common/ point one way. The table of layers is the one in CONTRIBUTING.md."""

import ast
import graphlib
import importlib.util
import re
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT

ROWS = re.findall(r"^\| (\d) \| (.*?) \|", (ROOT / "CONTRIBUTING.md").read_text(), re.MULTILINE)
LAYERS = {
    "common." + name.strip("/").replace("/", "."): int(layer)
    for layer, row in ROWS
    for name in re.findall("`(.*?)`", row)
}


def imports(root):
    """Each module of common/, and those that it imports anywhere in its text."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.glob("common/**/*.py")
    }
    graph = {}
    for module, path in paths.items():
        package, named = ".".join(path.relative_to(root).parts[:-1]), set()
        lazy = path.with_suffix(".pyi")  # the names that a package imports when they are used
        for node in ast.walk(ast.parse(path.read_text() + (lazy.read_text() if lazy.exists() else ""))):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                named |= {name if (name := f"{source}.{alias.name}") in paths else source for alias in node.names}
        assert not [name for name in named if name.startswith("train_")], f"{module} imports a script"
        graph[module] = named & paths.keys()
    del graph["common"]
    return graph


def entry(module):
    """The name in the table that a module falls under."""
    names = [name for name in LAYERS if f"{module}.".startswith(f"{name}.")]
    assert names, f"{module} is in no layer"
    return max(names, key=len)


def check(root):
    graph, between_entries = imports(root), {name: set() for name in LAYERS}
    for module, targets in graph.items():
        between_entries[entry(module)] |= {entry(target) for target in targets} - {entry(module)}
        for target in targets:
            assert LAYERS[entry(target)] <= LAYERS[entry(module)], f"{module} imports {target} from a higher layer"
    graphlib.TopologicalSorter(graph).prepare()
    graphlib.TopologicalSorter(between_entries).prepare()
    assert LAYERS.keys() <= graph.keys()


def test_imports_point_one_way():
    check(ROOT)


@pytest.mark.parametrize(
    "file, line, error",
    [
        ("layers.py", "from common import pretrained", "higher layer"),
        ("checkpoint/writing.py", "from ..data.pairs import open_pairs", "higher layer"),
        ("run/stopping.py", "import common.run.loop", "cycle"),
        ("domains/mri.py", "from common.data.tree import walk", "cycle"),
        ("newcomer.py", "pass", "no layer"),
    ],
)
def test_a_wrong_import_is_noticed_even_inside_a_function(tmp_path, file, line, error):
    shutil.copytree(ROOT / "common", tmp_path / "common", ignore=shutil.ignore_patterns("*.gz", "*.pyc"))
    with open(tmp_path / "common" / file, "a") as source:
        source.write(f"\ndef hidden():\n    {line}\n")
    with pytest.raises((AssertionError, graphlib.CycleError), match=error):
        check(tmp_path)


def test_contributing_has_a_line_for_each_module():
    listed, folder = set(), ""
    for indent, name in re.findall(r"^(  |    )(\S+(?:/|\.py))(?: |$)", (ROOT / "CONTRIBUTING.md").read_text(), re.M):
        folder = folder if indent == "    " else name if name.endswith("/") else ""
        listed |= {folder + name} if name.endswith(".py") else set()
    modules = ROOT.glob("common/**/[!_]*.py")
    assert listed == {path.relative_to(ROOT / "common").as_posix() for path in modules}


def test_one_package_imports_torch_xla():
    sources = [path for pattern in ("*.py", "common/**/*.py", "benchmarks/*.py") for path in ROOT.glob(pattern)]
    assert {path.parent for path in sources if "torch_xla" in path.read_text()} == {ROOT / "common/backend/xla"}


def test_the_default_method_comes_first():
    method = re.search(r"^# -+ network$(.*?)^# =+$", (ROOT / "train_dit.py").read_text(), re.MULTILINE | re.DOTALL)[1]
    assert all(f"def {name}(" in method for name in ("forward", "loss", "generate", "main"))


def test_the_default_run_does_not_import_what_it_does_not_use(tmp_path):
    listing = "import atexit, sys; atexit.register(lambda: print(*(m for m in sys.modules if m.startswith('common'))))"
    code = f"{listing}; import train_dit; train_dit.main()"
    flags = ("--max_steps", "1", "--batch_size", "2", "--model", "DiT-Nano", "--output_dir", tmp_path)
    out = subprocess.run(
        [sys.executable, "-c", code, *flags], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    loaded = out.splitlines()[-1].split()
    unused = ("common.evaluation", "common.convert", "common.text", "common.data.shards", "common.domains.")
    assert "common.run.loop" in loaded and [name for name in loaded if name.startswith(unused)] == []
