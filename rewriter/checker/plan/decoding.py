"""Cached decoding, by hand and through `generate`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.checker.calls import Call
from rewriter.checker.numbers import Named
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Step

_RECURRENT = ("cache_params", "state", "mems")
_CACHES = ("cache", "past_key_values", *_RECURRENT)
_CHUNKS = (1, 1, 1, 1, 3)
_STRATEGIES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True},
    "beam search": {"do_sample": False, "num_beams": 2},
    "static cache": {"do_sample": False, "cache_implementation": "static", "disable_compile": True},
    "no cache": {"do_sample": False, "use_cache": False},
}


def prompts(profile: ModelProfile, call: Call, longest_limit: int) -> Iterator[tuple[str, Call]]:
    """Yield prompts, some of which end just short of a limit, so that decoding crosses it."""
    yield "a short prompt", call
    if profile.inputs is None:
        return
    if seq.mask_name(call):
        yield "a left-padded prompt", seq.padded(profile, call, left=(3, 0))
    if seq.tokens_of(call) is not None and "decoder_input_ids" not in call.kwargs:
        for limit in profile.limits:
            if limit <= min(longest_limit, profile.longest):
                yield f"a prompt just short of {limit}", seq.of_length(profile, limit - 2)
            elif seq.takes_positions(profile):
                yield f"positions just short of {limit}", seq.ending_at(profile, limit - 2)


def cached_decoding(profile: ModelProfile, call: Call, longest_limit: int = 600) -> Iterator[Step]:
    has_tokens = seq.tokens_of(call) is not None or "decoder_input_ids" in call.kwargs
    if has_tokens and any(map(profile.traits.takes, _CACHES)):
        action = functools.partial(_decode, profile)
        for index, (label, prompt) in enumerate(prompts(profile, call, longest_limit)):
            yield Step(f"decoding after {label}", prompt, action, core=index == 0, needs="original")


def generation(profile: ModelProfile, call: Call) -> Iterator[Step]:
    can_generate = getattr(profile.original, "can_generate", None)
    if not (can_generate and can_generate()) or call.args:
        return
    tokens = {"pad_token_id": profile.pad_token or 0}
    if "decoder_input_ids" in call.kwargs and profile.traits.setting("decoder_start_token_id") is None:
        tokens["decoder_start_token_id"] = 0
    for index, (label, prompt) in enumerate(prompts(profile, call, 64)):
        if "position_ids" in prompt.kwargs and index:
            continue
        for name, settings in list(_STRATEGIES.items())[: 1 if index else None]:
            action = functools.partial(_generate, {**tokens, **settings})
            core = not index and name == "greedy"
            yield Step(f"{name} after {label}", prompt, action, core=core, needs="original")


def _decode(profile: ModelProfile, model: torch.nn.Module, call: Call) -> Named:
    """Feed fixed tokens, one at a time and then several at once."""
    output = call.given(use_cache=True).on(model)
    cache = next(name for name in _CACHES if profile.traits.takes(name) and getattr(output, name, None) is not None)
    prefix = "decoder_" if "decoder_input_ids" in call.kwargs else ""
    ids = call.kwargs[f"{prefix}input_ids"]
    later = {key: value for key, value in call.kwargs.items() if prefix or key in ("attention_mask", "position_ids")}
    if (encoded := getattr(output, "encoder_last_hidden_state", None)) is not None and prefix:
        later["encoder_outputs"] = (encoded,)
    if profile.inputs and profile.inputs.placeholders and bool(later["attention_mask"].all()):
        del later["attention_mask"]  # some count their positions from it, as if the whole prompt came again
    results = Named({"the prompt's output": output[0]})
    done = ids.shape[1]
    for number, size in enumerate(_CHUNKS, 1):
        steps = torch.arange(size, device=ids.device)
        later[f"{prefix}input_ids"] = ((steps + 5 + number) % profile.traits.vocabulary).repeat(len(ids), 1)
        if (mask := later.get(f"{prefix}attention_mask")) is not None:
            later[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), size)], dim=1)
        if "position_ids" in later:
            later["position_ids"] = later["position_ids"][..., -1:] + 1 + steps
        if cache in _RECURRENT and profile.traits.takes("cache_position"):
            later["cache_position"] = done + steps
        try:
            output = model(**later, **{cache: getattr(output, cache)}, use_cache=True)
        except Exception:
            if size == 1:
                raise
            results["the answer to several tokens at once"] = "an error"  # as from a recurrent cache
            return results
        results[f"the output of decoding step {number}"] = output[0]
        done += size
    results["the cache"] = getattr(output, cache)
    return results


def _generate(settings: dict[str, Any], model: torch.nn.Module, call: Call) -> Named:
    prompt = call.without("decoder_input_ids", "labels", "use_cache", "position_ids").kwargs
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True, **settings}
    if not hasattr(model.generation_config, "disable_compile"):
        settings.pop("disable_compile", None)
    output = model.generate(**prompt, **settings)
    return Named({"logits": getattr(output, "logits", None), "generated tokens": getattr(output, "sequences", output)})
