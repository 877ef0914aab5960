"""State that is not kept in a module is dropped by export, so a rewrite must say so."""

import pytest

import rewriter
from rewriter.engine.rule import Example

OUTSIDE = """
from types import SimpleNamespace

LAST = 0.0

class Smoother:
    last = 0.0

    def __call__(self, x):
        y = x + self.last
        self.last = x.mean()
        return y
"""
INIT = "self.smooth, self.config = Smoother(), SimpleNamespace(steps=0, last=0.0, seen=[])"


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        ("return self.smooth(x)", "self.smooth.last"),
        ("self.smooth.last += 1\nreturn x * self.smooth.last", "self.smooth.last"),
        ("Smoother.last += 1\nreturn x * Smoother.last", "Smoother.last"),
        ("self.config.steps += 1\nreturn x * self.config.steps", "self.config.steps"),
        ("y = x + self.config.last\nself.config.last = x.mean()\nreturn y", "self.config.last"),
        ("self.config.seen.append(x)\nreturn sum(self.config.seen)", "self.config.seen"),
        ("global LAST\ny = x + LAST\nLAST = x.mean()\nreturn y", "LAST"),
    ],
)
def test_state_outside_the_modules_is_named(define, forward, name):
    with pytest.warns(rewriter.RewriteWarning, match=f"`{name}`.*export drops"):
        rewriter.rewrite(define(Example(forward, INIT, OUTSIDE).source()).Model())


@pytest.mark.parametrize(
    "forward",
    [
        "return Smoother()(x)",
        "old = self.config.last\nself.config.last = x.mean()\n"
        "try:\n    return x + self.config.last\nfinally:\n    self.config.last = old",
        "smooth = Smoother()\nreturn smooth(smooth(x))",
        "self.config.last = x.mean()\nreturn x + self.config.last",
        "self.config.steps = 0\nself.config.steps += 1\nreturn x * self.config.steps",
        "if self.config.steps == 0:\n    self.config.steps = 3\nreturn x * self.config.steps",
    ],
)
def test_what_no_call_leaves_for_the_next_is_not_reported(define, forward):
    model = rewriter.rewrite(define(Example(forward, INIT, OUTSIDE).source()).Model())
    assert "export drops" not in str(rewriter.report(model))


def test_a_helper_that_a_finally_block_resets_is_not_reported(define):
    helper = """
        class Slot:
            value = None

            def put(self, value):
                self.value = value

            def get(self):
                return self.value

            def clear(self):
                self.value = None

        SLOT = Slot()
    """
    forward = "SLOT.put(x.mean())\ntry:\n    return x + SLOT.get()\nfinally:\n    SLOT.clear()"
    model = rewriter.rewrite(define(Example(forward, outside=helper).source()).Model())
    assert "export drops" not in str(rewriter.report(model))
