"""Under jax, a tensor of unbounded size. It is computed when it meets a tensor that supplies its sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import (
    DECLINED,
    InPlaceOperators,
    Operation,
    holds_proxy,
    map_proxies,
    perform,
    perform_method,
    proxies_in,
)
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import Padded, assign_item, data_of, is_one, is_tensor_like
from rewriter.runtime.emulation.pointwise import CASTS, ELEMENTWISE
from rewriter.runtime.emulation.structure import Constant
from rewriter.runtime.emulation.terms import Indices, Term, chosen_term, extent, is_unbounded, new_term, stored_term
from rewriter.runtime.emulation.unsized import UnboundedTensor, Unsized, frozen_copy

_SHARED = "a tensor of unbounded size shares memory with another, and one is changed in place"
FORMULA_HANDLERS: dict[str, Callable[[Operation], Any]] = {}
"""Each gives a `Formula`, a `Term` of a new tensor, some other result, or `DECLINED`."""


class Formula(UnboundedTensor, InPlaceOperators):
    """Holds the present `Term` of a tensor.

    Views share `writes`, which has an item for each change in place. A view that has missed one cannot be read.
    `origin` is `(base, key)` for the view `base[key]`, which passes its changes on. A view of an ordinary tensor
    cannot pass them on: it has that tensor as the first of its `writes`, beside the array that the tensor held.
    """

    def __init__(self, term: Term, writes: Any = None, origin: Any = None) -> None:
        self._term = term
        self.writes = [] if writes is None else writes
        self.seen = len(self.writes)
        self.origin = origin

    @property
    def term(self) -> Term:
        if self.seen != len(self.writes) or any([_array_of(base) is not held for base, held in self._bases()]):
            raise Untraceable(_SHARED)
        return self._term

    def _bases(self) -> list[Any]:
        return [write for write in self.writes[:1] if write is not None]

    def overwrite(self, term: Term) -> Formula:
        if self._bases():
            raise Untraceable(_SHARED)
        if self.origin is None:
            self.writes.append(None)
        else:
            self.origin[0][self.origin[1]] = Formula(term)
        self._term, self.seen = term, len(self.writes)
        return self

    def parts(self) -> tuple[Any, ...]:
        return (self.term,)

    def plain(self) -> Any:
        raise Untraceable("the size of a tensor depends on data, and has no known bound")

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._term.shape

    @property
    def probe(self) -> torch.Tensor:
        return _sample_of(self._term)

    @property
    def T(self) -> Any:
        return self.permute(list(range(self.dim()))[::-1])

    def __setitem__(self, key: Any, value: Any) -> None:
        perform("setitem", assign_item, (self, key, value), {})

    def _updated(self, name: str, other: Any) -> Formula:
        result = perform(name, getattr(operator, name), (self, other), {})
        return self.overwrite(term_of(perform_method("to", result, self.dtype)))

    def chosen(self, taken: torch.Tensor, first: Any, second: Any) -> Any:
        if not is_array_like(first) or not is_array_like(second):
            return DECLINED
        a, b = term_of(first), term_of(second)
        if a.dtype != b.dtype or len(a.shape) != len(b.shape):
            raise Untraceable(f"tensor values choose between {first.dim()}-d {a.dtype} and {second.dim()}-d {b.dtype}")
        shape = [
            x if _is_same_size(x, y) else Number(torch.where(taken, extent(x), extent(y)))
            for x, y in zip(a.shape, b.shape, strict=True)
        ]
        return Formula(chosen_term(stored_term(taken), a, b, shape))

    def intercept(self, operation: Operation) -> Any:
        result = as_formula(operation)
        if result is not DECLINED:
            return result
        inputs = (operation.args, operation.kwargs)
        if any([sum([isinstance(n, Number) for n in item.shape]) > 1 for item in proxies_in(inputs, Formula)]):
            return DECLINED
        args, kwargs = map_proxies(lambda item: _as_unsized(item) if isinstance(item, Formula) else item, inputs)
        return perform(operation.name, operation.function, args, kwargs)


def is_array_like(value: Any) -> bool:
    return is_tensor_like(value) or isinstance(value, Formula)


def term_of(value: Any) -> Term:
    return value.term if isinstance(value, Formula) else stored_term(value)


def formula_of(term: Term, base: Any = None, key: Any = None) -> Any:
    """Compute the tensor, or return a `Formula` if a size is unbounded. It is a view of `base`, or `base[key]`."""
    if not any([is_unbounded(size) for size in term.shape]):
        tensor = term.computed(term.shape)
        return Padded(tensor.data, tensor.counts, ()) if base is not None and isinstance(tensor, Padded) else tensor
    if isinstance(base, Formula):
        return Formula(term, base.writes, None if key is None else (base, key))
    return Formula(term, None if base is None else [(base, _array_of(base))])


def _array_of(tensor: Any) -> Any:
    """Return the jax array behind `tensor`, which torchax replaces when the tensor or a slice is changed in place."""
    data = data_of(tensor)
    return data.source_jax() if hasattr(type(data), "source_jax") else getattr(data, "_elem", None)


def as_formula(operation: Operation) -> Any:
    handler = FORMULA_HANDLERS.get(operation.name)
    is_mixed = holds_proxy(operation.args, Unsized) or operation.kwargs.get("out") is not None
    result = DECLINED if handler is None or is_mixed else handler(operation)
    return formula_of(result) if isinstance(result, Term) else result


def _as_unsized(formula: Formula) -> Unsized:
    term = formula.term

    def build(capacity: Any) -> Any:
        return term.computed([Number(n.tensor, capacity) if isinstance(n, Number) else n for n in term.shape])

    return Unsized(build, formula.plain)


def _sample_of(term: Term) -> torch.Tensor:
    return torch.ones([1] * len(term.shape), dtype=term.dtype, device="jax")


def _is_same_size(first: Any, second: Any) -> bool:
    if isinstance(first, Number) or isinstance(second, Number):
        return getattr(first, "tensor", None) is getattr(second, "tensor", None)
    return first == second


def common_size(sizes: Sequence[Any]) -> Any:
    """Return the size that these sizes broadcast to."""
    sizes = [size for size in sizes if not is_one(size)] or [1]
    fixed = [size for size in sizes if not isinstance(size, Number)]
    if fixed or all([_is_same_size(size, sizes[0]) for size in sizes]):
        return (fixed or sizes)[0]
    common, bounds = sizes[0].tensor, [size.bound for size in sizes if not is_unbounded(size)]
    for size in sizes[1:]:
        common = torch.where(common == 1, size.tensor, common)
    return Number(common, max(bounds, default=None))


def _applied(step: Constant, args: Any, kwargs: Any, value_of: Callable[[Term], Any]) -> Any:
    args, kwargs = map_proxies(lambda item: value_of(item) if isinstance(item, Term) else item, (args, kwargs))
    return perform(step.key, step.value, tuple(args), kwargs)


def _mapped_at(term: Term, indices: Indices, step: Constant, args: Any, kwargs: Any) -> torch.Tensor:
    return _applied(step, args, kwargs, lambda operand: operand.at(indices))


def mapped_term(name: str, function: Callable[..., Any], shape: Any, *args: Any, **kwargs: Any) -> Term:
    """Return the term that applies `function` to each element of the terms among the arguments."""
    step = Constant(name, function)
    return new_term(_mapped_at, shape, _applied(step, args, kwargs, _sample_of).dtype, step, args, kwargs)


def _elementwise_formula(operation: Operation) -> Any:
    arrays = [item for item in (*operation.args, *operation.kwargs.values()) if is_array_like(item)]
    if operation.kwargs.get("inplace") or operation.name == "where" and len(operation.args) == 1:
        return DECLINED
    rank = max([item.dim() for item in arrays])
    shape = [common_size([item.shape[axis] for item in arrays if item.dim() >= -axis]) for axis in range(-rank, 0)]
    is_known = not any([is_unbounded(size) for size in shape])

    def operand(item: Any) -> Any:
        if not is_known:
            return term_of(item) if is_array_like(item) and item.dim() > 0 else frozen_copy(item)
        if not isinstance(item, Formula):
            return item
        pairs = zip(item.shape, shape[rank - item.dim() :], strict=True)
        return item.term.computed([own if is_one(own) else size for own, size in pairs])

    args, kwargs = [operand(a) for a in operation.args], {key: operand(v) for key, v in operation.kwargs.items()}
    if is_known:
        return perform(operation.name, operation.function, tuple(args), kwargs)
    return mapped_term(operation.name, operation.function, shape, *args, **kwargs)


def _cast_formula(operation: Operation) -> Any:
    source = operation.args[0]
    rest = [_sample_of(term_of(item)) if is_array_like(item) else item for item in operation.args[1:]]
    if not isinstance(source, Formula):
        return perform(operation.name, operation.function, (source, *rest), operation.kwargs)
    if operation.name == "type" and not rest and not operation.kwargs:
        return DECLINED
    term = mapped_term(operation.name, operation.function, source.shape, source.term, *rest, **operation.kwargs)
    return formula_of(term, source if term.dtype == source.dtype and operation.name != "clone" else None)


FORMULA_ELEMENT_HANDLERS = {
    **dict.fromkeys(ELEMENTWISE, _elementwise_formula),
    **dict.fromkeys((*CASTS, "type_as"), _cast_formula),
}
