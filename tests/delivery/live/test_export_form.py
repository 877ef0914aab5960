"""With no target, export gets a plain body where other tracers need the emulator."""

import copy

import pytest
import torch
from support.modules import load_case
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example


def nodes_of(model, call):
    return [str(node.target) for node in torch.export.export(model, call).graph.nodes]


def test_export_takes_the_same_graph_as_with_its_own_target():
    case = load_case("fixable", "moe_active_experts")
    original, calls = case.build(), case.calls()
    general = rewriter.rewrite(copy.deepcopy(original))
    assert "emulated" in [finding.tier for finding in rewriter.report(general).findings]
    own = rewriter.rewrite(copy.deepcopy(original), target="export")
    assert nodes_of(general, calls[0]) == nodes_of(own, calls[0])
    assert_same(original, general, calls, ("eager", "onegraph", "export"))


def test_a_function_with_no_return_ends_after_its_body_for_export(define):
    helper = "def add_peak(x, out):\n    out += x.max().item()"
    original = define(Example("out = x.clone()\nadd_peak(x, out)\nreturn out", outside=helper).source()).Model()
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), strict=True), [(torch.arange(4.0),)])


@pytest.mark.parametrize("target", [None, "compile"])
def test_a_function_that_imports_torch_for_itself(define, target):
    body = "print('called')\nimport torch\nreturn torch.sin(x) * x.max().item()"
    original = define(Example(body).source()).Model()
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), target=target), [(torch.arange(4.0),)])


def test_eager_mode_runs_the_plain_body(monkeypatch):
    case = load_case("fixable", "moe_active_experts")
    original, calls = case.build(), case.calls()
    general = rewriter.rewrite(copy.deepcopy(original))
    monkeypatch.setattr(rewriter.runtime, "masked_iter", None)  # Only the emulated loop calls this.
    assert_same(original, general, calls, ("eager",))


def test_a_function_that_converts_constants_for_jax_has_a_plain_body_too(define):
    original, call = define(Example("return x * x.max().item() + torch.arange(4)").source()).Model(), (torch.ones(4),)
    general, own = (rewriter.rewrite(copy.deepcopy(original), target=target) for target in (None, "export"))
    assert nodes_of(general, call) == nodes_of(own, call)
