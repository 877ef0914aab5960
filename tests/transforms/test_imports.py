"""Rules share code only through files that hold no rule."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

from rewriter import transforms
from rewriter.engine.registry import all_rules

FOLDER = Path(transforms.__file__).parent


def imported_names(source, package):
    """Return what the source may import, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return names


@pytest.fixture(scope="module")
def imports():
    """For each module of the folder, the others that it imports."""
    found = {}
    for path in FOLDER.rglob("*.py"):
        package = ".".join([transforms.__name__, *path.parent.relative_to(FOLDER).parts])
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        found[name] = imported_names(path.read_text(), package)
    return {name: imported & found.keys() for name, imported in found.items()}


def test_no_rule_imports_the_file_of_another(imports):
    files = {rule.run.__module__ for rule in all_rules().values()}
    assert {name: imports[name] & files for name in files if imports[name] & files} == {}


def test_there_is_no_import_cycle(imports):
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()  # Its `CycleError` lists the cycle.


def test_the_search_finds_each_form_of_import():
    source = "import a.b\nfrom a import c\n\ndef f():\n    from . import d\n    from .e import g"
    assert {"a.b", "a.c", "a.d", "a.e"} <= imported_names(source, "a")
