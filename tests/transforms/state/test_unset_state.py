"""State that starts unset, or that is a constant, reaches an exported program's next call, or is refused."""

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

OUTSIDE = """
import functools

def exists(value):
    return value is not None

def add(x, last):
    return x + 5 if last is None else x + last

def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick

tick = counter()

class Ticker:
    count = 0

    def tick(self):
        self.count += 1
        return self.count

class First(nn.Module):
    @functools.cached_property
    def mean(self):
        return self.x.mean()

    def forward(self, x):
        self.x = x
        return x - self.mean
"""
INIT = """
self.last, self.scale, self.mode = None, 1, "a"
self.cell, self.a, self.b, self.tick = nn.GRUCell(4, 4), nn.Tanh(), nn.Linear(4, 4), Ticker().tick
"""
KEEP = "\nself.last = x.detach()\nreturn y"
CALLS = [(torch.full((3, 4), value),) for value in (1.0, -2.0, 3.0)]


@pytest.mark.parametrize(
    "forward",
    [
        "self.count = getattr(self, 'count', 0) + 1\nreturn x * self.count",
        "y = x + getattr(self, 'seen', 0.0)\nself.seen = x.detach()\nreturn y",
        "y = x + self.last if isinstance(self.last, torch.Tensor) else x" + KEEP,
        "y = x + self.last if torch.is_tensor(self.last) else x" + KEEP,
        "y = x + self.last if exists(self.last) else x" + KEEP,
        "scale = self.scale\nscale = scale + 1\nself.scale = scale\nreturn x * scale",
        "y = x * self.scale\nself.scale = 2\nreturn y",
        "y = x * self.scale\nself.scale = x.shape[0]\nreturn y",
    ],
)
def test_the_next_call_sees_it(define, forward):
    module = define(Example(forward, INIT, OUTSIDE).source())
    assert_same(module.Model(), rewriter.rewrite(module.Model(), strict=True), CALLS)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("self.last = (self.last or 0) + 1\nreturn x * self.last", "starts unset"),
        ("try:\n    y = x + self.seen\nexcept AttributeError:\n    y = x\nself.seen = x\nreturn y", "starts unset"),
        ("y = x + self.seen if 'seen' in vars(self) else x\nself.seen = x\nreturn y", "starts unset"),
        ("last = self.last\ny = x if last is None else x + last" + KEEP, "starts unset"),
        ("y = add(x, self.last)" + KEEP, "starts unset"),
        ("y = self.cell(x, self.last)" + KEEP, "starts unset"),
        ("scale = 1 if self.last is None else 2\ny = add(x, self.last) * scale" + KEEP, "starts unset"),
        (
            "y = x if self.last is None else self.last\nself.last = x\n"
            "if x.sum() < 0:\n    self.last = None\nreturn y",
            "set to `None`",
        ),
        ("y = x if self.mode == 'a' else -x\nself.mode = 'b'\nreturn y", "`self.mode` is kept"),
        ("self.a, self.b = self.b, self.a\nreturn self.a(x)", "`self.a` is kept"),
        ("self.b.bias = nn.Parameter(self.b.bias + 1)\nreturn self.b(x)", "`self.b.bias` is kept"),
        ("return x * self.tick()", "`self.tick.count` is kept"),
        ("return x * tick()", "`count` is kept"),
    ],
)
def test_it_is_refused(define, forward, reason):
    with pytest.raises(rewriter.RefusedError, match=reason):
        rewriter.rewrite(define(Example(forward, INIT, OUTSIDE).source()).Model(), strict=True)


def test_a_cached_property_that_keeps_an_input_is_refused(define):
    with pytest.raises(rewriter.RefusedError, match="`mean` keeps"):
        rewriter.rewrite(define(Example("return x", outside=OUTSIDE).source()).First(), strict=True)
