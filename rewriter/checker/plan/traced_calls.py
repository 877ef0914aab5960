"""The calls that each tracer replays."""

from __future__ import annotations

import functools

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.actions import shake_weights
from rewriter.checker.plan.subject import Subject
from rewriter.checker.steps import Change
from rewriter.loading.cloning import clone


def traced_calls(subject: Subject, brief: bool) -> list[Call]:
    """The checker's own all have the same arguments, so that one trace must serve them all."""
    if subject.given:
        return list(subject.given)
    base, other = subject.base, subject.make(seed=1, turned=True)
    larger = seq.padded(subject, subject.make(3, 19, seed=2), right=(0, 3, 1))
    calls = [base, seq.padded(subject, other, right=(0, 3)), seq.padded(subject, other, left=(3, 0)), larger]
    if brief:
        del calls[2]
    limit = rope_limit(subject)
    if limit and seq.takes_positions(subject) and not (subject.inputs and subject.inputs.kind):
        crossing = [seq.ending_at(subject, end) for end in (limit + 30, limit + 10, min(12, limit - 1))]
        calls = [*map(seq.positioned, calls[:-1]), *crossing, seq.positioned(larger)]
    if subject.traits.takes("use_cache"):  # a cache among the outputs is a question of its own
        calls = [call.given(use_cache=False) for call in calls]
    model = clone(subject.original)
    return [call for call in calls if accepts(model, call)] or [base]


def traced_changes(subject: Subject) -> list[Change]:
    """Trained weights are traced as they are. Fresh ones are shaken, or a trace that lost its state would pass."""
    vectors = [weight for weight in subject.original.parameters() if weight.dim() == 1 and len(weight) > 1]
    is_fresh = 2 * sum(bool((weight == weight[0]).all()) for weight in vectors) > len(vectors)
    return [functools.partial(shake_weights, subject.shared_weights)] if is_fresh else []


def rope_limit(subject: Subject) -> int | None:
    for config in subject.traits.configs("text"):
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
