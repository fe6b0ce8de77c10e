"""docs/api.md is true of the code, and the scripts keep to it."""

import ast
import importlib
import inspect
import re

import pytest

from helpers import ROOT

SCRIPTS = [*sorted(ROOT.glob("train_*.py")), *sorted(ROOT.glob("examples/train_*.py"))]


def sections():
    """Each module that the page has a heading for, and the code spans under that heading."""
    for section in re.split(r"^## ", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)[1:]:
        module, *spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", section))
        yield module, [" ".join(span.split()) for span in spans]


def find(module, name):
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def signature(function):
    """Without `self` and the types."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def calls():
    """What the page prints as a signature. Examples start with a variable, such as `rng`, or with `common`."""
    for module, spans in sections():
        for span in spans:
            call = re.fullmatch(r"(\w+|[A-Z]\w*\.\w+)(\(.*\))", span)
            if call and span not in ("len(x)", "load(checkpoint)"):
                yield pytest.param(module, *call.groups(), id=call[1])


@pytest.mark.parametrize("module, name, printed", list(calls()))
def test_each_signature_is_the_code_s(module, name, printed):
    assert printed == signature(find(module, name))


def test_each_attribute_exists():
    attributes = [(module, *span.split(".")) for module, spans in sections() for span in spans if is_attribute(span)]
    assert len(attributes) > 5
    for module, owner, name in attributes:
        assert re.search(rf"\b{name}\b *[:=(]", inspect.getsource(find(module, owner))), (owner, name)


def is_attribute(span):
    return re.fullmatch(r"[A-Z]\w*\.\w+", span)


def used_names(text):
    """(module, name) of all that a script takes from common/."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "common":
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name.startswith("common."))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "common":
            yield "common", node.attr
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "layers":
            yield "common.layers", node.attr


def unlisted(text):
    listed = {(module, re.split(r"[.(]", span)[0]) for module, spans in sections() for span in spans}
    return set(used_names(text)) - listed


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_takes_only_the_documented_core_from_few_modules(script):
    assert unlisted(script.read_text()) == set()
    assert len({module for module, _ in used_names(script.read_text())}) <= 8


@pytest.mark.parametrize("line", ["from common.backend import job", "import common.files", "common.sample.main"])
def test_a_private_name_is_noticed(line):
    assert len(unlisted(line)) == 1
