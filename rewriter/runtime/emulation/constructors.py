"""Tensors made from numbers that were read from tensors."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.emulation.dispatch import DECLINED, Operand, Operation, holds_proxy, require
from rewriter.runtime.emulation.formulas import Formula
from rewriter.runtime.emulation.indexing import RelativeStop, as_size
from rewriter.runtime.emulation.number import (
    Number,
    common_dtype,
    distance,
    has_data_dependent_dtype,
    is_fractional,
    moved,
    scalar_tensor,
)
from rewriter.runtime.emulation.padded import Padded, is_tensor_like, padded
from rewriter.runtime.emulation.terms import ramp_term, stored_term, strided_term
from rewriter.runtime.emulation.unsized import unsized

_LEGACY_DTYPES = {"LongTensor": torch.int64, "IntTensor": torch.int32, "FloatTensor": torch.float32}


def stacked_numbers(value: Any, device: Any) -> Any:
    """Convert nested lists of numbers to one tensor of bool, int64 or float64."""
    if not isinstance(value, (list, tuple)):
        value = value.operand() if isinstance(value, Operand) else value
        return value if is_tensor_like(value) else scalar_tensor(value, device)
    items = [stacked_numbers(item, device) for item in value]
    dtype = items[0].dtype
    for item in items:
        dtype = common_dtype(dtype, item.dtype)
    return torch.stack([item.to(dtype) for item in items])


def device_in(value: Any) -> Any:
    """Return the device of the first tensor or proxy inside `value`."""
    if isinstance(value, (list, tuple)):
        devices = [device for device in [device_in(item) for item in value] if device is not None]
        return devices[0] if devices else None
    if isinstance(value, Number):
        return value.tensor.device
    return getattr(value, "device", None) if isinstance(value, (torch.Tensor, Operand)) else None


def _options(operation: Operation, inputs: Any) -> tuple[Any, Any]:
    """Return the dtype, if one is named, and the device of a new tensor."""
    like = operation.args[0] if operation.name.startswith("new_") else None
    dtype = operation.kwargs.get("dtype") or (_LEGACY_DTYPES.get(operation.name) if like is None else like.dtype)
    device = operation.kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
    return dtype, device_in(inputs) or device if under_jax() else device


def _default_dtype(values: Any) -> torch.dtype:
    return torch.get_default_dtype() if values.dtype.is_floating_point else values.dtype


def from_numbers(operation: Operation, source: Any) -> Any:
    """Handle `torch.tensor(source)` and similar calls, for Python numbers and lists of them."""
    dtype, device = _options(operation, source)
    if dtype is None and operation.name != "scalar_tensor" and has_data_dependent_dtype(source):
        return operation.run_for_real()
    values = stacked_numbers(source, device_in(source))
    typed = holds_proxy(source, torch.Tensor) and not holds_proxy(source)
    dtype = dtype or (values.dtype if typed else _default_dtype(values))
    return values.detach().to(device=device, dtype=dtype).clone()


def _filled(operation: Operation) -> Any:
    """Handle `zeros`, `ones`, `empty`, `full`, and their `new_` forms."""
    first = 1 if operation.name.startswith("new_") else 0
    if operation.name.endswith("full"):
        sizes, fill = list(operation.argument(first, "size")), operation.argument(first + 1, "fill_value")
    else:
        sizes, fill = operation.sizes(first), 1.0 if operation.name.endswith("ones") else 0.0
    sizes, fill = [as_size(size) for size in sizes], as_size(fill)
    if not holds_proxy((operation.args, sizes, fill)) or operation.kwargs.get("requires_grad"):
        return DECLINED
    dtype, device = _options(operation, [sizes, fill])
    value = scalar_tensor(fill, device)
    value = value.to(device=device, dtype=dtype or _default_dtype(value))
    unbounded = [axis for axis, size in enumerate(sizes) if isinstance(size, Number) and size.bound is None]
    counts = [size if isinstance(size, Number) else None for size in sizes]
    if not unbounded:
        return padded(
            value.expand([size.bound if isinstance(size, Number) else size for size in sizes]).clone(), counts
        )
    if under_jax():
        return Formula(strided_term(stored_term(value), sizes, []))
    if len([count for count in counts if count is not None]) > 1:
        return DECLINED

    def data_at(capacity: Any) -> torch.Tensor:
        return value.expand([capacity if isinstance(size, Number) else size for size in sizes])

    return unsized(sizes[unbounded[0]], unbounded[0], data_at, operation.run_for_real)


def _arange(operation: Operation) -> Any:
    """Handle `arange` with bounds from tensors: at a static size, padded to a bound, or as an unbounded tensor."""
    given = [as_size(item) for item in operation.args]
    if len(given) > 1 and isinstance(given[1], RelativeStop):
        given[1] = given[0] + given[1].width
    if "end" in operation.kwargs or "step" in operation.kwargs or not holds_proxy(given):
        return DECLINED
    start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
    if any([is_fractional(item) for item in given]) or isinstance(step, Number):
        return DECLINED
    dtype, device = _options(operation, given)
    if step < 0 and under_jax():
        length = Number(scalar_tensor((start - stop - step - 1) // -step, device))
        return Formula(ramp_term(start, step, length, dtype or torch.int64))
    if step <= 0:
        return DECLINED

    def data_at(capacity: Any) -> torch.Tensor:
        steps = torch.arange(capacity, device=device) * step + scalar_tensor(start, device)
        return steps.to(dtype or torch.int64)

    width = distance(start, stop)
    if width is not None:
        return data_at((width + step - 1) // step)
    count: Any = stop if not isinstance(start, Number) and start == 0 else stop - start
    count = count if step == 1 else (count + (step - 1)) // step
    stop_bound = stop.bound if isinstance(stop, Number) else None
    if count.bound is None and stop_bound is not None and not isinstance(start, Number) and start >= 0:
        require(count.tensor >= 0, "arange ends before it starts")
        count = Number(count.tensor, stop_bound)
    if under_jax() and count.bound is None:
        return Formula(ramp_term(start, step, count, dtype or torch.int64))
    return unsized(count, 0, data_at, operation.run_for_real)


def _linspace(operation: Operation) -> Any:
    ends, steps = [operation.argument(0, "start"), operation.argument(1, "end")], operation.argument(2, "steps")
    if not holds_proxy(ends) or holds_proxy(steps) or holds_proxy(ends, Padded) or steps < 2:
        return DECLINED
    dtype, device = _options(operation, ends)
    if dtype is not None and not dtype.is_floating_point:
        return DECLINED
    start, end = [moved(stacked_numbers(item, device), device).to(dtype or torch.get_default_dtype()) for item in ends]
    places, stride = torch.arange(steps, device=device), (end - start) / (steps - 1)
    # As torch does, each half counts from its own end.
    return torch.where(places < steps // 2, start + stride * places, end - stride * (steps - 1 - places))


FROM_DATA = ("tensor", "as_tensor", "asarray", "scalar_tensor", "new_tensor", "from_numpy", *_LEGACY_DTYPES)
CONSTRUCTOR_HANDLERS = {
    **dict.fromkeys(
        [prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full")], _filled
    ),
    "arange": _arange,
    "linspace": _linspace,
}
