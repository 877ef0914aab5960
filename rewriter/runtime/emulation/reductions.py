"""Reductions and scans that must not see the pads."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from rewriter.runtime.emulation.compaction import raveled
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, perform_method, require
from rewriter.runtime.emulation.number import Number, common_dtype, scalar_tensor
from rewriter.runtime.emulation.padded import (
    Padded,
    is_tensor_like,
    padded,
    size_product,
    with_pads,
)
from rewriter.runtime.emulation.pointwise import POINTWISE_HANDLERS

_ZERO_NEUTRAL = ("sum", "nansum", "any", "count_nonzero")
_ONE_NEUTRAL = ("prod", "all", "cumprod")
_LARGEST = ("max", "amax", "argmax", "logsumexp", "softmax", "log_softmax", "cummax", "logcumsumexp")
_SMALLEST = ("min", "amin", "argmin", "cummin")


class ValuesAndIndices(NamedTuple):
    """What `max`, `sort` and `topk` return along an axis."""

    values: Any
    indices: Any


def wrapped_results(result: Any, counts: list[Any]) -> Any:
    if isinstance(result, torch.Tensor):
        return padded(result, counts)
    return ValuesAndIndices(padded(result[0], counts), padded(result[1], counts))


def _neutral(name: str, dtype: torch.dtype) -> Any:
    if name not in _LARGEST and name not in _SMALLEST:
        return 1 if name in _ONE_NEUTRAL else 0
    if dtype == torch.bool:
        return name in _SMALLEST
    if dtype.is_floating_point:
        return math.inf if name in _SMALLEST else -math.inf
    return torch.iinfo(dtype).max if name in _SMALLEST else torch.iinfo(dtype).min


def _reduced_axes(source: Padded, dim: Any) -> list[int]:
    if dim is None or isinstance(dim, (tuple, list)) and len(dim) == 0:
        return list(range(source.dim()))
    return [axis % source.dim() for axis in (dim if isinstance(dim, (tuple, list)) else [dim])]


def _counts_after(source: Padded, axes: list[int], keepdim: bool) -> list[Any]:
    return [None if axis in axes else n for axis, n in enumerate(source.counts) if keepdim or axis not in axes]


def _neutralized(name: str, source: Padded, axes: list[int]) -> torch.Tensor:
    fill = _neutral(name, source.dtype)
    if not fill:
        return source.data
    return with_pads(source.data, [n if axis in axes else None for axis, n in enumerate(source.counts)], fill)


def _number_reduced(source: Padded, axes: list[int]) -> Any:
    return size_product([source.shape[axis] for axis in axes])


def _keepdim(operation: Operation, position: int) -> bool:
    return operation.argument(position, "keepdim", operation.kwargs.get("keepdims", False))


def _reduce(operation: Operation) -> Any:
    name, source, dim = operation.name, operation.args[0], operation.argument(1, "dim")
    if name in ("max", "min") and is_tensor_like(operation.argument(1, "other")):
        return POINTWISE_HANDLERS["maximum"](operation)
    if not isinstance(source, Padded):
        return DECLINED
    axes, keepdim = _reduced_axes(source, dim), _keepdim(operation, 2)
    if dim is None and name in ("argmax", "argmin") and source.dim() > 1:
        return DECLINED if keepdim else perform_method(name, raveled(source))
    counts, number = _counts_after(source, axes, keepdim), _number_reduced(source, axes)
    if not isinstance(number, Number):
        return wrapped_results(operation.run(source.data), counts)
    if name == "mean":
        dtype = operation.kwargs.get("dtype") or source.dtype
        if not dtype.is_floating_point:
            return DECLINED
        wide = common_dtype(dtype, torch.float32)
        return padded((source.data.to(wide).sum(axes, keepdim) / number.tensor.to(wide)).to(dtype), counts)
    if name in ("median", "nanmedian", "nanmean", "mode"):
        return _median(source, dim, keepdim) if name == "median" else DECLINED
    if name in _LARGEST + _SMALLEST and name != "logsumexp":
        require(number.tensor > 0, f"{name} of an empty tensor")
    return wrapped_results(operation.run(_neutralized(name, source, axes)), counts)


def _median(source: Padded, dim: Any, keepdim: bool) -> Any:
    if dim is not None:
        return DECLINED  # Which index torch reports among equal values is unspecified.
    values = raveled(source)
    count = values.counts[0].tensor
    ordered = with_pads(values.data, values.counts, _neutral("min", values.dtype)).sort()[0]
    middle = ordered.index_select(0, ((count - 1) // 2).clamp(min=0).reshape(1)).reshape(())
    if not values.dtype.is_floating_point:
        return middle
    return torch.where(values.data.isnan().any() | (count == 0), torch.full_like(middle, math.nan), middle)


def _var_or_std(operation: Operation) -> Any:
    source, dim = operation.args[0], operation.argument(1, "dim")
    if not isinstance(source, Padded):
        return DECLINED
    unbiased = dim if isinstance(dim, bool) else operation.argument(2, "unbiased", True)
    axes, keepdim = _reduced_axes(source, None if isinstance(dim, bool) else dim), _keepdim(operation, 3)
    correction = operation.kwargs.get("correction", 1 if unbiased else 0)
    wide = source.to(common_dtype(source.dtype, torch.float32))
    centred = wide - wide.mean(axes, keepdim=True)
    number = scalar_tensor(_number_reduced(source, axes), source.device)
    freedom = (number.to(wide.dtype) - correction).clamp(min=0)
    if operation.name == "var":
        return ((centred * centred).sum(axes, keepdim) / freedom).to(source.dtype)
    # Like std, and unlike sqrt, the norm has a gradient of zero where all values are equal.
    lengths = torch.linalg.vector_norm(centred.data, 2, axes, keepdim)
    return padded((lengths / freedom.sqrt()).to(source.dtype), _counts_after(source, axes, keepdim))


def _norm(operation: Operation) -> Any:
    source, order = operation.args[0], operation.argument(1, "p", operation.kwargs.get("ord"))
    if not isinstance(source, Padded) or not (
        order is None or order == "fro" or isinstance(order, (int, float)) and order > 0
    ):
        return DECLINED
    axes = _reduced_axes(source, operation.argument(2, "dim"))
    if operation.name == "normalize":
        return padded(operation.run(source.data), source.counts)
    return padded(operation.run(source.data), _counts_after(source, axes, _keepdim(operation, 3)))


def _scan(operation: Operation) -> Any:
    source, dim = operation.args[0], operation.argument(1, "dim")
    if not isinstance(source, Padded) or dim is None:
        return DECLINED
    return wrapped_results(
        operation.run(_neutralized(operation.name, source, [dim % source.dim()])), list(source.counts)
    )


def _equal(operation: Operation) -> Any:
    """Handle `torch.equal` and `torch.allclose`, which return a Python bool."""
    first, second = operation.args[0], operation.argument(1, "other")
    if holds_proxy((first, second)):
        return DECLINED
    if operation.name == "allclose":
        return Number(torch.isclose(*operation.args, **operation.kwargs).all())
    return Number((first == second).all()) if first.shape == second.shape else False


_REDUCTIONS = "mean median nanmedian nanmean mode prod all max amax argmax logsumexp min amin argmin".split()
REDUCTION_HANDLERS = {
    **dict.fromkeys((*_ZERO_NEUTRAL, *_REDUCTIONS), _reduce),
    **dict.fromkeys(("var", "std"), _var_or_std),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "normalize"), _norm),
    **dict.fromkeys("softmax log_softmax cumsum cumprod cummax cummin logcumsumexp".split(), _scan),
    **dict.fromkeys(("equal", "allclose"), _equal),
}
