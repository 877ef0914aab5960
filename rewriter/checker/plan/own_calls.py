"""The checker's own calls: sizes, padding, positions, limits and options."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Step

WIDE_GAPS = "positions with wide gaps"
_CHEAP_LENGTH = 600


def sizes(profile: ModelProfile) -> Iterator[Step]:
    yield Step("an ordinary call", profile.base, core=True)
    yield Step("other values of the same size", profile.make(seed=1, turned=True))
    shapes = [(1, 1), (1, 7), (2, 1), (3, 2), (3, 19), (4, 4), (5, 8), (1, 16), (9, 5), (2, 32), (17, 3), (2, 67)]
    shapes += [(limit + 1, 4) for limit in profile.limits if limit <= 64] + [(33, 2), (1, 259), (1, 1031)]
    for seed, (batch, length) in enumerate(shapes):
        if length <= profile.longest and batch * profile.cost < 2e10:
            yield Step(f"batch {batch}, length {length}", profile.make(batch, length, seed), core=length == 7)
    yield Step("strided tensors", profile.base.map(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t))
    narrowed = profile.base.map(lambda t: t.int() if t.dtype == torch.long else t)
    yield Step("32-bit integers", narrowed, needs="original")
    yield Step("the first call again", profile.base)


def padding(profile: ModelProfile) -> Iterator[Step]:
    call = profile.make(seed=2)
    name = seq.mask_name(call)
    if name is None:
        return
    right, left = seq.padded(profile, call, right=(0, 3)), seq.padded(profile, call, left=(3, 0))
    mask = right.kwargs[name]
    yield Step("right padding", right, core=True)
    yield Step("left padding", left, core=True)
    yield Step("no padding, after padding", call)
    yield Step("every row padded on the right", seq.padded(profile, call, right=(1, 4)))
    yield Step("every row padded on the left", seq.padded(profile, call, left=(2, 4)))
    yield Step("a middle row padded", seq.padded(profile, profile.make(3, seed=3), (0, 1, 0), (0, 2, 0)))
    yield Step("one padded row alone", seq.padded(profile, profile.make(1, seed=4), left=(2,)))
    yield Step("a longer padded batch", seq.padded(profile, profile.make(3, 40, seed=5), (0, 9, 0), (0, 0, 11)))
    holes = torch.ones_like(mask)
    holes[:, 2:4] = 0
    yield Step("a gap in the mask", seq.masked(profile, call, holes))
    yield Step("a fully masked row", call.given(**{name: mask * (torch.arange(len(mask)) > 0)[:, None].to(mask)}))
    yield Step("a mask of zeros", call.given(**{name: torch.zeros_like(mask)}))
    yield Step("a mask over ordinary tokens", call.given(**{name: mask}))
    yield Step("a boolean mask", left.given(**{name: left.kwargs[name].bool()}))
    yield Step("a float mask", right.given(**{name: mask.to(profile.precision)}))
    yield Step("no mask", call.without(name), core=True)
    yield Step("padding tokens and no mask", right.without(name), core=True)
    if seq.tokens_of(call) is not None:
        square = mask[:, None, None, :].bool() & torch.ones_like(mask[0]).diag().cumsum(0).bool()
        additive = (~square).to(profile.precision) * torch.finfo(profile.precision).min
        yield Step("a four-dimensional mask", call.given(**{name: additive}), needs="original")
    if profile.traits.takes("decoder_attention_mask") and "decoder_input_ids" in call.kwargs:
        for side in (0, -1):
            decoder_mask = torch.ones_like(call.kwargs["decoder_input_ids"])
            decoder_mask[-1, side] = 0
            yield Step("a padded decoder", right.given(decoder_attention_mask=decoder_mask))


def positions(profile: ModelProfile) -> Iterator[Step]:
    if not seq.takes_positions(profile):
        return
    call = profile.make(seed=6)
    counted = seq.positioned(call).kwargs["position_ids"]
    yield Step("explicit positions", seq.positioned(call))
    yield Step("positions offset by 5", seq.positioned(call, [5]), core=True)
    yield Step("another offset in each row", seq.positioned(call, [0, 23]))
    yield Step("one row of positions for the batch", call.given(position_ids=counted[:1] + 2))
    yield Step("falling positions", call.given(position_ids=counted.flip(-1)))
    yield Step("positions with gaps", call.given(position_ids=3 * counted))
    # Rotary attention sees distances alone, so only far-apart tokens show a rounded frequency.
    yield Step(WIDE_GAPS, call.given(position_ids=41 * counted), core=True)
    yield Step("packed sequences", call.given(position_ids=counted % 5))
    yield Step("packed sequences, no mask", call.given(position_ids=counted % 5).without("attention_mask"), core=True)
    if profile.traits.takes("use_cache"):
        packed = call.given(position_ids=counted % 5, use_cache=False).without("attention_mask")
        yield Step("packed sequences, no mask, no cache", packed)
    if "attention_mask" in call.kwargs:
        yield Step("positions from a left-padded mask", seq.positioned_by_mask(seq.padded(profile, call, (2, 4))))


def around(profile: ModelProfile, limit: int) -> Iterator[list[Step]]:
    """Yield series of calls that cross a limit and come back, so that state which remembers a long call shows."""
    far = 2 * limit + 3
    ends = [limit - 1, limit, limit + 1, far, limit + 2, limit, limit + 1, limit - 1, limit + 3, 3, 4 * far, 3, limit]
    if seq.takes_positions(profile):
        yield [
            Step(f"positions up to {end}, limit {limit}", seq.ending_at(profile, end, seed), core=2 <= seed <= 4)
            for seed, end in enumerate(ends)
        ]
        call, length = profile.make(seed=7), profile.base.kwargs["input_ids"].shape[1]
        counted = seq.positioned(call).kwargs["position_ids"]
        peak = counted.clamp(max=limit - 2)
        peak[-1, length // 2] = limit + 4
        yield [
            Step(f"past limit {limit} in the first row only", seq.positioned(call, [limit, 0])),
            Step("a short call", seq.ending_at(profile, 3)),
            Step(f"past limit {limit} in the last row only", seq.positioned(call, [0, limit + 1])),
            Step("a short call", seq.ending_at(profile, 3)),
            Step(f"past limit {limit} in the middle of a row", call.given(position_ids=peak)),
        ]
    if limit > _CHEAP_LENGTH:
        ends = [limit + 2, 3]
    elif limit > 32:
        ends = [limit - 1, limit, limit + 1, min(far, limit + 70), limit + 2, limit, limit - 1, limit + 1, 3]
    if limit + 2 <= profile.longest:
        steps = [
            Step(f"length {end}, limit {limit}", seq.of_length(profile, end, seed), core=end in (3, limit + 1))
            for seed, end in enumerate(ends)
            if end <= profile.longest
        ]
        yield steps + (list(_long_but_low(profile, limit)) if limit <= _CHEAP_LENGTH else [])


def _long_but_low(profile: ModelProfile, limit: int) -> Iterator[Step]:
    """Yield calls with more tokens than the limit, while every position stays below it."""
    call = seq.of_length(profile, limit + 2)
    yield Step(f"padded past limit {limit}", seq.padded(profile, call, right=(3,)))
    if seq.takes_positions(profile):
        counted = seq.positioned(call).kwargs["position_ids"]
        yield Step(f"packed past limit {limit}", call.given(position_ids=counted % (limit // 2 + 1)))
        if "attention_mask" in call.kwargs:
            yield Step(f"left-padded past limit {limit}", seq.positioned_by_mask(seq.padded(profile, call, (3, 4))))


def tokens(profile: ModelProfile) -> Iterator[Step]:
    call, size = profile.make(seed=8), profile.traits.vocabulary
    for name in ("input_ids", "decoder_input_ids"):
        ids = call.kwargs.get(name)
        if ids is None or ids.dim() != 2:
            continue
        special = {0, 1, size - 1, *profile.traits.special_tokens.values(), *profile.limits}
        for token in sorted(token for token in special if 0 <= token < size)[:16]:
            changed = ids.clone()
            changed[0, 0] = changed[-1, -1] = changed[-1, 1 % ids.shape[1]] = token
            yield Step(f"token {token} in {name}", call.given(**{name: changed}))
            yield Step(f"token {token} in one row of {name}", call.given(**{name: torch.cat([changed[:1], ids[1:]])}))
        yield Step(f"one token throughout {name}", call.given(**{name: torch.full_like(ids, 7 % size)}))
    yield Step("equal rows", call.map(lambda t: t[:1].expand_as(t).clone() if len(t) == 2 else t))
    if seq.tokens_of(call) is not None and size <= 2048 and profile.inputs and not profile.inputs.kind:
        whole = profile.make(-(-size // 32), 32)
        ids = whole.kwargs["input_ids"]
        every = (torch.arange(ids.numel()) % size).view_as(ids).to(ids.device)
        yield Step("every token of the vocabulary", whole.given(input_ids=every))
    if profile.inputs and profile.inputs.kind and seq.tokens_of(call) is not None:
        ids = call.kwargs["input_ids"][:, :4]
        yield Step("text alone", type(call)((), {"input_ids": ids}))
