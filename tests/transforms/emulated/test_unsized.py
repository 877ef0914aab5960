"""Where a size is unbounded, plain torch.compile breaks the graph and goes on with the real tensor."""

import pytest
import torch

import rewriter
from rewriter.engine.rule import Example
from rewriter.runtime import Untraceable

INPUTS = [torch.arange(12.0).view(3, 4).cos() + shift for shift in (-0.3, 0.6, 1.4)]
START = "n = (x.abs().sum() + 2).long()\nframes = torch.zeros((2, n, 4))\n"


def compiled_pair(define, forward):
    model = define(Example(START + forward).source()).Model
    rewritten = rewriter.rewrite(model())
    assert "rt.emulate(torch.zeros)" in str(rewriter.report(rewritten))
    torch._dynamo.reset()
    return model(), torch.compile(rewritten, backend="eager")


@pytest.mark.parametrize(
    "forward",
    [
        "frames[1, :2] = x[:2]\nreturn frames + 1",
        "frames.add_(x[0])\nreturn frames[:, :2]",
        "view = frames.transpose(0, 2)\nview[0] = x[0, :2]\nreturn frames * 2",
        "frames.view(-1)[0] = x[0, 0]\nreturn frames * 2",
    ],
    ids=["assignment", "method", "through a postponed view", "through a real view"],
)
def test_a_change_in_place_is_kept(define, forward):
    original, compiled = compiled_pair(define, forward)
    for x in INPUTS:
        torch.testing.assert_close(compiled(x), original(x), rtol=0, atol=0)


def test_a_postponed_result_is_refused_once_its_source_has_changed(define):
    _, compiled = compiled_pair(define, "earlier = frames + 1\nframes[0, 0] = x[0]\nreturn earlier * 2")
    with pytest.raises(Untraceable, match="after its source was changed"):
        compiled(INPUTS[0])
