"""Functions of float64 tensors for which onnxruntime has no kernel, in terms of ones that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from rewriter.runtime.emulation.number import scalar_tensor

_SERIES_TERMS, _NODES, _NODES_PER_UNIT = 20, 56, 8


def _double_tan(x: torch.Tensor) -> torch.Tensor:
    return x.sin() / x.cos()


def _double_atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    smaller, larger = torch.minimum(x.abs(), y.abs()), torch.maximum(x.abs(), y.abs())
    slope = torch.where(smaller == larger, smaller.sign(), smaller / larger)
    angle = slope.float().atan().double()
    # The error of the float32 angle is so small that it equals its own tangent.
    sine, cosine = angle.sin(), angle.cos()
    angle = angle + (slope * cosine - sine) / (cosine + slope * sine)
    pi = scalar_tensor(math.pi, x.device)
    angle = torch.where(y.abs() > x.abs(), pi / 2 - angle, angle)
    angle = torch.where(x < 0, pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


def _leg(x: torch.Tensor) -> torch.Tensor:
    return ((1 - x) * (1 + x)).sqrt()


def _double_sinh(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() * _double_cosh(x)


def _double_cosh(x: torch.Tensor) -> torch.Tensor:
    return (x.exp() + (-x).exp()) / 2


def _erf_near_zero(x: torch.Tensor) -> torch.Tensor:
    series, ratio = torch.ones_like(x), 2 * x * x
    for term in range(_SERIES_TERMS, 0, -1):
        series = 1 + series * ratio / (2 * term + 1)
    return x * series * (-x * x).exp() * scalar_tensor(2 / math.sqrt(math.pi), x.device)


def _erfc_of_tail(x: torch.Tensor) -> torch.Tensor:
    """Apply the trapezoid rule to `x / pi * exp(-x**2) * integral(exp(-t**2) / (t**2 + x**2))`, for `x >= 1`."""
    x = torch.where(x > 30, torch.full_like(x, 30), x)
    squares = (torch.arange(-_NODES, _NODES + 1, device=x.device).double() / _NODES_PER_UNIT) ** 2
    integral = ((-squares).exp() / (squares + (x * x).unsqueeze(-1))).sum(-1) / _NODES_PER_UNIT
    return integral * x * (-x * x).exp() / scalar_tensor(math.pi, x.device)


def _double_erf(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < 1, _erf_near_zero(x), x.sign() * (1 - _erfc_of_tail(x.abs())))


def _double_erfc(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 1, 1 - _double_erf(x), _erfc_of_tail(x))


ONNX_DOUBLES: dict[str, Callable[..., torch.Tensor]] = {
    "tan": _double_tan,
    "atan": lambda x: _double_atan2(x, torch.ones_like(x)),
    "atan2": _double_atan2,
    "asin": lambda x: _double_atan2(x, _leg(x)),
    "acos": lambda x: _double_atan2(_leg(x), x),
    "sinh": _double_sinh,
    "cosh": _double_cosh,
    "erf": _double_erf,
    "erfc": _double_erfc,
}
