"""Rearrange a call on sequences: pad it, move it, or make it longer."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan.profile import ModelProfile

MASKS = ("attention_mask", "input_features_mask", "feature_attention_mask", "padding_mask")


def tokens_of(call: Call) -> torch.Tensor | None:
    ids = call.kwargs.get("input_ids")
    return ids if isinstance(ids, torch.Tensor) and ids.dim() == 2 else None


def mask_name(call: Call) -> str | None:
    return next((name for name in MASKS if getattr(call.kwargs.get(name), "ndim", 0) == 2), None)


def takes_positions(profile: ModelProfile) -> bool:
    return profile.traits.takes("position_ids") and tokens_of(profile.base) is not None


def padded(profile: ModelProfile, call: Call, left: Sequence[int] = (0,), right: Sequence[int] = (0,)) -> Call:
    """Mask that many steps at each end. The counts are repeated down the rows."""
    name = mask_name(call)
    if name is None:
        return call
    mask = call.kwargs[name].clone()
    unit = 1 if tokens_of(call) is not None else max(1, mask.shape[1] // 12)  # a signal has many samples to a step
    for row, values in enumerate(mask):
        values[: unit * left[row % len(left)]] = 0
        values[max(0, len(values) - unit * right[row % len(right)]) :] = 0
    return masked(profile, call, mask)


def masked(profile: ModelProfile, call: Call, mask: torch.Tensor) -> Call:
    call = call.given(**{mask_name(call) or MASKS[0]: mask})
    ids = tokens_of(call)
    if ids is None or ids.shape != mask.shape or profile.pad_token is None:
        return call
    return call.given(input_ids=ids.masked_fill(mask == 0, profile.pad_token))


def positioned(call: Call, starts: Sequence[int] = (0,)) -> Call:
    ids = call.kwargs["input_ids"]
    offsets = torch.tensor([[starts[row % len(starts)]] for row in range(len(ids))])
    return call.given(position_ids=(torch.arange(ids.shape[1]) + offsets).to(ids.device))


def positioned_by_mask(call: Call) -> Call:
    return call.given(position_ids=(call.kwargs["attention_mask"].long().cumsum(-1) - 1).clamp(min=0))


def ending_at(profile: ModelProfile, end: int, seed: int = 0) -> Call:
    """Return a short call whose largest position is `end - 1`."""
    call = profile.make(length=min(end, 12), seed=seed)
    return positioned(call, [max(0, end - call.kwargs["input_ids"].shape[1])])


def of_length(profile: ModelProfile, length: int, seed: int = 0) -> Call:
    """Return a call of that many tokens in all, placeholders for images included."""
    assert profile.inputs is not None
    ids = tokens_of(profile.base)
    extra = 0 if ids is None else ids.shape[1] - profile.inputs.length
    return profile.make(1 if length > 64 else 0, max(1, length - extra), seed)
