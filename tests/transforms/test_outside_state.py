"""State that is not kept in a module is dropped by export, so a rewrite must say so."""

import pytest
import torch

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

TABLE = {"last": 0.0}

def remember(x):
    global LAST
    LAST = x.mean()

def recall():
    return LAST

def put(table, x):
    table["last"] = x.mean()

def get(table):
    return table["last"]

def history(x, items=[]):
    items.append(x)
    return sum(items)
"""
INIT = """
self.smooth, self.config = Smoother(), SimpleNamespace(steps=0, last=0.0, seen=[])
self.table, self.queue = {"last": 0.0, "scale": 2}, [1, 2, 3]
"""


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
        ("y = x + recall()\nremember(x)\nreturn y", "LAST"),
        ("y = x + get(TABLE)\nput(TABLE, x)\nreturn y", "TABLE"),
        ("y = x + get(self.table)\nput(table=self.table, x=x)\nreturn y", "self.table"),
        ("y = x + self.table.get('last')\nself.table.update(last=x.mean())\nreturn y", "self.table"),
        ("self.table['n'] = self.table.get('n', 0) + 1\nreturn x * self.table['n']", "self.table"),
        ("seen = self.config.seen\nseen.append(x)\nreturn sum(seen)", "self.config.seen"),
        ("seen = self.queue\nseen += [x]\nreturn sum(self.queue)", "self.queue"),
        ("config = self.config\nconfig.steps += 1\nreturn x * config.steps", "self.config.steps"),
        ("return x * self.queue.pop()", "self.queue"),
        ("return history(x)", "items"),
    ],
)
def test_state_outside_the_modules_is_named(define, forward, name):
    with pytest.warns(rewriter.RewriteWarning, match=f"`{name}`.*export drops"):
        rewriter.rewrite(define(Example(forward, INIT, OUTSIDE).source()).Model())


@pytest.mark.parametrize(
    "forward",
    [
        "return Smoother()(x)",
        "remember(x)\nreturn x + recall()",
        "put(self.table, x)\nreturn x + get(self.table)",
        "y = x * self.table['scale']\nput(self.table, x)\nreturn y",
        "table = {'last': 0}\ny = x + get(table)\nput(table, x)\nreturn y",
        "self.config.steps = self.config.steps + 1\nreturn x + 1",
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


def test_the_example_run_leaves_global_variables_and_classes_as_they_were(define):
    forward = "y = x + recall() + get(TABLE)\nremember(x)\nput(TABLE, x)\nSmoother.last += 1\nreturn y"
    module = define(Example(forward, INIT, OUTSIDE).source())
    with pytest.warns(rewriter.RewriteWarning):
        rewriter.rewrite(module.Model(), (torch.ones(2),))
    assert (module.LAST, module.TABLE, module.Smoother.last) == (0.0, {"last": 0.0}, 0.0)
