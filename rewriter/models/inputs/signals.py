"""Waveforms, spectrograms and time series."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from rewriter.models.inputs.layers import input_widths
from rewriter.models.inputs.traits import Draw, Keywords, Part, Traits

AUDIO_ARGUMENTS = ("input_features", "input_values", "audio_values", "audio_mel")
_AUDIO = "audio speech encoder"
_BINS = (
    "num_mel_bins feature_projection_input_dim input_feat_per_channel input_feat_size input_dim feature_size n_mels"
)
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask", "audio_mel_mask")


def audio_parts(traits: Traits) -> Iterator[Part]:
    fixed = [2 * n for n in traits.settings("max_source_positions", _AUDIO) if n <= 2048]
    for name in filter(traits.takes, AUDIO_ARGUMENTS):
        if name == "input_values":
            yield functools.partial(_signal, traits, name, (None,), 400)
            yield functools.partial(_signal, traits, name, (traits.setting("audio_channels", 1), None), 640)
            yield functools.partial(_signal, traits, name, (1, None), 1920)
            yield functools.partial(_signal, traits, name, (None,), 1920)
        for bins in dict.fromkeys([*(traits.settings(_BINS, _AUDIO)[:2] or [80, 128]), *input_widths(traits)[:1]]):
            yield functools.partial(_signal, traits, name, (None, bins), 8)
            yield functools.partial(_signal, traits, name, (bins, None), 8)
            if traits.takes("input_ids"):  # here the mask may be over the encoder's output, whose length is unknown
                yield functools.partial(_unmasked, name, bins)
            for frames in (*fixed, 200):
                yield functools.partial(_fixed, traits, name, (bins, frames), frames)
            for frames in (*traits.settings("max_length"), 1001):
                yield functools.partial(_fixed, traits, name, (frames, bins), frames)
                yield functools.partial(_fixed, traits, name, (1, frames, bins), frames)


def _signal(traits: Traits, name: str, shape: tuple[int | None, ...], rate: int, draw: Draw) -> Keywords:
    """Return a signal and its mask. `None` marks the time axis, which gets `rate` samples for each unit of length."""
    frames = rate * min(draw.length, 64)
    made = _fixed(traits, name, tuple(frames if n is None else n for n in shape), frames, draw)
    return {**made, "attention_mask": draw.ones(draw.batch, frames)}


def _unmasked(name: str, bins: int, draw: Draw) -> Keywords:
    return {name: draw.normal(draw.batch, 96, bins)}


def _fixed(traits: Traits, name: str, shape: tuple[int, ...], frames: int, draw: Draw) -> Keywords:
    masks = {mask: draw.ones(draw.batch, frames).bool() for mask in _MASKS if traits.takes(mask)}
    return {name: draw.normal(draw.batch, *shape), **masks}


def series_parts(traits: Traits) -> Iterator[Part]:
    if not traits.takes("past_values"):
        return
    past = traits.setting("context_length", 32) + max(traits.setting("lags_sequence", [0]))
    ahead, features = traits.setting("prediction_length", 4), traits.setting("num_time_features", 0)

    def make(channels: tuple[int, ...], draw: Draw) -> Keywords:
        made = {"past_values": draw.normal(draw.batch, past, *channels), "freq": draw.rows(0)}
        if traits.takes("past_time_features"):
            made.update(
                past_time_features=draw.normal(draw.batch, past, features),
                past_observed_mask=draw.ones(draw.batch, past, *channels).float(),
                future_values=draw.normal(draw.batch, ahead, *channels),
                future_time_features=draw.normal(draw.batch, ahead, features),
            )
        return {**made, "past_values_padding": 0 * draw.ones(draw.batch, past)}

    yield functools.partial(make, ())
    yield functools.partial(make, (traits.setting("num_input_channels input_size", 1),))
