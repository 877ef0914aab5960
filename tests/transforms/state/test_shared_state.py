"""State that a submodule writes lasts for the whole call of the model, for its callers and its second use."""

import copy

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

CHILDREN = """
class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.loss = torch.zeros(()), torch.zeros(())

    def forward(self, x):
        self.mean, self.loss = 0.5 * self.mean + x.mean(), x.sum()
        return x - self.mean

class Scratch(nn.Module):
    def write(self, x):
        self.last = x.mean()

    def read(self):
        return self.last

class Previous(nn.Module):
    last = None

    def forward(self, x):
        y = x if self.last is None else x + self.last
        self.last = x
        return y

class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls

class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.starts = nn.Parameter(torch.zeros(4)), 0

    def start(self, x):
        self.centre.data.copy_(x.mean(0))
        self.starts = 1

    def forward(self, x):
        if self.starts == 0:
            self.start(x)
        return x - self.centre
"""
X = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
CALLS = [(-X,), (X * 2,), (-X * 3,), (X,)]
BRANCH = "if x.sum() > 0:\n    x = self.child(x)\n"


def built(define, child, forward):
    return define(Example(forward, f"self.child = {child}()", CHILDREN).source()).Model()


@pytest.mark.parametrize("target", [None, "export"])
@pytest.mark.parametrize(
    ("child", "forward"),
    [
        ("Average", "return self.child(x) + self.child.loss + self.child.mean"),
        ("Average", f"x = self.child(x) + 9 * x\n{BRANCH}return x"),
        ("Average", f"{BRANCH}return x + self.child.loss"),
        ("Scratch", "self.child.write(x)\nreturn x + self.child.read()"),
        ("Previous", "return self.child(self.child(x))"),
        ("Counter", "return self.child(x)"),
    ],
)
def test_a_caller_sees_what_the_submodule_wrote(define, child, forward, target):
    original = built(define, child, forward)
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), target=target, strict=True), CALLS, ("export",))


@pytest.mark.parametrize("own", ["", "self.last = x\nx = x + self.last\n"])
def test_strict_export_stops_where_a_caller_would_read_old_state(define, own):
    rewritten = rewriter.rewrite(built(define, "Average", f"{own}return self.child(x) + self.child.mean"))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="strict=False"):
        torch.export.export(rewritten, CALLS[0], strict=True)


def test_strict_export_runs_a_submodule_twice(define):
    original = built(define, "Average", "return self.child(self.child(x))")
    program = torch.export.export(rewriter.rewrite(copy.deepcopy(original)), CALLS[0], strict=True).module()
    for call in CALLS:
        torch.testing.assert_close(program(*call), original(*call))


def test_onnx_keeps_state_within_one_call(define):
    original = built(define, "Average", "return self.child(self.child(x)) + self.child.loss").eval()
    program = torch.onnx.export(rewriter.rewrite(copy.deepcopy(original)), CALLS[0], verbose=False)
    torch.testing.assert_close(program(*CALLS[1])[0], original(*CALLS[1]))


@pytest.mark.parametrize(
    ("child", "forward", "reason"),
    [
        ("Average", "old = self.child.mean\nreturn self.child(x) + old", "reads it before"),
        ("Centred", "return self.child(x)", "`self.starts` is kept"),
    ],
)
def test_what_the_decorator_cannot_keep_is_refused(define, child, forward, reason):
    with pytest.raises(rewriter.RefusedError, match=reason):
        rewriter.rewrite(built(define, child, forward), strict=True)
