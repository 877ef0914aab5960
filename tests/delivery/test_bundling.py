import ast
import builtins
import collections
import importlib.util
import subprocess
import sys

import pytest

from rewriter import runtime
from rewriter.delivery.bundling import bundle
from rewriter.sources.module import SourceModule, definitions_in

EXPORTED = runtime.__all__


def imported(text, folder, monkeypatch):
    (folder / "bundled.py").write_text(text)
    spec = importlib.util.spec_from_file_location("bundled", folder / "bundled.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "bundled", module)
    spec.loader.exec_module(module)
    return module


def test_the_whole_bundle_imports_and_has_every_export(tmp_path, monkeypatch):
    module = imported(bundle().text, tmp_path, monkeypatch)
    assert [name for name in EXPORTED if not hasattr(module, name)] == []
    assert not any(line.split()[1].startswith("rewriter") for line in bundle().imports)


def test_top_level_names_are_unique_and_shadow_nothing():
    whole = SourceModule(bundle().text, "bundled.py")
    counts = collections.Counter(name for statement in whole.tree.body for name in definitions_in([statement]))
    assert [name for name, count in counts.items() if count > 1] == []
    assert not bundle().names & {*whole.imports, *dir(builtins)}


def test_each_export_brings_all_that_it_needs(tmp_path):
    for name in EXPORTED:
        (tmp_path / f"only_{name}.py").write_text(bundle([name]).text)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821,F811", tmp_path]
    found = subprocess.run(command, capture_output=True, text=True)
    assert found.returncode == 0, found.stdout + found.stderr


def test_a_small_helper_comes_alone_and_works(tmp_path, monkeypatch):
    small = bundle(["is_tracing"])
    assert "is_tracing" in small.names and "cond" not in small.names
    assert not imported(small.text, tmp_path, monkeypatch).is_tracing()


def test_statements_that_fill_a_table_come_with_it(tmp_path, monkeypatch):
    from rewriter.runtime.emulation.dispatch import HANDLERS

    assert imported(bundle(["emulate"]).text, tmp_path, monkeypatch).HANDLERS.keys() == HANDLERS.keys()


def test_no_names_give_an_empty_module():
    assert bundle([]).definitions == "" and len(ast.parse(bundle([]).text).body) == 2


def test_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match="no_such_helper"):
        bundle(["no_such_helper"])
