"""A call made from the user's own text, images or sound, by the checkpoint's processor."""

from __future__ import annotations

import wave
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from rewriter.checker.calls import Call
from rewriter.errors import UsageError
from rewriter.models import ModelSpec
from rewriter.models.failures import one_line
from rewriter.models.inputs import Traits


def processed_call(
    model: torch.nn.Module, spec: ModelSpec, texts: Sequence[str], images: Sequence[str], sounds: Sequence[str]
) -> Call:
    """Return one call, whose batch holds all the texts, images and sounds."""
    pictures, recordings = [_read_image(path) for path in images], [_read_wave(path) for path in sounds]
    try:
        processor = transformers.AutoProcessor.from_pretrained(spec.name, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        raise UsageError(
            f"--text, --image and --audio need a checkpoint with a processor: {one_line(error)}"
        ) from error
    try:
        fields = _process(processor, list(texts), pictures, recordings)
    except Exception as error:
        raise UsageError(f"the processor of {spec.name!r} does not take this input: {one_line(error)}") from error
    traits = Traits(model)
    arguments = {name: value for name, value in fields.items() if traits.takes(name)}
    if traits.takes("decoder_input_ids") and traits.setting("is_encoder_decoder") and arguments:
        rows = len(next(iter(arguments.values())))
        start = torch.full((rows, 1), traits.setting("decoder_start_token_id bos_token_id", 0))
        arguments["decoder_input_ids"] = torch.cat([start, fields["labels"]], dim=1) if "labels" in fields else start
    return Call((), arguments).cast(next(model.parameters()).dtype)


def _process(processor: Any, texts: list[str], pictures: list[Any], recordings: list[tuple[Any, int]]) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    arguments: dict[str, Any] = {"images": pictures} if pictures else {}
    if texts:
        if getattr(tokenizer, "pad_token", "") is None:
            tokenizer.pad_token = tokenizer.eos_token
        arguments |= {"text": texts} | ({"padding": True} if not recordings else {})
    if not recordings:
        return processor(**arguments, return_tensors="pt")
    extractor = getattr(processor, "feature_extractor", processor)
    rate = extractor.sampling_rate
    sounds = [_resampled(samples, own_rate, rate) for samples, own_rate in recordings]
    if extractor is processor:
        return processor(sounds, sampling_rate=rate, return_tensors="pt")
    return processor(audio=sounds, sampling_rate=rate, **arguments, return_tensors="pt")


def _read_image(path: str) -> Any:
    try:
        from PIL import Image
    except ModuleNotFoundError as error:
        raise UsageError("--image needs Pillow: pip install pillow") from error
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except OSError as error:
        raise UsageError(f"cannot read the image {path}: {error}") from error


def _read_wave(path: str) -> tuple[np.ndarray, int]:
    try:
        with wave.open(path) as file:
            width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            data = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    except (OSError, EOFError, wave.Error) as error:
        raise UsageError(f"cannot read {path} as a PCM WAV file: {error or 'it is cut short'}") from error
    if not data.size:
        raise UsageError(f"{path} has no samples")
    # Whatever their width, put the samples into the high bytes of 32. Those of 8 bits alone are unsigned.
    wide = np.zeros((data.size // width, 4), np.uint8)
    wide[:, 4 - width :] = (data ^ 0x80 if width == 1 else data).reshape(-1, width)
    return (wide.view("<i4").reshape(-1, channels).mean(axis=1) / 2**31).astype(np.float32), rate


def _resampled(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    """Resample by linear interpolation, which is crude, but the same for both models."""
    times = np.arange(round(len(samples) * wanted / rate)) * rate / wanted
    return np.interp(times, np.arange(len(samples)), samples).astype(np.float32)
