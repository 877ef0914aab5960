"""`verify="trace"`, and `strict=True` with example inputs, try the result under its tracers."""

import pytest
import torch

import rewriter

MODEL = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
"""
EXAMPLE = (torch.ones(2, 4),)


@pytest.fixture
def written(define):
    return lambda *lines: define(MODEL + "".join(f"        {line}\n" for line in lines))


def test_the_report_says_what_was_tried_and_what_an_export_pins(written):
    module = written("x = x + torch.ones(4)", "return x * 2 if x.sum() > 0 else x")
    assert "No tracer was tried" in str(rewriter.report(rewriter.rewrite(module.Model(), EXAMPLE)))
    report = rewriter.report(rewriter.rewrite(module.Model(), {"x": EXAMPLE[0]}, strict=True))
    assert report.trials == (("compile", "ok", ""), ("export", "ok", "pins dimension 1 of x"))
    assert "export: ok (pins dimension 1 of x)" in str(report)


def test_a_failure_is_a_refusal_at_the_line_of_the_original(written):
    module = written("if x.sum() > 0:", "    x = x * 2", "x = x + 1", "return x * ((x + 1).data_ptr() % 2 + 1)")
    model = module.Model()
    with pytest.raises(rewriter.RefusedError, match=rf"{module.__file__}:8: refused \[trace\] .* export"):
        rewriter.rewrite(model, EXAMPLE, target="export", strict=True)
    assert type(model) is module.Model
    assert not rewriter.report(rewriter.rewrite(model, EXAMPLE, target="export", strict=True, verify=False)).trials


def test_other_results_are_a_refusal(written):
    module = written("return x * (2 if getattr(torch.compiler, 'is_' + 'exporting')() else 1)")
    with pytest.warns(rewriter.RewriteWarning, match="gives other results"):
        model = rewriter.rewrite(module.Model(), EXAMPLE, target="export", verify="trace")
    assert rewriter.report(model).refusals[-1].blocks == ("export",)


def test_an_edit_that_spoils_a_trace_is_dropped(define):
    module = define(MODEL.replace("self, x", "self, positions") + "        return positions / (positions.max() + 1)")
    model = rewriter.rewrite(module.Model(), (torch.arange(4) + 4,), target="export", unsafe=True, strict=True)
    report = rewriter.report(model)
    assert not report.edits and "were dropped" in report.findings[-1].reason and report.trials[0][1] == "ok"
    assert torch.equal(model(torch.tensor([1, 3])), torch.tensor([0.25, 0.75]))
