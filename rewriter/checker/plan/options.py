"""Calls that use the optional arguments of a forward method."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Step

_SWITCHES = ("output_hidden_states", "output_attentions", "use_cache", "return_dict")


def options(profile: ModelProfile, call: Call) -> Iterator[Step]:
    traits = profile.traits
    in_library = hasattr(traits.config, "to_dict") and traits.takes_any_keyword
    for name, parameter in traits.parameters.items():
        if name not in _SWITCHES and ("bool" in str(parameter.annotation) or isinstance(parameter.default, bool)):
            flipped = parameter.default is not True
            yield Step(f"{name}={flipped}", call.given(**{name: flipped}))
    for name in _SWITCHES:
        if traits.takes(name) or in_library:
            for value in (True, False):
                core = value and name.startswith("output_")
                yield Step(f"{name}={value}", call.given(**{name: value}), core=core)
    for name in filter(traits.takes, ("logits_to_keep", "num_logits_to_keep")):
        yield Step(f"{name}=2", call.given(**{name: 2}))
    if (ids := seq.tokens_of(call)) is not None and traits.takes("token_type_ids"):
        later = (torch.arange(ids.shape[1]) >= ids.shape[1] // 2).to(ids).expand_as(ids)
        yield Step("two token types", call.given(token_type_ids=later))
    if "pixel_values" in call.kwargs and traits.takes("interpolate_pos_encoding"):
        wide = torch.cat([call.kwargs["pixel_values"]] * 2, dim=-1)
        yield Step("a wider image, interpolated", call.given(pixel_values=wide, interpolate_pos_encoding=True))
    yield from labelled(profile, call)


def labelled(profile: ModelProfile, call: Call) -> Iterator[Step]:
    """Yield calls with labels in each usual layout. Both models must reject the layouts that are not theirs."""
    if not profile.traits.takes("labels") or "labels" in call.kwargs or not call.tensors:
        return
    first = call.tensors[0]
    ids = call.kwargs.get("decoder_input_ids", seq.tokens_of(call))
    classes = profile.traits.setting("num_labels", 2)
    if ids is not None:
        ignored = ids.clone()
        ignored[-1, -2:] = -100
        yield Step("a label for each token", call.given(labels=ignored), core=True)
        yield Step("a class for each token", call.given(labels=ignored.where(ignored < 0, ids % classes)))
        yield Step("labels that are all ignored", call.given(labels=torch.full_like(ids, -100)))
        if "decoder_input_ids" in call.kwargs:
            yield Step("labels in place of decoder inputs", call.given(labels=ignored).without("decoder_input_ids"))
    rows = torch.arange(len(first), device=first.device) % classes
    yield Step("a class for each row", call.given(labels=rows))


def embedded(profile: ModelProfile, call: Call) -> Call | None:
    """Return the call with embeddings for ids. Unlike ids, they can be zero, huge or NaN, and have a gradient."""
    ids = seq.tokens_of(call)
    if ids is None or not profile.traits.takes("inputs_embeds"):
        return None
    try:
        width = profile.original.get_input_embeddings().weight.shape[-1]
    except (AttributeError, NotImplementedError):
        return None
    values = torch.randn(*ids.shape, width, generator=torch.Generator().manual_seed(0))
    return call.without("input_ids").given(inputs_embeds=values.to(ids.device, profile.precision))
