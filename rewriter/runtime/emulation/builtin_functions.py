"""Python's built-in functions, on values that stay in the graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import is_abstract
from rewriter.runtime.core.untraceable import UNBOUND, Untraceable
from rewriter.runtime.emulation.constructors import device_in, stacked_numbers
from rewriter.runtime.emulation.discovery import distinct
from rewriter.runtime.emulation.dispatch import DECLINED, Operand, holds_proxy, require
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.iteration import enumerated, traced_range, zipped
from rewriter.runtime.emulation.lists import RaggedList, are_numbers, entries_of, is_ragged_sequence, listed
from rewriter.runtime.emulation.lookups import attribute_of, formatted, picked
from rewriter.runtime.emulation.number import (
    MixedNumber,
    Number,
    at_widest,
    bound_of,
    common_dtype,
    in_doubles,
    read_number,
)
from rewriter.runtime.emulation.ordering import sorted_along
from rewriter.runtime.emulation.padded import Padded, is_tensor_like
from rewriter.runtime.emulation.predicates import negate_truth, truth
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.sizes import shape_of
from rewriter.runtime.emulation.streams import Stream

_TENSOR_OR_NUMBER = "tensor values decide whether this is a tensor or a number, and its type has an effect"
_MAX_EXACT_DIGITS = 10
"""float32 holds the powers of ten up to this one."""


def _as_int(value: Any = 0, *base: Any) -> Any:
    number = as_size(value)
    if not isinstance(number, Number):
        return int(number, *base)
    if not number.is_float():
        return at_widest(number) if number.tensor.dtype != torch.bool else Number(number.tensor.to(torch.int64), 1)
    return rounded_to_int(torch.trunc, number)


def rounded_to_int(function: Callable[..., Any], number: Number) -> Number:
    if not number.is_float():
        return _as_int(number)
    require(number.tensor.abs() < math.inf, "cannot convert NaN or infinity to an integer")
    return Number(in_doubles(function, [number], None).to(torch.int64))


def _as_float(value: Any = 0.0) -> Any:
    number = as_size(value)
    return Number(in_doubles(torch.clone, [number], None)) if isinstance(number, Number) else float(number)


def _as_bool(value: Any = False) -> Any:
    taken = truth(value)
    return taken if isinstance(taken, bool) else Number(taken)


def _round(value: Any, ndigits: Any = None) -> Any:
    number = value.operand() if isinstance(value, Operand) else value
    if not isinstance(number, Number) or holds_proxy(ndigits):
        return DECLINED
    if ndigits is None:
        return rounded_to_int(torch.round, number)
    if not number.is_float():
        return _as_int(number) if ndigits >= 0 else DECLINED
    function = _round_exactly if 0 <= ndigits <= _MAX_EXACT_DIGITS else lambda x, scale: torch.round(x * scale) / scale
    value = in_doubles(function, [number, 10.0**ndigits], number.tensor.device)
    return MixedNumber(value, number.category.clamp(min=1), 1) if isinstance(number, MixedNumber) else Number(value)


def _round_exactly(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Round to a multiple of `1 / scale` as Python does: 0.15 is below the tie, although `0.15 * 10` is 1.5."""
    product, high = x * scale, x.to(torch.float32).to(torch.float64)
    error = (high * scale - product) + (x - high) * scale  # Both products are exact.
    is_tie = product - product.floor() == 0.5
    return torch.round(torch.where(is_tie, product + error.sign() / 2, product)) / scale


def _length(items: Any) -> Any:
    if isinstance(items, RaggedList):
        return items.length()
    if isinstance(items, Stream):
        return Number(items.length)
    if isinstance(items, (torch.Tensor, Operand)) and not isinstance(items, Number):
        return shape_of(items)[0]
    return len(items)


def finite_sequence(items: Any) -> Any:
    items = items.as_sequence() if isinstance(items, Operand) else items
    return items if is_ragged_sequence(items) or isinstance(items, torch.Tensor) else list(items)


def presence_pairs(items: Any) -> list[tuple[Any, Any]]:
    if is_ragged_sequence(items):
        return [(entry.present, entry.value) for entry in entries_of(items, items.device)]
    return [(True, item) for item in items]


def _vector(items: Any) -> Any:
    """Return the 1-d tensor that holds the items, or `None` if they are not in one."""
    source = items.source if isinstance(items, RaggedList) else items
    is_traced = isinstance(source, Padded) or is_tensor_like(source) and is_abstract(source)
    return source if is_traced and source.dim() == 1 else None


def _min_or_max(largest: bool) -> Callable[..., Any]:
    def run(*given: Any, key: Any = None, **options: Any) -> Any:
        items = finite_sequence(given[0]) if len(given) == 1 else list(given)
        vector = _vector(items)
        if vector is not None and key is None and not options and not vector.dtype.is_floating_point:
            best = vector.max() if largest else vector.min()
            return read_number(best) if isinstance(items, RaggedList) else best
        best, best_rank, seen = UNBOUND, UNBOUND, False
        for present, item in presence_pairs(items):
            rank = item if key is None else key(item)
            # As in Python, a later item wins only if it compares strictly better: that settles ties and NaN.
            wins = True if seen is False else truth(_beats(rank, best_rank, largest))
            wins = _and(present, _or(negate_truth(seen), wins))
            best_rank = rank if seen is False else _choose(wins, rank, best_rank)
            if key is None:
                best = best_rank
            else:
                best = item if seen is False else _choose(wins, item, best)
            seen = _or(seen, present)
        if "default" in options:
            return select(seen, best, options["default"])
        if seen is False:
            raise ValueError(f"{'max' if largest else 'min'}() arg is an empty sequence")
        require(seen, "max() or min() of an empty sequence")
        return best

    return run


def _beats(rank: Any, best: Any, largest: bool) -> Any:
    name, function = ("gt", operator.gt) if largest else ("lt", operator.lt)
    # Dynamo does not take the operator to a `Number` when the other side is a symbolic size.
    numbers = [side for side in (rank, best) if isinstance(side, Number)]
    is_plain = not numbers or any([isinstance(side, Operand) and side.precedence > 0 for side in (rank, best)])
    return function(rank, best) if is_plain else numbers[0].combine(name, function, (rank, best))


def _choose(taken: Any, first: Any, second: Any) -> Any:
    if isinstance(taken, bool):
        return first if taken else second
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and first.dtype != second.dtype:
        dtype = common_dtype(first.dtype, second.dtype)
        return select(taken, first.to(dtype), second.to(dtype))
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return select(taken, first, second)
    return picked([second, first], taken.to(torch.int64))


def _and(first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return second if first else False
    return (first if second else False) if isinstance(second, bool) else first & second


def _or(first: Any, second: Any) -> Any:
    return negate_truth(_and(negate_truth(first), negate_truth(second)))


def _minimum(*given: Any, **options: Any) -> Any:
    """Compute `min`, and keep the bound of its result: `min(n, 8)` is at most 8."""
    best = _min_or_max(False)(*given, **options)
    if not isinstance(best, Number) or options or len(given) < 2 or not are_numbers(given) or best.is_float():
        return best
    bounds = [bound_of(item) for item in given]
    if isinstance(best, MixedNumber) or any([bound is None for bound in bounds]):
        return best
    return Number(best.tensor, min(bounds))


def _sum(items: Any, start: Any = 0) -> Any:
    items = finite_sequence(items)
    vector = _vector(items)
    if vector is not None and isinstance(items, RaggedList):
        return start + read_number(vector.sum())
    for present, item in presence_pairs(items):
        total = start + item
        if present is not True and isinstance(total, torch.Tensor) and not isinstance(start, torch.Tensor):
            start = torch.zeros_like(total) + start
        start = select(present, total, start)
    return start


def _any_or_all(wanted: bool) -> Callable[..., Any]:
    def run(items: Any) -> Any:
        items = items.as_sequence() if isinstance(items, Operand) else items
        vector = _vector(items)
        if vector is not None:
            return Number((vector != 0).any() if wanted else (vector != 0).all())
        found: Any = False
        for present, item in presence_pairs(items) if is_ragged_sequence(items) else ((True, item) for item in items):
            found = _or(found, _and(present, truth(item) if wanted else negate_truth(truth(item))))
            if found is True:
                break
        return _as_bool(found if wanted else negate_truth(found))

    return run


def _sorted(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    items = finite_sequence(items)
    if isinstance(items, RaggedList):
        if key is not None or not items.holds_numbers():
            return DECLINED
        source = items.packed()
        return listed(
            source if source.members is not None and not reverse else sorted_along(source, 0, reverse).values
        )
    items = list(items)
    ranks = items if key is None else [key(item) for item in items]
    if not any([isinstance(rank, Operand) or is_abstract(rank) for rank in ranks]):
        return [items[place] for place in sorted(range(len(items)), key=lambda place: ranks[place], reverse=reverse)]
    ordered = sorted_along(stacked_numbers([as_size(rank) for rank in ranks], device_in(ranks)), 0, reverse)
    if key is None and are_numbers(items):
        return listed(ordered.values)
    return [picked(items, place) for place in ordered.indices.unbind(0)]


def _set(items: Any = ()) -> Any:
    items = finite_sequence(items)
    if isinstance(items, RaggedList) and items.holds_numbers():
        return RaggedList(source=distinct(items.packed())[0], ordered=False)
    if not isinstance(items, list) or not holds_proxy(items) or not are_numbers(items):
        return set(items)
    return RaggedList(source=distinct(stacked_numbers(items, device_in(items)))[0], ordered=False)


def _container(kind: type) -> Callable[..., Any]:
    def run(items: Any = ()) -> Any:
        if isinstance(items, Stream):
            return items
        items = finite_sequence(items)
        if isinstance(items, RaggedList) and items.source is not None:
            return RaggedList(source=items.source, ordered=items.ordered)
        return RaggedList(entries_of(items, items.device)) if is_ragged_sequence(items) else kind(items)

    return run


def _next(items: Any, *default: Any) -> Any:
    """Compute `next`. A traced generator that filters by values has been collected into a list."""
    if not isinstance(items, (RaggedList, list)):
        return next(items, *default)
    pairs = presence_pairs(items) + [(True, item) for item in default]
    if not pairs:
        raise StopIteration
    found, first = pairs[-1]
    for present, item in pairs[-2::-1]:
        first, found = _choose(present, item, first), _or(found, present)
    require(found, "no item passes the filter")
    return first


def _reversed(items: Any) -> Any:
    if isinstance(items, Padded):
        return items.flip(0)
    return RaggedList(items.slots()[::-1]) if isinstance(items, RaggedList) else reversed(items)


def _isinstance(value: Any, kinds: Any) -> Any:
    """Compute `isinstance` for the value that eager code would hold."""
    if isinstance(value, Number):
        answers = {issubclass(kind, kinds) for kind in value.types()}
        return answers.pop() if len(answers) == 1 else DECLINED
    if _may_be_number(value) and len({issubclass(kind, kinds) for kind in (torch.Tensor, int, float)}) > 1:
        raise Untraceable(_TENSOR_OR_NUMBER)
    return isinstance(value.type_example() if isinstance(value, Operand) else value, kinds)


def _may_be_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and getattr(value, "_may_be_number", False)


def _type(value: Any, *rest: Any) -> Any:
    if _may_be_number(value):
        raise Untraceable(_TENSOR_OR_NUMBER)
    if isinstance(value, Number):
        return value.types()[0] if len(value.types()) == 1 else DECLINED
    if isinstance(value, Operand):
        return type(value.type_example())
    return DECLINED if rest else type(value)


def _string(value: Any = "") -> Any:
    return formatted("{}", value) if isinstance(value, Number) else DECLINED


def _map(function: Any, *sequences: Any) -> Any:
    conversion = BUILTIN_FUNCTIONS.get(f"{getattr(function, '__name__', '')}")
    if len(sequences) != 1 or not any([function is kind for kind in (int, float, bool)]) or conversion is None:
        return map(function, *sequences)
    return [conversion(item) for item in sequences[0]]


BUILTIN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": _as_int,
    "float": _as_float,
    "bool": _as_bool,
    "str": _string,
    "round": _round,
    "abs": lambda value: abs(value),
    "pow": lambda base, exponent, *modulus: DECLINED if modulus else base**exponent,
    "divmod": lambda left, right: (left // right, left % right),
    "len": _length,
    "max": _min_or_max(True),
    "min": _minimum,
    "sum": _sum,
    "any": _any_or_all(True),
    "all": _any_or_all(False),
    "sorted": _sorted,
    "set": _set,
    "list": _container(list),
    "tuple": _container(tuple),
    "reversed": _reversed,
    "next": _next,
    "map": _map,
    "zip": zipped,
    "enumerate": enumerated,
    "range": traced_range,
    "slice": lambda *bounds: slice(*bounds),
    "isinstance": _isinstance,
    "type": _type,
    "getattr": attribute_of,
}
