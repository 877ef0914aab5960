"""Calls that a model may well reject. Whatever the original does with them, the other must do too."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.options import embedded
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.plan.variations import named_tensors, replaced, with_element
from rewriter.checker.steps import Step


def bad_calls(profile: ModelProfile, call: Call) -> Iterator[Step]:
    """Yield the bad calls. `call` should be padded: a mask of ones is often dropped unread, whatever its shape."""
    yield from _corrupted(profile, call)
    if (embeddings := embedded(profile, call)) is not None:
        yield Step("both ids and embeddings", embeddings.given(input_ids=call.kwargs["input_ids"]), core=True)
        yield from _corrupted(profile, embeddings, only="inputs_embeds")
    for name in call.kwargs:
        yield Step(f"no {name}", call.without(name))
    if seq.takes_positions(profile) and seq.tokens_of(call) is not None and "position_ids" not in call.kwargs:
        yield from _corrupted(profile, seq.positioned(call), only="position_ids")
    if profile.inputs and profile.inputs.placeholders:
        ids = call.kwargs["input_ids"]
        token = ids[0].mode().values
        yield Step("a placeholder too many", call.given(input_ids=with_element(ids, int(token))), core=True)
        fewer = ids.clone()
        fewer[0, int((ids[0] == token).nonzero()[0])] = ids[0, 0]
        yield Step("a placeholder too few", call.given(input_ids=fewer))
    yield Step("an ordinary call after the bad ones", call)


def _corrupted(profile: ModelProfile, call: Call, only: str = "") -> Iterator[Step]:
    for index, (name, tensor) in enumerate(named_tensors(call)):
        if tensor.numel() and only in ("", name):
            for label, variant in _corruptions(profile, name, tensor):
                yield Step(f"{name} {label}", replaced(call, index, variant), core=label == "out of range")


def _corruptions(profile: ModelProfile, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    is_mask = "mask" in name or tensor.dtype == torch.bool
    if tensor.is_floating_point():
        for value in (float("nan"), float("inf"), -float("inf"), -1e4, 1e4):
            yield f"with {value:g} in it", with_element(tensor, value)
    elif not is_mask and not tensor.is_complex():
        beyond = profile.traits.vocabulary if name.endswith("input_ids") else int(tensor.max()) + 1000
        yield "out of range", with_element(tensor, min(beyond, torch.iinfo(tensor.dtype).max))
        if tensor.dtype.is_signed:
            yield "with -1 in it", with_element(tensor, -1)
        if name.endswith("input_ids"):
            yield "as floats", tensor.float()
    if is_mask and bool((tensor != 0).all()):
        return
    for axis in sorted({0, 1, tensor.dim() - 1} & set(range(tensor.dim()))):
        yield f"longer along axis {axis}", torch.cat([tensor, tensor.narrow(axis, 0, 1)], dim=axis)
        if tensor.shape[axis] > 2:
            yield f"shorter along axis {axis}", tensor.narrow(axis, 1, tensor.shape[axis] - 1)
    if tensor.dim() > 1 and not is_mask:
        yield "without its first axis", tensor[-1]
