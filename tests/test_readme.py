"""The README's own commands, and the installed package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
from PIL import Image

from helpers import QUIET, ROOT, run, steps_saved

README = (ROOT / "README.md").read_text()
TINY = {
    "train_tae.py": "--model tae_nano --resolution 8",
    "train_dit.py": "--model DiT-Nano --resolution 8",
    "train_speedup.py": "",
    "train_get.py": "--model GET-Nano --num_pairs 20",
    "examples/train_classifier.py": "--resolution 8",
}


def test_the_readme_s_chain_and_its_python_run_as_printed(tmp_path, monkeypatch):
    quick_start = re.search(r"&& (accelerate launch .*)", README)[1]
    chain = re.search(r"## The other scripts.*?```bash\n(.*?)```", README, re.DOTALL)[1]
    for line in (quick_start, *chain.splitlines()):
        words = shlex.split(re.sub(r"^(accelerate launch|python -m|python) ", "", line), comments=True)
        smaller = (*TINY[words[0]].split(), *QUIET, "--max_steps", 10) if words[0] in TINY else ("--num", 8)
        result = run(*words, *smaller, cwd=tmp_path)
        if words[0] == "common.eval_fid":
            assert re.search(r"^fid +\d", result.out, re.MULTILINE)
    assert {path.name: steps_saved(path) for path in (tmp_path / "runs").iterdir()} == dict.fromkeys(
        ("tae", "dit", "latent", "speedup", "get", "classifier"), [10]
    )
    assert "common.eval_fid" in chain and Image.open(tmp_path / "samples.png").size > (8, 8)

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], names)
    assert all(isinstance(image, Image.Image) for image in names["images"]) and np.std(names["images"]) > 0


def test_ci_runs_the_readme_s_test_command():
    assert re.search(r"^python3 -m venv .*pytest.*$", README, re.MULTILINE)[0] in (ROOT / ".ci/run").read_text()


def test_links_in_the_docs_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, *link.partition("#")[::2])
        for page in pages
        for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                page,
                anchor,
            )


def test_the_wheel_alone_trains_on_its_bundled_data(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "docs")
    )
    subprocess.run(
        [sys.executable, "-c", "import setuptools.build_meta as b; b.build_wheel('..')"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    shutil.rmtree(source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert len(list(tmp_path.glob("site/accelerate_configs/*.yaml"))) == 7
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        "site/accelerate_configs/cpu.yaml",
        "-m",
        "train_dit",
    ]
    command += ["--model", "DiT-Nano", "--max_steps", "2", "--sample_every", "0"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert steps_saved(tmp_path / "runs/dit") == [2]
