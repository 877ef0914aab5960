"""State that is not kept in a module is dropped by export, so a rewrite must say so."""

import pytest
import torch
from support.replay import assert_same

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


WRITERS = """
import collections, itertools

class Child(nn.Module):
    n = 0

def bump(module):
    module.n += 1

def bump_all(*modules):
    for module in modules:
        module.n += 1
"""


@pytest.mark.parametrize(
    ("forward", "init"),
    [
        ("self.__dict__['n'] = self.n + 1\nreturn x * self.n", "self.n = 0"),
        (
            "if not isinstance(x, torch.fx.Proxy):\n    self.__dict__['n'] = self.n + 1\nreturn x * self.n",
            "self.n = 0",
        ),
        ("vars(self).update(n=self.n + 1)\nreturn x * self.n", "self.n = 0"),
        ("object.__setattr__(self, 'n', self.n + 1)\nreturn x * self.n", "self.n = 0"),
        ("self.__dict__[chr(110)] = self.n + x.sum()\nreturn x * self.n", "self.n = 0"),
        ("bump_all(self.child)\nreturn x * self.child.n", "self.child = Child()"),
        ("bump_all(self)\nreturn x * self.n", "self.n = 0"),
        ("bump_all(*self.parts)\nreturn x * self.parts[0].n", "self.parts = nn.ModuleList([Child()])"),
        ("bump(self.child)\nreturn x * self.child.n", "self.child = Child()"),
        ("return x * next(self.steps)", "self.steps = itertools.count(1)"),
        ("self.queue.rotate()\nreturn x * self.queue[0]", "self.queue = collections.deque([1, 2])"),
        ("self.array += 1\nreturn x * float(self.array[0])", "self.array = np.zeros(1)"),
        ("self.array[0] += 1\nreturn x * float(self.array[0])", "self.array = np.zeros(1)"),
        ("y = x * (2 if self.first else 3)\nself.first = False\nreturn y", "self.first = True"),
        ("self.scale.add_(1)\nreturn x * self.scale", "self.scale = torch.zeros(())"),
        ("y = x * getattr(self, 'k', 5)\nif hasattr(self, 'k'):\n    del self.k\nreturn y", "self.k = 2"),
    ],
)
def test_a_write_that_no_rule_can_keep_is_refused(define, forward, init):
    with pytest.raises(rewriter.RefusedError, match="export drops"):
        rewriter.rewrite(define(Example(forward, init, WRITERS).source()).Model(), strict=True)


def test_a_tensor_that_decays_without_any_input_is_kept(define):
    model = define(Example("self.t = self.t * 0.5\nreturn x * self.t", "self.t = torch.ones(())").source()).Model
    assert_same(model(), rewriter.rewrite(model(), strict=True), [(torch.ones(2),)] * 3, ("export",))


def test_the_example_run_finds_state_that_the_text_hides(define):
    source = Example(
        "globals()['bump'](self.child)\nreturn x * self.child.n", "self.child = Child()", WRITERS
    ).source()
    model = define(source).Model()
    with pytest.warns(rewriter.RewriteWarning, match="The example run changed `n`"):
        rewriter.rewrite(model, (torch.ones(2),))
    assert model.child.n == 0
    unread = define(source.replace("x * self.child.n", "x * 2")).Model()
    assert not rewriter.report(rewriter.rewrite(unread, (torch.ones(2),))).refusals
