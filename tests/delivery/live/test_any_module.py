"""Load-time rewriting of plain modules, however their code is reached."""

import copy
import linecache
import sys
import types
import warnings

import pytest
import torch
from support.replay import assert_same

import rewriter

HEADER = """
import dataclasses
import functools

import torch
from torch import nn

def flip(x):
    if x.sum() > 0:
        return x * 2
    return -x

"""
CALLS = [(torch.ones(2, 4),), (-torch.ones(2, 4),), (torch.arange(8.0).view(2, 4),)]
ROUTES = {
    "super": """
class Base(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else -x

class Model(Base):
    def forward(self, x):
        if x.max() > 5:
            return super().forward(x) + 1
        return super().forward(x)
""",
    "table": """
TABLE = {"flip": flip, "same": lambda x: x}

class Model(nn.Module):
    kind = "flip"

    def forward(self, x):
        return TABLE[self.kind](x)
""",
    "helper object": """
class Helper:
    def apply(self, x):
        return self.scaled(flip(x))

    @staticmethod
    def scaled(x):
        return x / 2 if x.max() > 5 else x

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.helper, self.function = Helper(), flip

    def forward(self, x):
        return self.helper.apply(x) + Helper.scaled(x) + self.function(x)
""",
    "decorators and private names": """
def doubled(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return 2 * method(*args, **kwargs)

    return wrapper

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.__limit = 5

    @doubled
    @torch.no_grad()
    def forward(self, x, shift=1):
        return x + shift if x.max() > self.__limit else flip(x)
""",
    "sequential and dataclass": """
@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    def forward(self, x):
        pair = Pair(self.dense(x), x) if x.sum() > 0 else Pair(x, -x)
        return pair.first + pair.second

def Model():
    return nn.Sequential(Layer(), nn.ReLU(), Layer())
""",
    "first-call flag": """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.shift.copy_(x.mean(0))
            self.ready = True
        return x - self.shift
""",
    "write after a branch": """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.steps = nn.Linear(4, 4), 0

    def forward(self, x):
        self.steps += 1
        if x.sum() > 0:
            x = self.dense(x)
        self.steps += 1
        return x * self.steps
""",
}


@pytest.mark.parametrize("route", ROUTES)
def test_blockers_are_fixed_wherever_they_are(route, define):
    original = define(HEADER + ROUTES[route]).Model().eval()
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), strict=True), CALLS)


def test_the_example_run_leaves_no_trace(define):
    model = define("""
        import collections
        import random
        import numpy as np
        import torch
        from torch import nn

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.seen = nn.BatchNorm1d(4), []
                self.window, self.counts = collections.deque([0], maxlen=2), np.zeros(2)

            def forward(self, x):
                self.seen.append(random.random())
                self.window.appendleft(1)
                self.counts[0] += 1
                self.norm.weight.data.mul_(2)
                self.last = x.add_(torch.rand(4))
                return self.norm(x)
    """).Model()
    example, state, generator = torch.ones(2, 4), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rewriter.RewriteWarning)
        rewriter.rewrite(model, (example,))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.seen == [] and not hasattr(model, "last")
    assert list(model.window) == [0] and not model.counts.any()
    assert torch.equal(example, torch.ones(2, 4)) and torch.equal(torch.get_rng_state(), generator)


def test_a_shortcut_that_changes_the_outputs_is_refused(define):
    model = define("""
        import torch

        def bias_for(x):
            if not torch.compiler.is_compiling() and (x > 0).all():
                return None
            return torch.ones_like(x)

        class Model(torch.nn.Module):
            def forward(self, x):
                bias = bias_for(x)
                return x if bias is None else x + bias
    """).Model()
    with pytest.raises(rewriter.RefusedError, match=r"\.py:5: .*changes the outputs"):
        rewriter.rewrite(model, CALLS[0], strict=True)


@pytest.mark.parametrize(
    ("options", "comment"),
    [
        ({"skip": ["flip"]}, ""),
        ({"skip": "early-return,tensor-branch,unhandled"}, ""),
        ({"only": []}, ""),
        ({}, "  # rewriter: skip"),
    ],
)
def test_skipped_code_is_left_alone(options, comment, define):
    module = define(HEADER.replace("> 0:", f"> 0:{comment}") + ROUTES["table"])
    model = rewriter.rewrite(module.Model(), strict=True, **options)
    assert type(model) is module.Model and not rewriter.report(model).findings


def test_a_class_from_a_notebook_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", types.ModuleType("notebook"))
    text, name, namespace = HEADER + ROUTES["table"], "<ipython-input-1-abc>", vars(sys.modules["notebook"])
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"), namespace)
    assert_same(namespace["Model"](), rewriter.rewrite(namespace["Model"](), strict=True), CALLS, ["compile"])


def test_a_class_with_no_source_is_refused_by_name():
    namespace = {"__name__": "typed_in"}
    exec(HEADER + ROUTES["table"], namespace)
    with pytest.raises(rewriter.RefusedError, match="source of `Model.forward`"):
        rewriter.rewrite(namespace["Model"](), strict=True)


def test_a_file_that_changed_after_its_import_is_not_trusted(define):
    module = define(HEADER + ROUTES["super"])
    with open(module.__file__, "w") as file:
        file.write((HEADER + ROUTES["super"]).replace("+ 1", "+ 100"))
    with pytest.warns(rewriter.RewriteWarning, match="has changed"):
        model = rewriter.rewrite(module.Model())
    assert_same(module.Model(), model, CALLS, ["eager"])


def test_a_rule_that_crashes_costs_one_function(define, monkeypatch):
    from rewriter.transforms.branches import tensor_ternary

    monkeypatch.delenv("REWRITER_DEBUG")
    monkeypatch.setattr(tensor_ternary, "_lowered", lambda *_: 1 / 0)
    module = define(HEADER + ROUTES["helper object"])
    with pytest.warns(rewriter.RewriteWarning, match="Please report this"):
        report = rewriter.report(rewriter.rewrite(module.Model(), cache=False))
    assert [f.function for f in report.refusals] == ["Helper.scaled"]
    assert "flip" in [f.function for f in report.edits]


def test_verify_leaves_the_model_as_it_was_on_a_mismatch(define):
    module = define("""
        import torch

        class Model(torch.nn.Module):
            def forward(self, positions):
                return positions / (positions.max() + 1)
    """)
    model = module.Model()
    with pytest.raises(rewriter.MismatchError):
        rewriter.rewrite(model, (torch.arange(4) + 3,), unsafe=True, verify=True)
    assert type(model) is module.Model
    assert rewriter.rewrite(model, (torch.arange(4) + 3,), verify=True) is model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "llama"}, "expected a torch.nn.Module"),
        ({"target": "tvm"}, "unknown target"),
        ({"only": ["tensor-brunch"]}, "did you mean 'tensor-branch'"),
        ({"example_inputs": 3}, "must be a dict"),
        ({"example_inputs": (torch.ones(3),)}, "fails on example_inputs"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(rewriter.UsageError, match=message):
        rewriter.rewrite(**{"model": torch.nn.Linear(2, 2), **arguments})


def test_a_pinned_buffer_survives_from_pretrained(define, tmp_path):
    text = rewriter.rewrite_source("""
import torch
import transformers

class Model(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.dense = torch.nn.Linear(4, 4)
        self.rates = 0.93 ** torch.arange(4.0, device="cpu")
        self.post_init()

    def forward(self, x):
        return self.dense(x) * self.rates.to(x.device)
""").text
    module = define(text)
    module.Model(module.Model.config_class()).save_pretrained(tmp_path / "saved")
    model = module.Model.from_pretrained(tmp_path / "saved").bfloat16()
    assert torch.equal(model.get_buffer("rates"), 0.93 ** torch.arange(4.0))
    assert "rates" not in model.state_dict()
