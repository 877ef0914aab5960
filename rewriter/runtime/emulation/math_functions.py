"""The `math` module, on numbers that stay in the graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.onnx_operations import under_onnx
from rewriter.runtime.emulation.builtin_functions import finite_sequence, presence_pairs, rounded_to_int
from rewriter.runtime.emulation.dispatch import DECLINED, holds_proxy, proxies_in, require
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.number import Number, in_doubles, scalar_tensor
from rewriter.runtime.emulation.onnx_doubles import ONNX_DOUBLES
from rewriter.runtime.emulation.selection import select


def _exact_logarithm(base: int) -> Callable[..., Any]:
    def run(x: torch.Tensor) -> torch.Tensor:
        # ONNX and XLA divide two logarithms, which can put an exact power a last digit past a whole number.
        estimate = x.log() / scalar_tensor(math.log(base), x.device)
        whole = estimate.round()
        return torch.where((estimate - whole).abs() <= whole.abs() * 2.0**-51, whole, estimate)

    return run


_POSITIVE = ("log", "log2", "log10")
_REAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name) for name in "sqrt exp expm1 log1p sin cos tan asin acos atan sinh cosh tanh".split()
    },
    **{name: getattr(torch, name) for name in "erf erfc pow atan2 hypot copysign fmod isnan isinf isfinite".split()},
    "fabs": torch.abs,
    "log": lambda x, base=None: x.log() if base is None else x.log() / base.log(),
    "log2": _exact_logarithm(2),
    "log10": _exact_logarithm(10),
}
_ROUNDINGS = {"ceil": torch.ceil, "floor": torch.floor, "trunc": torch.trunc}


def math_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "prod":
        product = kwargs.get("start", 1)
        for present, item in presence_pairs(finite_sequence(args[0])):
            product = select(present, product * item, product)
        return product
    numbers = [as_size(item) for item in args]
    if not holds_proxy(numbers):
        return DECLINED
    device = proxies_in(numbers)[0].tensor.device
    if name in _ROUNDINGS:
        return rounded_to_int(_ROUNDINGS[name], numbers[0])
    if name == "isqrt":
        return rounded_to_int(torch.floor, math_call("sqrt", args, kwargs))
    if name in ("radians", "degrees"):
        return numbers[0] * (math.pi / 180 if name == "radians" else 180 / math.pi)
    if name == "isclose":
        return Number(
            in_doubles(_is_close, [*numbers, kwargs.get("rel_tol", 1e-9), kwargs.get("abs_tol", 0.0)], device)
        )
    if name not in _REAL_FUNCTIONS:
        return DECLINED
    if name in _POSITIVE or name == "sqrt":
        value = scalar_tensor(numbers[0], device)
        require(~(value < 0 if name == "sqrt" else value <= 0), "math domain error")
    function = ONNX_DOUBLES[name] if name in ONNX_DOUBLES and under_onnx() else _REAL_FUNCTIONS[name]
    return Number(in_doubles(function, numbers, device))


def _is_close(a: torch.Tensor, b: torch.Tensor, relative: torch.Tensor, absolute: torch.Tensor) -> torch.Tensor:
    gap = (a - b).abs()
    return (a == b) | ((gap < math.inf) & (gap <= torch.maximum(relative * torch.maximum(a.abs(), b.abs()), absolute)))
