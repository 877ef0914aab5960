"""What release 0.1.0 wrote still opens, and gives the same numbers. `make_fixtures.py` wrote the files."""

import copy
import json
import pickle
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support.commands import run, write
from support.modules import import_file
from support.replay import assert_same

import rewriter
from rewriter import runtime
from rewriter.checker.call_files import load_calls
from rewriter.delivery.bundling import bundle, extend
from rewriter.delivery.package.folder import MANIFEST, earlier_files
from rewriter.engine.registry import all_rules
from rewriter.sources.module import SourceModule

SOURCE = Path(__file__).with_name("inputs") / "released_models.py"
RELEASED = Path(__file__).with_name("v0_1_0")
HELPERS = (RELEASED / "patched/trace_helpers.py").read_text()


@pytest.fixture(scope="module")
def stock():
    return import_file(SOURCE, "released_models")


@pytest.fixture
def calls(stock):
    return [(x,) for x in stock.calls()]


def test_the_names_of_the_runtime_resolve():
    names = (RELEASED / "runtime_names.txt").read_text().split()
    assert len(names) == 100 and [name for name in names if not hasattr(runtime, name)] == []
    assert set(names) <= bundle().names


def test_the_names_of_the_rules_resolve():
    names = (RELEASED / "rule_names.txt").read_text().split()
    assert len(names) == 72 and set(names) - set(all_rules()) == set()


@pytest.mark.filterwarnings("error::rewriter.RewriteWarning")
def test_a_pickled_model_traces_and_is_restored(stock, calls):
    model = pickle.loads((RELEASED / "model.pickle").read_bytes())
    assert callable(runtime.recurrent), "a module took the place of the helper"
    assert_same(stock.build(), model, calls)
    assert_same(stock.build(), pickle.loads(pickle.dumps(model)), calls, ["eager"])
    assert "value-check" in str(rewriter.report(model))
    rewriter.restore(model)
    assert [type(layer) for layer in model] == [type(layer) for layer in stock.build()]
    assert_same(stock.build(), model, calls, ["eager"])


def test_a_number_that_a_compiled_call_left_on_a_module_unpickles():
    assert pickle.loads(b"crewriter.runtime.number\nNumber\n.")(torch.tensor(3)).real() == 3


def test_the_setter_of_a_parametrized_weight_unpickles():
    """torch pickles no parametrized layer, but it does pickle the layer's `parametrizations`, which hold this."""
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    runtime.keep_parametrizations(layer)
    pickled = pickle.dumps(layer.parametrizations, protocol=2)
    released = pickled.replace(b"rewriter.runtime.torchax.constants\n", b"rewriter.runtime.jax_constants\n")
    assert released != pickled
    weight = pickle.loads(released).weight
    weight.right_inverse(torch.ones(2, 2))
    torch.testing.assert_close(weight(), torch.ones(2, 2))


def test_a_pickled_fx_graph_runs(stock):
    graph = pickle.loads((RELEASED / "graph.pickle").read_bytes())
    for x in (*stock.calls(), torch.ones(5, 2)):
        assert torch.equal(graph(x), stock.Shaped()(x))


def test_a_rewritten_file_traces(stock, calls):
    written = import_file(RELEASED / "rewritten_models.py")
    bad_calls, errors = [(torch.full((2, 3), 100.0),)], [RuntimeError("too large")]
    assert_same(stock.build(), written.build(), calls, bad_calls=bad_calls, traced_errors=errors)
    assert_same(stock.Shaped(), written.Shaped(), calls)


def test_a_file_rewritten_for_fx_traces(stock):
    written = import_file(RELEASED / "rewritten_for_fx.py")
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(written.Shaped()))
    for x in stock.calls():
        assert torch.equal(graph(x), stock.Shaped()(x))


def public_names(text):
    return {name for name in SourceModule(text, "trace_helpers.py").definitions if name[0] != "_"}


@pytest.fixture
def patched_package(tmp_path, monkeypatch):
    """Each copy has a name of its own, since dynamo caches modules by name."""
    folder = tmp_path / f"patched_{tmp_path.name}"
    for file in (RELEASED / "patched").glob("*.py"):
        write(folder, {file.name: file.read_text().replace("from patched import", f"from {folder.name} import")})
    monkeypatch.syspath_prepend(tmp_path)
    return folder


class Gated(torch.nn.Module):
    def __init__(self, helpers):
        super().__init__()
        self.check, self.choose = helpers.assert_true, helpers.tensor_cond

    def forward(self, x):
        self.check(x.max() < 99, "too large")
        return self.choose(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize("emulated", [[], ["staged"]])
def test_the_helpers_of_a_patch_are_extended_and_lose_no_name(stock, calls, patched_package, emulated):
    earlier = f"{HELPERS}\n\ndef _twice(x):\n    return 2 * x\n\n\ndef retired(x):\n    return _twice(truth(x))\n"
    text = extend(SourceModule(earlier, "trace_helpers.py"), ["assert_true", "tensor_cond", *emulated]).text
    assert public_names(earlier) <= public_names(text)
    assert emulated or text.count("\n") < earlier.count("\n") + 200
    (patched_package / "trace_helpers.py").write_text(text)
    gate, peak, helpers = (import_module(f"{patched_package.name}.{n}") for n in ("gate", "peak", "trace_helpers"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(gate.Gate(), peak.Peak(), Gated(helpers))
    assert_same(stock.build()[:2].append(Gated(runtime)), model, calls)
    assert helpers.retired(1) == 2


def test_a_package_is_recognised_by_its_manifest(tmp_path):
    shutil.copy(RELEASED / MANIFEST, tmp_path)
    assert {MANIFEST, "trace_runtime.py", "modeling_toy_rewritten.py"} <= earlier_files(tmp_path)


def test_a_file_of_calls_loads(calls):
    torch.testing.assert_close([call.args for call in load_calls(RELEASED / "calls.safetensors")], calls)


def fields(value, path=""):
    """The path and the type of each value in a JSON document."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    return {(path, type(value).__name__)}


def test_the_check_report_keeps_its_fields(stock, calls):
    released, gate = json.loads((RELEASED / "check.json").read_text()), stock.build()[0]
    report = rewriter.check(gate, rewriter.rewrite(copy.deepcopy(gate)), calls)
    report = json.loads(json.dumps(report.to_dict()))
    assert fields(released) - fields(report) == set() and report["ok"] is released["ok"] is True


def test_the_scan_report_keeps_its_fields_and_its_blockers(capsysbinary, monkeypatch):
    monkeypatch.chdir(SOURCE.parent)
    released = json.loads((RELEASED / "scan.json").read_text())
    report = json.loads(run(capsysbinary, "scan", SOURCE.name, "--format", "json", "--no-cache").out)
    assert fields(released) - fields(report) == set()
    before, now = ({(d["path"], d["line"], d["fix"]) for d in r["diagnostics"]} for r in (released, report))
    assert before <= now
