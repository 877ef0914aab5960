"""Compare two results, leaf by leaf."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Leaves = dict[str, Any]
GRADIENT = "gradient of "
NOISE_MARGIN = 4
"""How many times larger than the original's own rounding noise a difference may be."""


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """Two elements are equal within `limit * (|expected| + scale)`; scale is the tensor's largest magnitude."""

    limit: float
    gradient_limit: float


FULL = Tolerance(1e-5, 1e-4)
HALF = {torch.bfloat16: Tolerance(8e-3, 3e-2), torch.float16: Tolerance(1e-3, 4e-3)}
TRACED = Tolerance(1e-4, 1e-4)
OTHER_RUNTIME = Tolerance(5e-4, 5e-4)


@dataclasses.dataclass(frozen=True)
class Verdict:
    difference: float = 0.0
    fault: str = ""


class Named(dict[str, Any]):
    """Parts of a result whose keys are whole descriptions, such as `gradient of fc.weight`."""


def leaves_of(value: Any, path: str = "output") -> Leaves:
    return dict(_walk(value, path, set(), plain_data=True))


def _walk(value: Any, path: str, seen: set[int], plain_data: bool) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a result with its path. Without `plain_data`, yield only tensors."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Named):
        for key, item in value.items():
            yield from _walk(item, key, seen, plain_data)
    elif isinstance(value, Mapping):
        if plain_data and type(value) is not dict:
            yield f"the type of {path}", type(value).__name__
        for key, item in value.items():
            yield from _walk(item, f"{path}.{key}", seen, plain_data)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _walk(item, f"{path}[{index}]", seen, plain_data)
    elif value is None or isinstance(value, (bool, int, float, str, bytes, np.generic)):
        if plain_data:
            yield path, value.item() if isinstance(value, np.generic) else value
    elif id(value) not in seen and not isinstance(value, (torch.nn.Module, type)):
        # Of an object such as a cache, the tensors count. Its other fields are its own business.
        is_record = dataclasses.is_dataclass(value)
        names = [f.name for f in dataclasses.fields(value)] if is_record else list(getattr(value, "__dict__", ()))
        if plain_data:
            yield f"the type of {path}", type(value).__name__
        for name in names:
            yield from _walk(getattr(value, name), f"{path}.{name}", seen | {id(value)}, plain_data and is_record)


def compare(expected: Leaves, got: Leaves, tolerance: Tolerance, control: Leaves | None = None) -> Verdict:
    """Compare two results. `control` is a second result of the original: what it moves by is allowed for as noise."""
    if missing := [path for path in expected if path not in got]:
        return Verdict(fault=f"{missing[0]} is missing")
    if extra := [path for path in got if path not in expected]:
        return Verdict(fault=f"{extra[0]} is not there in the original")
    # A gradient that is zero on paper is rounding noise of the size of the others.
    floor = 1e-2 * max((_scale(v) for path, v in expected.items() if path.startswith(GRADIENT)), default=0.0)
    largest = 0.0
    for path, want in expected.items():
        limit, least = (tolerance.gradient_limit, floor) if path.startswith(GRADIENT) else (tolerance.limit, 0.0)
        verdict = _compare_leaf(want, got[path], limit, least, (control or {}).get(path))
        largest = max(largest, verdict.difference)
        if verdict.fault:
            return Verdict(largest, f"{path} {verdict.fault}")
    return Verdict(largest)


def _compare_leaf(want: Any, got: Any, limit: float, least: float, control: Any) -> Verdict:
    """Compare two values. `least` is the smallest scale, and `control` a second value from the original."""
    if isinstance(want, float) and isinstance(got, float):
        want, got = torch.tensor(want, dtype=torch.float64), torch.tensor(got, dtype=torch.float64)
    if not (isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor)):
        same = type(want) is type(got) and want == got
        return Verdict() if same else Verdict(fault=f"is {_show(got)}, not {_show(want)}")
    for aspect in ("dtype", "shape", "device", "layout"):
        if getattr(want, aspect) != getattr(got, aspect):
            return Verdict(fault=f"has {aspect} {getattr(got, aspect)}, not {getattr(want, aspect)}")
    want, got = _dense(want), _dense(got)
    if torch.equal(want, got):
        return Verdict()
    if not want.is_floating_point():
        if isinstance(control, torch.Tensor) and not torch.equal(control, want):  # a near tie, as in an argmax
            return Verdict()
        wrong = want != got
        return Verdict(fault=f"differs in {int(wrong.sum())} of {want.numel()} elements")
    finite = want.isfinite() & got.isfinite()
    if (odd := ~(finite | (want == got) | (want.isnan() & got.isnan()))).any():
        return Verdict(fault=f"is {got[odd][0].item():.6g} where the original has {want[odd][0].item():.6g}")
    scale = max(_scale(want), least, torch.finfo(want.dtype).tiny)
    noise = 0.0
    if isinstance(control, torch.Tensor) and control.shape == want.shape:
        noise = NOISE_MARGIN * (_dense(control) - want).nan_to_num(0, 0, 0).abs().max().item()
    want, got = (t[finite].to("cpu", torch.float64) for t in (want, got))
    gaps = (want - got).abs()
    if not gaps.numel():
        return Verdict()
    difference = (gaps / want.abs().clamp(min=scale)).max().item()
    if (wrong := gaps > (limit * (want.abs() + scale)).clamp(min=noise)).any():
        worst = gaps[wrong].max().item()
        return Verdict(difference, f"differs by {worst:.3g} at scale {scale:.3g} (tolerance {limit:g})")
    return Verdict(difference)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _scale(tensor: torch.Tensor) -> float:
    """Return the largest magnitude, without fill values such as -1e9, which would hide every other element."""
    sizes = _dense(tensor).abs().flatten().float()
    largest = sizes.max().item() if sizes.numel() else 0.0
    if math.isfinite(largest) and largest < 9e3:
        return largest
    finite = sizes[sizes.isfinite()]
    if not finite.numel():
        return 0.0
    ordinary = finite[finite < 9e3]
    is_filled = ordinary.numel() and ordinary.max() < 1e3 and ordinary.max() > 0
    return (ordinary if is_filled else finite).max().item()


def _show(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)
