"""The calls that each tracer replays."""

from __future__ import annotations

import functools

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.actions import perturb_weights
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Change
from rewriter.models.cloning import clone


def traced_calls(profile: ModelProfile, brief: bool) -> list[Call]:
    """Return the given calls, or else the checker's own, which have the same arguments so that one trace serves."""
    if profile.given:
        return list(profile.given)
    base, other = profile.base, profile.make(seed=1, turned=True)
    larger = seq.padded(profile, profile.make(3, 19, seed=2), right=(0, 3, 1))
    calls = [base, seq.padded(profile, other, right=(0, 3)), seq.padded(profile, other, left=(3, 0)), larger]
    if brief:
        del calls[2]
    limit = rope_limit(profile)
    if limit and seq.takes_positions(profile) and not (profile.inputs and profile.inputs.kind):
        crossing = [seq.ending_at(profile, end) for end in (limit + 30, limit + 10, min(12, limit - 1))]
        calls = [*map(seq.positioned, calls[:-1]), *crossing, seq.positioned(larger)]
    if profile.traits.takes("use_cache"):  # a cache among the outputs is a question of its own
        calls = [call.given(use_cache=False) for call in calls]
    model = clone(profile.original)
    return [call for call in calls if accepts(model, call)] or [base]


def traced_changes(profile: ModelProfile) -> list[Change]:
    """Return a perturbation for untrained weights, with which a trace that lost its state would pass."""
    vectors = [weight for weight in profile.original.parameters() if weight.dim() == 1 and len(weight) > 1]
    is_fresh = 2 * sum(bool((weight == weight[0]).all()) for weight in vectors) > len(vectors)
    return [functools.partial(perturb_weights, profile.shared_weights)] if is_fresh else []


def rope_limit(profile: ModelProfile) -> int | None:
    for config in profile.traits.configs("text"):
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) != "default":
            name = "original_max_position_embeddings"
            return rope.get(name) or getattr(config, name, None) or getattr(config, "max_position_embeddings", None)
    return None


def accepts(model: torch.nn.Module, call: Call) -> bool:
    try:
        with torch.no_grad():
            call.fresh().on(model)
    except Exception:
        return False
    return True
