"""Gathers and scatters with ragged indices."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.emulation.compaction import raveled
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, perform, require
from rewriter.runtime.emulation.indexing import checked_index
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import (
    Padded,
    assign_item,
    broadcast_data,
    conformed,
    counts_of,
    data_of,
    is_tensor_like,
    padded,
    ragged_axes,
    unified,
    validity,
    with_pads,
)


def _index_add(operation: Operation) -> Any:
    target, axis = operation.args[0], operation.argument(1, "dim")
    index, source = operation.argument(2, "index"), operation.argument(3, "source")
    if isinstance(target, Padded) or not holds_proxy((index, source)) or index.dim() != 1:
        return DECLINED
    axis %= target.dim()
    if [other for other in ragged_axes(source) if other != axis] or holds_proxy(operation.kwargs.get("alpha")):
        return DECLINED
    # The pads add zeros to the first row.
    index, source = unified([index, source], [[axis], list(range(source.dim()))])[0]
    alpha = operation.kwargs.get("alpha", 1)
    return operation.function(target, axis, index, source if alpha == 1 else source * alpha)


def _assign(operation: Operation) -> Any:
    """Handle `index_copy`, `index_fill` and `index_put`."""
    target = operation.args[0]
    if not holds_proxy((operation.args, operation.kwargs)):
        return DECLINED
    if operation.name.startswith("index_put"):
        key, value = tuple(operation.argument(1, "indices")), operation.argument(2, "values")
        if operation.argument(3, "accumulate", False):
            return _accumulate(operation, key, value)
    else:
        key = (*[slice(None)] * (operation.argument(1, "dim") % target.dim()), operation.argument(2, "index"))
        value = operation.argument(3, "value" if "fill" in operation.name else "source")
    result = target if operation.name.endswith("_") else target.clone()
    perform("setitem", assign_item, (result, key, value), {})
    return result


def _accumulate(operation: Operation, key: tuple[Any, ...], value: Any) -> Any:
    target = operation.args[0]
    if isinstance(target, Padded) or any([part.dtype == torch.bool for part in key]):
        return DECLINED
    indices, counts = broadcast_data(key)
    selected = padded(target.detach()[tuple(indices)], counts + [None] * (target.dim() - len(key)))
    return operation.function(target, tuple(indices), conformed(value, selected), True)


def _scatter(operation: Operation) -> Any:
    """Handle `scatter`, `scatter_add` and `scatter_reduce`. The pads go to a spare slice, which is then dropped."""
    target, axis, index = operation.args[0], operation.argument(1, "dim"), operation.argument(2, "index")
    source = operation.argument(3, "src", operation.kwargs.get("value"))
    if isinstance(target, Padded) or not holds_proxy((index, source)):
        return DECLINED
    axis, size = axis % target.dim(), target.shape[axis]
    if isinstance(source, Number):
        source = source.tensor.to(target.dtype).expand(data_of(index).shape)
    places = with_pads(data_of(index), counts_of(index), size)
    if is_tensor_like(source):
        source = data_of(source)
        for other in range(source.dim()):
            reach = torch.arange(places.shape[other], device=places.device).clamp(max=source.shape[other] - 1)
            source = source.index_select(other, reach)
    require(data_of(index) < size, "index out of range")
    wider = torch.cat([target, torch.zeros_like(target.narrow(axis, 0, 1))], axis)
    options = {key: value for key, value in operation.kwargs.items() if key in ("reduce", "include_self")}
    name = operation.name[:-1] if operation.name.endswith("_") else operation.name
    result = getattr(wider, name)(axis, places, source, *operation.args[4:], **options).narrow(axis, 0, size)
    return target.copy_(result) if operation.name.endswith("_") else result


def _masked_scatter(operation: Operation) -> Any:
    target, mask, source = operation.args[0], operation.argument(1, "mask"), operation.argument(2, "source")
    if not isinstance(source, Padded) or holds_proxy((target, mask)):
        return DECLINED
    values, flags = raveled(source), mask.expand(target.shape).reshape(-1)
    require(flags.sum() <= values.counts[0].tensor, "masked_scatter has too few values")
    places = (flags.to(torch.int64).cumsum(0) - 1).clamp(0, values.data.shape[0] - 1)
    result = torch.where(mask, values.data[places].reshape(target.shape), target)
    return target.copy_(result) if operation.name.endswith("_") else result


def _gather(operation: Operation) -> Any:
    source, axis, index = operation.args[0], operation.argument(1, "dim"), operation.argument(2, "index")
    if not holds_proxy((source, index)):
        return DECLINED
    data, places, counts = data_of(source), data_of(index), counts_of(index)
    axis %= data.dim()
    if counts_of(source)[axis] is not None:
        places = checked_index(places, source.counts[axis], validity(places, counts))
    for other in ragged_axes(index):
        if other != axis:
            reach = torch.arange(places.shape[other], device=places.device).clamp(max=data.shape[other] - 1)
            data = data.index_select(other, reach)
    return padded(data.gather(axis, places), counts)


def _both_forms(names: str) -> list[str]:
    return [name + suffix for name in names.split() for suffix in ("", "_")]


SCATTER_HANDLERS = {
    **dict.fromkeys(_both_forms("index_add"), _index_add),
    **dict.fromkeys(_both_forms("index_copy index_fill index_put"), _assign),
    **dict.fromkeys(_both_forms("scatter scatter_add scatter_reduce"), _scatter),
    **dict.fromkeys(_both_forms("masked_scatter"), _masked_scatter),
    "gather": _gather,
}
