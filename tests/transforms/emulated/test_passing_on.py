"""Numbers and sizes from tensors are followed to wherever they go."""

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

CALLS = [(torch.arange(12.0).view(3, 4).cos() + shift,) for shift in (-0.3, 0.6, 0.1)]
HELPERS = """
def by_parameter(x, count=0):
    return x * 2 if count > 5 else x[:, :count].sum(1, keepdim=True) + x


def by_key(x, **options):
    return x * 2 if options["count"] > 5 else x


def by_getter(x, **options):
    return x * 2 if options.get("count", 0) > 5 else x


def inner(x, scale=1, **kwargs):
    return {callee}(x * scale, **kwargs)


def outer(x, **kwargs):
    return inner(x, scale=3, **kwargs)
"""


@pytest.mark.parametrize("callee", ["by_parameter", "by_key", "by_getter"])
def test_a_number_is_followed_through_keyword_arguments(define, callee):
    example = Example("return outer(x, count=int((x > 0).sum()))", "", HELPERS.format(callee=callee))
    model = define(example.source()).Model
    assert_same(model(), rewriter.rewrite(model(), strict=True), CALLS, ("eager", "onegraph", "export"))


def test_an_unbounded_size_leaves_a_branch_on_any_axis(define):
    forward = """
rows = x.repeat_interleave((x[:, 0] * 3).abs().long() + 1, dim=0)
self.last = rows.unsqueeze(0)
if x.sum() > 0:
    self.last = (rows @ x.T @ x).unsqueeze(0)
return self.last.sum(1)"""
    model = define(Example(forward).source()).Model
    assert_same(model(), rewriter.rewrite(model(), strict=True), CALLS, ("eager", "compile"))


OVER_RANGES = """
pieces, total, iterations, tally = [x[0]], x, 0, torch.zeros(4)
for first, second in zip(firsts, seconds):
    pieces.append(x[first % 3] * second)
    total, iterations = total * 0.5 + first, iterations + 1
    tally.add_(second)
return torch.cat(pieces).sum() + total * iterations + tally"""


@pytest.mark.parametrize(
    ("ranges", "tracers"),
    [
        ("n = (x.sum() * 3).long()\nfirsts, seconds = range(0, n, 2), range(1, n, 2)", ["compile", "export"]),
        ("n = len(x[0][x[0] > 0])\nfirsts, seconds = range(int(x[1, 1] > 0), n), range(n)", ["onegraph", "export"]),
    ],
    ids=["unbounded", "bounded"],
)
def test_a_range_that_is_kept_in_a_variable(define, ranges, tracers):
    model = define(Example(ranges + OVER_RANGES).source()).Model
    rewritten = rewriter.rewrite(model(), strict=True)
    assert "rt.for_each" in str(rewriter.report(rewritten))
    assert_same(model(), rewritten, CALLS, ["eager", *tracers])
