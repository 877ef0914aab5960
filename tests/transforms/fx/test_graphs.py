"""Small models, each with one thing that torch.fx refuses or gets wrong in silence."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rewriter
from rewriter.errors import RefusedError
from rewriter.runtime import Untraceable

SHAPES = [(2, 6, 4), (1, 1, 4), (3, 8, 4), (5, 3, 4)]


def traced_pair(model, example=True, **trace):
    original = copy.deepcopy(model)
    rewriter.rewrite(model, (torch.randn(SHAPES[0]),) if example else None, target="fx", cache=False)
    return original, torch.fx.symbolic_trace(model, **trace)


def assert_equal_runs(original, *others, shapes=SHAPES):
    for seed, shape in enumerate(shapes * 2):
        results = []
        for run in (original, *others):
            torch.manual_seed(seed)
            results.append(run(torch.randn(shape)))
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("table", torch.randn(16, 4))


class Windows(Base):
    def forward(self, x):
        length = x.shape[1]
        extra = -length % 3
        if extra > 0:
            x = F.pad(x, (0, 0, 0, extra))
            x = x + 1
        x = self.layer(x.view(*x.shape[:1], -1, 3, 4)).flatten(1, 2)
        return x[:, :length] if extra and not length == 1 else x


class NestedBranches(Base):
    def forward(self, x):
        if x.size(0) == 1:
            y = x * 2
        elif 2 < x.size(1) <= 6:
            y = x[:, 2]
        else:
            y = x.sum(0)
        return self.layer(y)


class Buffers(Base):
    def forward(self, x):
        mask = torch.full((x.size(1), 4), torch.finfo(x.dtype).min)
        mask[0] = 0
        return self.layer(x) + self.table[: x.size(1)] + self.table[:1].expand(len(x), 1, -1) + mask.exp()


class Aliases(Base):
    def forward(self, x):
        y = self.layer(x)
        first = y[:, 0]
        first += 1
        return y


class Accumulates(Base):
    def forward(self, x):
        total = torch.zeros(4)
        total += x.sum((0, 1))
        return total * 1


class ChangesACopy(Base):
    def forward(self, x):
        rows = self.table.clone()
        rows[0] += x.sum()
        return rows * 1


class ChangesABuffer(Base):
    def forward(self, x):
        before = self.table.abs()
        if x.sum() > 0:
            self.table.mul_(0.5)
        return x.sum() + before + self.table.exp()


class Noise(Base):
    def forward(self, x):
        return x + torch.randn(4)


class Types(Base):
    def forward(self, x):
        y = self.layer(x)
        y = y.logits if hasattr(y, "logits") else y
        if isinstance(y, torch.Tensor) and not isinstance(x.shape[0], torch.Tensor):
            y = self.layer(y)
        return nn.Softmax(dim=-1)(y) if x.dtype is torch.float32 else y


class StoresOnItself(Base):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(4)

    def forward(self, x):
        self.gain = self.gain.to(x.device)
        return x * self.gain


class ValueBranch(Base):
    def forward(self, x):
        if x.shape[1] > 2 and x.sum() > 0:
            x = x[:, 2:].cumsum(1) @ self.table.T
        return x


@pytest.mark.parametrize(
    "cls",
    [Windows, NestedBranches, Buffers, Aliases, Accumulates, ChangesACopy, Noise, Types, StoresOnItself, ValueBranch],
)
def test_one_graph_fits_every_size(cls):
    model = cls()
    original, traced = traced_pair(model)
    assert_equal_runs(original, traced, model)


@pytest.mark.parametrize("cls", [Windows, NestedBranches, Buffers])
def test_recorded_choices_need_no_example(cls, monkeypatch):
    monkeypatch.setattr("rewriter.delivery.live.fx_entry._made_up", lambda model: {})
    assert_equal_runs(*traced_pair(cls(), example=False))


def test_a_graph_with_choices_survives_pickle_copy_and_dead_code_elimination():
    original, traced = traced_pair(Windows())
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["layer"]
    assert list(traced.state_dict()) == ["layer.weight", "layer.bias"]
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_equal_runs(original, traced, pickle.loads(pickle.dumps(traced)), copy.deepcopy(traced))


@pytest.mark.parametrize("cls", [Buffers, Noise, Accumulates, Types])
def test_recorded_calls_survive_pickle(cls):
    original, traced = traced_pair(cls())
    assert_equal_runs(original, pickle.loads(pickle.dumps(traced)))


def test_a_buffer_that_is_changed_in_place_stays_state():
    assert_equal_runs(*traced_pair(ChangesABuffer()))


def test_gradients_pass_through_a_choice():
    original, traced = traced_pair(Windows())
    x = torch.randn(2, 5, 4, requires_grad=True)
    torch.testing.assert_close(*[torch.autograd.grad(run(x).square().sum(), x) for run in (traced, original)])


class LayerInBranch(Base):
    def forward(self, x):
        if x.shape[1] > 4:
            x = self.layer(x)
        return x


class Unrolls(Base):
    def forward(self, x):
        for step in range(x.shape[1]):
            x = x + step
        return x


@pytest.mark.parametrize("cls, fits", [(LayerInBranch, (3, 9, 4)), (Unrolls, (3, 6, 4))])
def test_an_answer_from_the_example_is_checked(cls, fits):
    original, traced = traced_pair(cls())
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_equal_runs(original, traced, shapes=[fits])
    with pytest.raises(AssertionError, match=r"traced for inputs that give .*x\.shape\[1\]"):
        traced(torch.randn(2, 3, 4))


def test_a_question_with_no_example_asks_for_one(monkeypatch):
    monkeypatch.setattr("rewriter.delivery.live.fx_entry._made_up", lambda model: {})
    with pytest.raises(Untraceable, match="input `x`; give rewriter.rewrite example_inputs"):
        traced_pair(LayerInBranch(), example=False)


class Checks(Base):
    def forward(self, x):
        if x.dim() != 3 or x.shape[1] > 7:
            raise ValueError(f"too long: {x.shape}")
        return self.layer(x)


def test_a_shape_check_stays_in_the_graph():
    model = Checks()
    original, traced = traced_pair(model)
    assert_equal_runs(original, traced, shapes=SHAPES[:2])
    with pytest.raises(AssertionError, match="too long"):
        traced(torch.randn(1, 8, 4))
    with pytest.raises(ValueError, match="too long: torch.Size"):
        model(torch.randn(1, 8, 4))


class Counts(Base):
    def __init__(self):
        super().__init__()
        self.peak = None

    def forward(self, x):
        if self.peak is None:
            self.peak = x.abs().max()
        return x / self.peak


class DrawsInBranch(Base):
    def forward(self, x):
        if x.sum() > 0:
            x = F.dropout(self.layer(x), training=True)
        return x + torch.rand_like(x)


class ChangesAConstant(Base):
    def forward(self, x):
        rows = self.table * 2
        rows[0] += x.sum()
        return rows * 1


@pytest.mark.filterwarnings("ignore::rewriter.errors.RewriteWarning")
@pytest.mark.parametrize(
    "cls, message", [(Counts, "peak"), (DrawsInBranch, "random numbers"), (ChangesAConstant, "constant")]
)
def test_what_a_graph_would_lose_is_an_error(cls, message):
    with pytest.raises(Untraceable, match=message):
        traced_pair(cls())


def test_state_is_refused_when_the_model_is_rewritten():
    with pytest.raises(RefusedError, match="cannot keep 'peak'"):
        rewriter.rewrite(Counts(), target="fx", strict=True)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        self.seen.append((len(args), sorted(kwargs)))
        return function(self, *args, **kwargs)

    return wrapper


class Decorated(Base):
    seen = []

    @passing_on
    def forward(self, x, head=None, *, gain=1.0, **kwargs):
        return self.layer(x) * kwargs.get("scale", gain) if not head else x


def test_a_decorated_forward_is_traced_with_or_without_concrete_args():
    model = Decorated()
    original, traced = traced_pair(model)
    concrete = torch.fx.symbolic_trace(model, concrete_args={"head": None, "gain": 1.0})
    assert_equal_runs(original, traced, concrete, model)
    for options in ({"scale": 2.0}, {"head": "qa"}):
        with pytest.raises(AssertionError, match="traced with"):
            traced(torch.randn(SHAPES[0]), **options)


def test_the_entry_passes_eager_calls_on_as_they_came():
    model = rewriter.rewrite(Decorated(), target="fx", cache=False)
    assert inspect.signature(model.forward) == inspect.signature(Decorated().forward)
    x = torch.randn(SHAPES[0])
    model(x, None, scale=2.0)
    model(x=x)
    assert model.seen[-2:] == [(2, ["scale"]), (0, ["x"])]
    assert_equal_runs(model, torch.fx.symbolic_trace(pickle.loads(pickle.dumps(model))))
    assert type(rewriter.restore(model)) is Decorated


def test_an_option_traced_as_a_tensor_is_named():
    with pytest.raises(Untraceable, match="argument `head` is traced as a tensor"):
        traced_pair(Decorated(), concrete_args={"gain": 1.0})


def test_hooks_are_rewritten_and_restored():
    def hook(module, inputs):
        return (inputs[0][:, :2] if inputs[0].shape[1] > 2 else inputs[0],)

    model = nn.Sequential(Aliases())
    model[0].register_forward_pre_hook(hook)
    assert_equal_runs(*traced_pair(model))
    assert list(rewriter.restore(model)[0]._forward_pre_hooks.values()) == [hook]


def test_other_targets_get_none_of_this():
    findings = rewriter.report(rewriter.rewrite(Buffers(), cache=False)).findings
    assert not [finding for finding in findings if finding.rule.startswith("fx-")]
