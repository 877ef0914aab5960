"""Operations that rearrange the elements of a `Formula`."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, perform
from rewriter.runtime.emulation.formulas import Formula, common_size, formula_of, is_array_like, mapped_term, term_of
from rewriter.runtime.emulation.indexing import as_size, checked_index, is_full_slice, is_mask, normal_key, slice_bound
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.layout import permutation, requested_shape
from rewriter.runtime.emulation.number import Number, common_dtype
from rewriter.runtime.emulation.padded import is_one
from rewriter.runtime.emulation.terms import (
    Term,
    chosen_term,
    extent,
    joined_term,
    looked_up_term,
    ramp_term,
    reshaped_term,
    stored_term,
    strided_term,
)


def expanded_term(source: Term, shape: Any) -> Term:
    return strided_term(source, shape, range(len(shape) - len(source.shape), len(shape)))


def _with_axis(source: Term, axis: int) -> Term:
    axis %= len(source.shape) + 1
    axes = [other + (other >= axis) for other in range(len(source.shape))]
    return strided_term(source, [*source.shape[:axis], 1, *source.shape[axis:]], axes)


def _places_along(shape: Any, axis: int) -> Term:
    return strided_term(ramp_term(0, 1, shape[axis], torch.int64), shape, [axis])


def _permute_formula(operation: Operation) -> Any:
    source, order = operation.args[0], permutation(operation)
    if order is None:
        return DECLINED
    order = [axis % source.dim() for axis in order]
    axes = [order.index(axis) for axis in range(source.dim())]
    return formula_of(strided_term(source.term, [source.shape[axis] for axis in order], axes), source)


def _unsqueeze_formula(operation: Operation) -> Any:
    return formula_of(_with_axis(operation.args[0].term, operation.argument(1, "dim")), operation.args[0])


def _squeeze_formula(operation: Operation) -> Any:
    source, axis = operation.args[0], operation.argument(1, "dim")
    if not isinstance(axis, int) or isinstance(source.shape[axis], Number):
        return DECLINED
    return source[(*[slice(None)] * (axis % source.dim()), 0)] if source.shape[axis] == 1 else source


def _reshape_formula(operation: Operation) -> Any:
    source, sizes = operation.args[0], requested_shape(operation)
    return DECLINED if sizes is None else formula_of(reshaped_term(term_of(source), sizes), source)


def _expand_formula(operation: Operation) -> Any:
    source = operation.args[0]
    sizes = [as_size(n) for n in (operation.args[1].shape if operation.name == "expand_as" else operation.sizes(1))]
    own = [1] * (len(sizes) - source.dim()) + list(source.shape)
    shape = [mine if isinstance(size, int) and size == -1 else size for mine, size in zip(own, sizes, strict=True)]
    return formula_of(expanded_term(term_of(source), shape), source)


def _remapped(source: Term, axis: int, times: Any, name: str, divisor: Any) -> Term:
    """Make `source` `times` as long along `axis`. Index `i` holds what was at `i // divisor` or `i % divisor`."""
    if is_one(times):
        return source
    places = ramp_term(0, 1, source.shape[axis] * times, torch.int64)
    index = mapped_term(name, getattr(operator, name), places.shape, places, extent(divisor).clamp(min=1))
    return looked_up_term(source, axis, index)


def _repeat_formula(operation: Operation) -> Any:
    term, times = term_of(operation.args[0]), [as_size(size) for size in operation.sizes(1)]
    if not times:
        return DECLINED
    times = [1] * (len(term.shape) - len(times)) + times
    term = expanded_term(term, [1] * (len(times) - len(term.shape)) + list(term.shape))
    for axis, count in enumerate(times):
        term = _remapped(term, axis, count, "mod", term.shape[axis])
    return term


def _interleave_formula(operation: Operation) -> Any:
    repeats, axis = operation.argument(1, "repeats"), operation.argument(2, "dim")
    if repeats is None or is_array_like(repeats) and repeats.dim() > 0:
        return DECLINED
    term, repeats = term_of(operation.args[0]), as_size(repeats)
    term, axis = (reshaped_term(term, [-1]), 0) if axis is None else (term, axis % len(term.shape))
    return _remapped(term, axis, repeats, "floordiv", repeats)


def _meshgrid_formula(operation: Operation) -> Any:
    vectors = operation.sizes(0)
    axes = list(range(len(vectors)))
    if any([vector.dim() != 1 for vector in vectors]):
        return DECLINED
    if operation.kwargs.get("indexing") == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [vectors[axis].shape[0] for axis in axes]
    return tuple([formula_of(strided_term(term_of(v), shape, [a]), v) for v, a in zip(vectors, axes, strict=True)])


def _outer_formula(operation: Operation) -> Any:
    return perform("mul", operator.mul, (operation.args[0].unsqueeze(1), operation.argument(1, "vec2")), {})


def _slice_of(size: Any, part: slice) -> tuple[Any, Any, int]:
    """Return the start, the length and the step of a slice."""
    if not holds_proxy((size, part)):
        places = range(size)[part]
        return places.start, len(places), places.step
    whole, step = extent(size), part.step or 1
    start = slice_bound(part.start, torch.zeros_like(whole), whole)
    length = ((slice_bound(part.stop, whole, whole) - start).clamp(min=0) + step - 1) // step
    is_prefix = isinstance(part.stop, int) and part.stop > 0
    return Number(start), Number(length, part.stop if is_prefix else getattr(size, "bound", size)), step


def _subscript_formula(operation: Operation) -> Any:
    source, parts = operation.args[0], normal_key(operation.args[1], operation.args[0])
    arrays = [part for part in parts or () if is_array_like(part)]
    if parts is None or not is_array_like(source) or len(arrays) > 1 or any([_holds_flags(a) for a in arrays]):
        return DECLINED
    shape: list[Any] = []
    axes: list[Any] = []
    sizes, indexed = list(source.shape), 0
    for part in parts:
        size = 1 if part is None else sizes.pop(0)
        if part is None or is_array_like(part) or is_full_slice(part):
            indexed = len(shape) if is_array_like(part) else indexed
            axes += [] if part is None else [len(shape)]
            shape.append(size)
        elif isinstance(part, slice):
            start, length, step = _slice_of(size, part)
            axes.append((len(shape), start, step))
            shape.append(length)
        else:
            axes.append((None, Number(checked_index(extent(part), size)), 1))
    term = strided_term(term_of(source), shape, axes)
    return looked_up_term(term, indexed, term_of(arrays[0])) if arrays else formula_of(term, source, operation.args[1])


def _holds_flags(value: Any) -> bool:
    return is_mask(value.probe if isinstance(value, Formula) else value)


def _assign_formula(operation: Operation) -> Any:
    """Handle `target[key] = value`, where the key picks one index, or all, along each axis."""
    target, key, value = operation.args
    if not isinstance(target, Formula):
        return DECLINED
    parts = normal_key(key, target)
    if parts is None or not all([is_full_slice(part) or isinstance(part, (int, Number)) for part in parts]):
        raise Untraceable("a slice of a tensor of unbounded size is changed in place")
    new = term_of(value) if is_array_like(value) else stored_term(extent(value))
    kept = [axis for axis, part in enumerate(parts) if is_full_slice(part)]
    axes = [*[(None, 0, 1)] * len(new.shape), *kept]  # Spare leading axes have a size of one.
    new = strided_term(new, target.shape, axes[len(kept) :])
    hit = stored_term(extent(True))
    for axis in [axis for axis in range(target.dim()) if axis not in kept]:
        place = checked_index(extent(parts[axis]), target.shape[axis])
        hit = mapped_term("hit", _is_hit, target.shape, hit, _places_along(target.shape, axis), place)
    new = mapped_term("to", lambda values, dtype: values.to(dtype), target.shape, new, target.dtype)
    target.overwrite(chosen_term(hit, new, target.term, target.shape))
    return None


def _is_hit(so_far: torch.Tensor, places: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
    return so_far & (places == place)


def _lookup_formula(operation: Operation) -> Any:
    """Handle `embedding` and `index_select`."""
    if operation.name == "index_select":
        source, axis, index = operation.args[0], operation.argument(1, "dim"), operation.argument(2, "index")
        return looked_up_term(term_of(source), axis % source.dim(), term_of(index)) if index.dim() else DECLINED
    settings = [operation.argument(2, "padding_idx"), operation.argument(3, "max_norm")]
    if settings != [None, None] or operation.argument(5, "scale_grad_by_freq"):
        return DECLINED
    return looked_up_term(term_of(operation.argument(1, "weight")), 0, term_of(operation.args[0]))


def _join_formula(operation: Operation) -> Any:
    items, axis = operation.argument(0, "tensors"), operation.argument(1, "dim", 0)
    values = [item.value if isinstance(item, Entry) else item for item in items]
    if not all([is_array_like(value) for value in values]) or len({value.dim() for value in values}) != 1:
        return DECLINED
    terms = [_with_axis(term_of(value), axis) if operation.name == "stack" else term_of(value) for value in values]
    axis %= len(terms[0].shape)
    lengths = [
        term.shape[axis] * Number(item.present) if isinstance(item, Entry) else term.shape[axis]
        for item, term in zip(items, terms, strict=True)
    ]
    certain = [term for item, term in zip(items, terms, strict=True) if not isinstance(item, Entry)]
    others = [other for other in range(len(terms[0].shape)) if other != axis]
    if not certain and holds_proxy([term.shape[other] for term in terms for other in others]):
        return DECLINED
    shape = [common_size([term.shape[other] for term in certain or terms]) for other in range(len(others) + 1)]
    return joined_term(terms, lengths, axis, shape, functools.reduce(common_dtype, [term.dtype for term in terms]))


def _pad_formula(operation: Operation) -> Any:
    term, amounts = operation.args[0].term, list(operation.argument(1, "pad"))
    is_plain = all([isinstance(amount, int) and amount >= 0 for amount in amounts])
    if not is_plain or operation.argument(2, "mode", "constant") != "constant":
        return DECLINED
    filler = stored_term(extent(operation.argument(3, "value") or 0))
    for pair in range(len(amounts) // 2):
        axis, edge = len(term.shape) - 1 - pair, expanded_term(filler, term.shape)
        lengths = [amounts[2 * pair], term.shape[axis], amounts[2 * pair + 1]]
        term = joined_term([edge, term, edge], lengths, axis, term.shape, term.dtype)
    return term


def _unbind_formula(operation: Operation) -> Any:
    source, axis = operation.args[0], operation.argument(1, "dim", 0)
    if isinstance(source.shape[axis], Number):
        return DECLINED
    return tuple([source[(*[slice(None)] * (axis % source.dim()), place)] for place in range(source.shape[axis])])


RESIZING = "view reshape unflatten expand broadcast_to repeat tile meshgrid".split()
"""These can make a formula of any tensor."""
FORMULA_LAYOUT_HANDLERS = {
    **dict.fromkeys(("permute", "t", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"), _permute_formula),
    **dict.fromkeys(("view", "reshape", "view_as", "reshape_as", "flatten", "ravel", "unflatten"), _reshape_formula),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expand_formula),
    **dict.fromkeys(("repeat", "tile"), _repeat_formula),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), _join_formula),
    **dict.fromkeys(("embedding", "index_select"), _lookup_formula),
    "unsqueeze": _unsqueeze_formula,
    "squeeze": _squeeze_formula,
    "repeat_interleave": _interleave_formula,
    "meshgrid": _meshgrid_formula,
    "outer": _outer_formula,
    "getitem": _subscript_formula,
    "setitem": _assign_formula,
    "pad": _pad_formula,
    "unbind": _unbind_formula,
}
