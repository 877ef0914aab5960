"""A function that is passed to other code is followed, or reported where it keeps state."""

import warnings

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

OUTSIDE = """
import functools
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    calls = 0

    def forward(self, x):
        return x * 2 if x.sum() > 0 else -x

class Helper:
    def flip(self, x):
        return x * 2 if x.sum() > 0 else -x

def flip(x, scale=2):
    return x * scale if x.sum() > 0 else -x

def update(layer):
    layer.calls = getattr(layer, "calls", 0) + 1

def counted(total, layer):
    layer.calls += 1
    return total
"""
INIT = "self.layers, self.helper = nn.ModuleList([Block(), Block()]), Helper()"
CALLS = [(torch.ones(2, 4),), (-torch.ones(2, 4),), (torch.tensor([[1.0] * 4, [-2.0] * 4]),)]


@pytest.mark.parametrize(
    "forward",
    [
        "return torch.stack(list(map(flip, x.unbind())))",
        "return torch.stack(list(map(flip, x.unbind(), (3, 4))))",
        "return torch.stack(list(map(self.helper.flip, x.unbind())))",
        "return torch.stack(list(map(self.layers[0], x.unbind())))",
        "a, b = map(lambda row: row * 2, x.unbind())\nreturn a if b.sum() > 0 else -a",
        "return x * list(map(type, self.layers)).count(Block) + self.layers[0](x)",
    ],
)
def test_map_reaches_the_rewritten_function(define, forward):
    module = define(Example(forward, INIT, OUTSIDE).source())
    assert_same(module.Model(), rewriter.rewrite(module.Model(), strict=True), CALLS)


@pytest.mark.parametrize(
    "write",
    [
        "list(map(update, self.layers))",
        "self.layers.apply(update)",
        "functools.reduce(counted, self.layers, 0)",
        "functools.partial(counted, 0)(self.layers[0])",
        "checkpoint(counted, x, self.layers[0], use_reentrant=False)",
    ],
)
def test_state_that_a_passed_function_writes_is_refused(define, write):
    module = define(Example(f"{write}\nreturn x * self.layers[0].calls", INIT, OUTSIDE).source())
    with pytest.raises(rewriter.RefusedError, match="calls` is kept for the next call"):
        rewriter.rewrite(module.Model(), strict=True)


@pytest.mark.parametrize(
    "held",
    [
        "dict(y=y)['y']",
        "collections.OrderedDict(y=y)['y']",
        "list(itertools.chain([y]))[0]",
        "functools.reduce(lambda first, _: first, [y, x])",
        "sum([[y]], [])[0]",
    ],
)
@pytest.mark.parametrize("changed", ["y", "held"])
def test_a_tensor_that_passes_through_a_container_keeps_its_memory(define, held, changed):
    forward = f"y = x.clone()\nheld = {held}\nif x.sum() > 0:\n    {changed}.mul_(2)\nreturn y + held"
    module = define(Example(forward, outside="import collections, functools, itertools").source())
    with warnings.catch_warnings(action="ignore"):
        model = rewriter.rewrite(module.Model())
    assert_same(module.Model(), model, CALLS, ["eager"] if rewriter.report(model).refusals else ["eager", "compile"])


def test_a_branch_that_runs_a_lazy_map_with_effects_is_refused(define):
    forward = "y = x.clone()\nlater = map(lambda t: t.mul_(3), [y])\nif x.sum() > 0:\n    y = y + sum(later)\nreturn y"
    with pytest.raises(rewriter.RefusedError, match="advances `later`"):
        rewriter.rewrite(define(Example(forward).source()).Model(), strict=True)
