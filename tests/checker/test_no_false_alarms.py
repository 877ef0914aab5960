"""Models that are equal pass, and are left as they were found."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from checker import rope_variants as rope
from torch import nn

import rewriter
from rewriter.models import ModelSpec, load_model


def rows(report):
    return {comparison.name: comparison for comparison in report.comparisons if comparison.status == "equal"}


@pytest.mark.releases
def test_an_exact_patch_passes_every_comparison():
    report = rewriter.check(rope.llama(rope.Long), rope.llama(rope.LongByWhere), targets=())
    assert report.ok, report
    wanted = {"padding", "limits", "cached decoding", "generate", "gradients", "bfloat16", "float16", "save and load"}
    assert wanted <= set(rows(report))
    assert rows(report)["rejections"].rejected > 5


@pytest.mark.parametrize(("model_type", "comparison"), [("vit", "options"), ("whisper", "generate")])
def test_a_copy_passes(model_type, comparison):
    model = load_model(ModelSpec(model_type))
    report = rewriter.check(model, copy.deepcopy(model), targets=())
    assert report.ok and comparison in rows(report), report


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        return (query @ key.mT / 8**0.5).softmax(-1) @ value


class Reordered(Attention):
    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        return ((query * 8**-0.5) @ key.mT).softmax(-1) @ value


def test_other_rounding_passes_with_wider_half_precision_tolerances():
    original, other = Attention(), Reordered()
    other.load_state_dict(original.state_dict())
    report = rewriter.check(original, other, targets=())
    assert report.ok, report
    assert rows(report)["sizes"].difference > 0
    assert report.tolerances["bfloat16"] == 8e-3


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.history = []

    def forward(self, x):
        self.history.append(len(x))
        return self.layers(x) * len(self.history) + random.random() + np.random.rand()


def test_models_calls_and_generators_are_left_as_they_were():
    original = Stateful()
    other = copy.deepcopy(original)
    inner = other.layers.forward
    calls = [(torch.randn(3, 4),)]

    def observe():
        return pickle.dumps((original.history, other.history, random.getstate(), np.random.get_state()[1].tolist()))

    other.layers.forward = lambda x: inner(x)  # closes over `other`, which must not be the one that runs
    before, state, seed, x = observe(), copy.deepcopy(other.state_dict()), torch.get_rng_state(), calls[0][0].clone()
    assert rewriter.check(original, other, calls, targets=()).ok
    assert observe() == before and torch.equal(seed, torch.get_rng_state()) and torch.equal(x, calls[0][0])
    for model in (original, other):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert model.training and all(p.grad is None for p in model.parameters())


def test_a_wrapper_with_other_parameter_names_passes_and_says_what_was_left_out():
    original = nn.Linear(3, 3)
    report = rewriter.check(original, nn.Sequential(copy.deepcopy(original)), [(torch.ones(2, 3),)], targets=())
    assert report.ok, report
    assert any("no parameter name in common" in gap for gap in report.gaps)


class Unrepeatable(nn.Linear):
    def forward(self, x):
        return super().forward(x) + random.SystemRandom().random()


def test_a_model_that_disagrees_with_itself_is_not_called_equal_or_different():
    model = Unrepeatable(2, 2)
    report = rewriter.check(model, model, [(torch.ones(2),)], targets=(), explore=False)
    assert not report.ok and not report.mismatches
    assert "does not repeat" in report.comparisons[0].detail


def test_a_patch_that_reaches_its_model_through_a_global_variable():
    original = nn.Linear(2, 2)
    script = {"model": copy.deepcopy(original)}
    exec("before = model.forward\nmodel.forward = lambda input: before(input)", script)
    assert rewriter.check(original, script["model"], targets=()).ok


class RoundsTwice(nn.Linear):
    def forward(self, input):
        return super().forward(input) * 3


class RoundsOnce(nn.Linear):
    def forward(self, input):
        wide = torch.promote_types(input.dtype, torch.float32)
        return (nn.functional.linear(input.to(wide), self.weight.to(wide), self.bias.to(wide)) * 3).to(input.dtype)


def test_other_rounding_in_half_precision_alone_needs_consent():
    original, other = RoundsTwice(4, 4), RoundsOnce(4, 4)
    other.load_state_dict(original.state_dict())
    calls = [(torch.randn(9, 4),)]
    report = rewriter.check(original, other, calls, targets=(), explore=False, allow_rounding=True, keep_going=True)
    assert {"bfloat16", "float16"} <= set(rows(report))
    assert rewriter.check(original, other, calls, targets=(), explore=False).mismatches[0].comparison == "bfloat16"
