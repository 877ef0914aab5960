"""Views and reshapes of ragged tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.emulation.compaction import raveled
from rewriter.runtime.emulation.dispatch import (
    DECLINED,
    Operation,
    allows_real_sizes,
    holds_proxy,
    realize,
    require,
)
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.number import Number, scalar_tensor
from rewriter.runtime.emulation.padded import (
    Padded,
    SliceLength,
    along,
    conformed,
    counts_of,
    data_of,
    is_one,
    padded,
    ragged_axes,
    rewrapped,
    same_count,
    size_product,
    view_of,
)
from rewriter.runtime.emulation.structure import is_unbacked_dim

_LONGEST_SELECTION = 2**40


def permutation(operation: Operation) -> Any:
    """Return the order into which `permute`, `transpose` or a similar call puts the axes, or `None`."""
    source = operation.args[0]
    order = list(range(source.dim()))
    if operation.name == "permute":
        order = operation.sizes(1)
    elif operation.name == "t":
        order = order[::-1]
    else:
        first, second = operation.argument(1, "dim0"), operation.argument(2, "dim1")
        if not isinstance(first, int) or not isinstance(second, int):
            return None
        if operation.name in ("movedim", "moveaxis"):
            order.insert(second % source.dim(), order.pop(first))
        else:
            order[first], order[second] = order[second], order[first]
    return order


def _permute(operation: Operation) -> Any:
    source = operation.args[0]
    order = permutation(operation) if isinstance(source, Padded) else None
    if order is None:
        return DECLINED
    return view_of(source, source.data.permute(order), [source.counts[axis] for axis in order])


def _unsqueeze(operation: Operation) -> Any:
    source = operation.args[0]
    if not isinstance(source, Padded):
        return DECLINED
    axis, counts = operation.argument(1, "dim") % (source.dim() + 1), counts_of(source)
    return view_of(source, source.data.unsqueeze(axis), counts[:axis] + [None] + counts[axis:])


def _squeeze(operation: Operation) -> Any:
    source, dim = operation.args[0], operation.argument(1, "dim")
    if not isinstance(source, Padded):
        if isinstance(source, torch.Tensor) and isinstance(dim, int) and is_unbacked_dim(source, dim):
            return _squeeze_unbacked(source, dim)
        return DECLINED
    axes = range(source.dim()) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    axes = [axis % source.dim() for axis in axes]
    for axis in ragged_axes(source):
        if axis in axes:
            if allows_real_sizes():
                return DECLINED
            require(source.counts[axis].tensor != 1, "squeeze makes the rank depend on data")
    kept = [axis for axis in range(source.dim()) if axis not in axes or not is_one(source.shape[axis])]
    return view_of(source, source.data.reshape([source.data.shape[a] for a in kept]), [source.counts[a] for a in kept])


def _squeeze_unbacked(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Squeeze an unbacked size, to one rank: a selection keeps its dimension, and a size read from a tensor is 1."""
    if statically_known_true(tensor.shape[dim] <= _LONGEST_SELECTION):
        torch._check(tensor.shape[dim] != 1, lambda: "squeeze makes the rank depend on data")
        return tensor
    torch._check(tensor.shape[dim] == 1, lambda: "squeeze makes the rank depend on data")
    return tensor.select(dim, 0)


def _is_inferred(size: Any) -> bool:
    return not isinstance(size, Number) and statically_known_true(size == -1)


def _static_runs(sizes: Any) -> list[Any]:
    """Return the products of the static sizes before, between and after the others."""
    runs = [1]
    for size in sizes:
        runs = [*runs, 1] if isinstance(size, Number) or _is_inferred(size) else [*runs[:-1], runs[-1] * size]
    return runs


def _is_count(size: Number, count: Number) -> bool:
    """Return whether `size` is `count`, or the bound of the slice that has this length."""
    if isinstance(count, SliceLength) and count.cut is not None and count.cut[0] is size.tensor:
        require(size.tensor == count.tensor, "the shape does not match the number of elements")
        return True
    return same_count(size, count)


def reshaped(source: Padded, sizes: list[Any]) -> Any:
    """Reshape a ragged tensor: as a view if its ragged axes carry over, and else by moving its elements."""
    ragged = [source.counts[axis] for axis in ragged_axes(source)]
    given = [size for size in sizes if isinstance(size, Number)]
    paired = len(given) == len(ragged) and all([_is_count(a, b) for a, b in zip(given, ragged, strict=False)])
    if paired:
        rest = size_product(_static_runs(source.shape)) // size_product(_static_runs(sizes))
        sizes = [rest if _is_inferred(size) else size for size in sizes]
    before, after = _static_runs(source.shape), _static_runs(sizes)
    if len(before) == len(after) and (paired or len(ragged) == 1 and not given):
        if all([statically_known_true(a == b) for a, b in zip(before, after, strict=True)]):
            axes = ragged_axes(source)
            picked = [axes.pop(0) if isinstance(size, Number) or _is_inferred(size) else None for size in sizes]
            shape = [
                size if axis is None else source.data.shape[axis] for size, axis in zip(sizes, picked, strict=True)
            ]
            return view_of(
                source, source.data.reshape(shape), [None if a is None else source.counts[a] for a in picked]
            )
    return _regrouped(source, sizes)


def _regrouped(source: Padded, sizes: list[Any]) -> Any:
    """Reshape by moving the elements, where the ragged axes do not simply carry over."""
    flat = raveled(source)
    total, flat_capacity = flat.counts[0].tensor, flat.data.shape[0]
    known = scalar_tensor(size_product([size for size in sizes if not _is_inferred(size)]), source.device)
    sizes = [Number(total // known.clamp(min=1)) if _is_inferred(size) else size for size in sizes]
    if len([size for size in sizes if isinstance(size, Number)]) > 1:
        if any([isinstance(size, Number) and size.bound is None for size in sizes]):
            return DECLINED
    require(
        scalar_tensor(size_product(sizes), source.device) == total, "the shape does not match the number of elements"
    )
    most = torch.sym_max(flat_capacity // size_product(_static_runs(sizes)), 1)
    place, stride = torch.zeros((), dtype=torch.int64, device=source.device), 1
    for axis in range(len(sizes))[::-1]:
        size = sizes[axis]
        capacity = size
        if isinstance(size, Number):
            capacity = most if size.bound is None else torch.sym_min(size.bound, most)
        place = place + along(torch.arange(capacity, device=source.device), axis, len(sizes)) * stride
        stride = stride * (size.tensor if isinstance(size, Number) else size)
    data = flat.data.index_select(0, place.reshape(-1).clamp(max=flat_capacity - 1)).reshape(place.shape)
    return padded(data, [size if isinstance(size, Number) else None for size in sizes], ())


def requested_shape(operation: Operation) -> Any:
    """Return the sizes that `reshape`, `flatten` or a similar call asks for, or `None`."""
    shape, name = list(operation.args[0].shape), operation.name
    if name in ("flatten", "ravel"):
        first = operation.argument(1, "start_dim", 0) % len(shape)
        last = operation.argument(2, "end_dim", -1) % len(shape)
        sizes = shape[:first] + [size_product(shape[first : last + 1])] + shape[last + 1 :]
    elif name == "unflatten":
        axis, inner = operation.argument(1, "dim") % len(shape), list(operation.argument(2, "sizes"))
        sizes = shape[:axis] + inner + shape[axis + 1 :]
    else:
        sizes = list(operation.args[1].shape) if name.endswith("_as") else operation.sizes(1)
    return None if any([isinstance(size, torch.dtype) for size in sizes]) else [as_size(size) for size in sizes]


def _reshape(operation: Operation) -> Any:
    source, name = operation.args[0], operation.name
    sizes = requested_shape(operation) if isinstance(source, Padded) else None
    if sizes is None:
        return _with_real_sizes(operation) if name in ("view", "reshape") and allows_real_sizes() else DECLINED
    result = reshaped(source, sizes)
    is_copied_view = name in ("view", "view_as") and isinstance(result, Padded) and result.origin is not None
    return Padded(result.data, result.counts, (source,)) if is_copied_view else result


def _with_real_sizes(operation: Operation) -> Any:
    """Work out a size of -1 beside sizes from tensors: torch would guard on their product."""
    sizes = [as_size(size) for size in operation.sizes(1)]
    if not holds_proxy(sizes) or not any([_is_inferred(size) for size in sizes]):
        return DECLINED
    source, sizes = realize(operation.args[0]), realize(sizes)
    given = [size for size in sizes if not _is_inferred(size)]
    for size in given:
        torch._check(size >= 1)
    rest = source.numel() // size_product(given)
    return operation.function(source, [rest if _is_inferred(size) else size for size in sizes])


def _expand(operation: Operation) -> Any:
    source = operation.args[0]
    other = operation.args[1] if operation.name == "expand_as" else None
    sizes = [as_size(size) for size in (operation.sizes(1) if other is None else other.shape)]
    if not holds_proxy((source, sizes)):
        return DECLINED
    own = [1] * (len(sizes) - source.dim()) + list(source.shape)
    if operation.name == "repeat":
        for a, b in zip(own, sizes, strict=True):
            if isinstance(a, Number) and not is_one(b) or isinstance(b, Number) and not is_one(a):
                return DECLINED
        tiles = [1 if isinstance(size, Number) else size for size in sizes]
        source = rewrapped(data_of(source).repeat(tiles), [size if isinstance(size, Number) else None for size in own])
        own, sizes = list(source.shape), [size if isinstance(size, Number) else -1 for size in sizes]
    sizes = [mine if _is_inferred(size) else size for mine, size in zip(own, sizes, strict=True)]
    capacities = [_capacity_of(size, mine) for mine, size in zip(own, sizes, strict=True)]
    if any([capacity is None for capacity in capacities]):
        return DECLINED
    counts = [size if isinstance(size, Number) else None for size in sizes]
    frame = rewrapped(torch.zeros((), device=source.device).expand(capacities), counts)
    return rewrapped(conformed(source, frame), counts)


def _capacity_of(size: Any, current: Any) -> Any:
    if not isinstance(size, Number):
        return size
    return size.bound if size.bound is not None or not isinstance(current, Number) else current.bound


LAYOUT_HANDLERS = {
    **dict.fromkeys(("permute", "t", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"), _permute),
    **dict.fromkeys(("view", "reshape", "view_as", "reshape_as", "flatten", "ravel", "unflatten"), _reshape),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to", "repeat"), _expand),
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
}
