"""Symbolic values, and what becomes of them when a tensor is known to hold one number throughout."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from rewriter.analysis import contracts

Dtype = Literal["bool", "integer", "given", "cast", "float32", "float64"]
"""`given` is that of an input, and `cast` one that the model chose by a variable. Each promotes those before it."""
_PROMOTION: tuple[Dtype, ...] = ("bool", "integer", "given", "cast", "float32", "float64")
_NAMED_DTYPES: dict[str, Dtype] = {
    "bool": "bool",
    **dict.fromkeys(("long", "int", "int64", "int32", "uint8"), "integer"),
    **dict.fromkeys(("float", "float32", "half", "float16", "bfloat16"), "float32"),
    **dict.fromkeys(("double", "float64"), "float64"),
}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_COMPARISONS = {"eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_NEUTRAL = {"mul": 1, "div": 1, "add": 0, "sub": 0, "and": 1, "or": 0}
_CASTS = ("to", "type", "type_as")


@dataclasses.dataclass(frozen=True)
class Term:
    """An operation on other terms. A method has its receiver as the first argument."""

    operation: str
    args: tuple[Term, ...] = ()
    keywords: tuple[tuple[str, Term], ...] = ()
    label: Any = None
    """The value of a constant, or the name of an attribute, a variable or a library object."""

    def walk(self) -> Iterator[Term]:
        yield self
        for part in (*self.args, *dict(self.keywords).values()):
            yield from part.walk()

    @property
    def number(self) -> float | None:
        is_number = self.operation == "constant" and isinstance(self.label, (int, float))
        return self.label if is_number else None


def constant(value: Any) -> Term:
    return Term("constant", label=value)


def attribute(owner: Term, name: str) -> Term:
    return Term("attribute", (owner,), label=name)


NONE = constant(None)


class Fill(NamedTuple):
    """What every element of a tensor is."""

    value: float | None
    """`None` for elements that are only known not to be zero."""
    dtype: Dtype

    @property
    def truth(self) -> bool:
        return self.value != 0


@dataclasses.dataclass
class Algebra:
    """Folds operations on uniform tensors. `has_half_precision` says that float32 may be a promotion."""

    has_half_precision: bool
    known: dict[Term, Fill] = dataclasses.field(default_factory=dict)
    booleans: set[Term] = dataclasses.field(default_factory=set)
    """The variables whose dtype is bool."""

    def assume(self, term: Term, truth: bool) -> None:
        """Note that each element of `term` has this truth, and what follows for its operands."""
        dtype = self.dtype(term)
        true_value = 1 if dtype == "bool" else None
        self.known[term] = Fill(true_value if truth else 0, dtype)
        match term.operation, term.args:
            case "invert", (inner,):
                self.booleans.add(inner)
                self.assume(inner, not truth)
            case "bool", (inner,):
                self.assume(inner, truth)
            case "eq", (inner, other) if other.number == 0:
                self.assume(inner, not truth)
            case "eq", (inner, other) if truth and other.number is not None:
                self.known[inner] = Fill(other.number, self.dtype(inner))
            case "gt", (inner, other) if truth and other.number == 0:
                self.assume(inner, True)

    def dtype(self, term: Term) -> Dtype:
        operation = term.operation
        if term in self.known:
            return self.known[term].dtype
        if term in self.booleans or operation == "invert" or operation in contracts.MASK_MAKERS:
            return "bool"
        if operation in _NAMED_DTYPES:
            return _NAMED_DTYPES[operation]
        if chosen := _chosen_dtype(term):
            return chosen
        if term.number is not None:
            return "float32" if isinstance(term.number, float) else "integer"
        if operation in ("zeros", "ones"):
            return "float32"
        if operation in _NEUTRAL:
            return self._promoted(term.args)
        if operation == "where":
            return self._promoted(term.args[1:])
        keeps = operation == "index" or operation in contracts.KEEP_DTYPE | contracts.KEEP_VALUES
        return self.dtype(term.args[0]) if keeps and term.args else "given"

    def _promoted(self, operands: tuple[Term, ...]) -> Dtype:
        """Return the dtype of arithmetic on `operands`. A Python number does not widen a floating-point tensor."""
        tensors = [self.dtype(operand) for operand in operands if not _is_finite_number(operand)]
        if "cast" in tensors:
            return max(tensors, key=_PROMOTION.index)
        return max(map(self.dtype, operands), key=_PROMOTION.index, default="given")

    def fill(self, term: Term) -> Fill | None:
        """Return what every element of the tensor `term` is, if they are known to be alike."""
        if term in self.known:
            return self.known[term]
        operation, dtype = term.operation, self.dtype(term)
        if operation in contracts.CONSTANT_FILLS:
            return Fill(contracts.CONSTANT_FILLS[operation], dtype)
        if operation == "tensor" and term.args and term.args[0].number in (0, 1):
            return Fill(term.args[0].number, dtype)
        first = self.fill(term.args[0]) if term.args else None
        if len(term.args) == 2 and not term.keywords and operation in (*_ARITHMETIC, *_COMPARISONS):
            value = self._computed(operation, *term.args)
            return None if value is None else Fill(value, dtype)
        if first is None:
            return None
        if operation in ("invert", "logical_not"):
            return Fill(int(not first.truth), "bool")
        if operation == "where" and len(term.args) == 3:
            chosen = self._number(term.args[1 if first.truth else 2])
            return None if chosen is None else Fill(chosen, dtype)
        if operation != "index" and operation not in contracts.KEEP_VALUES:
            return None
        if dtype == "bool":
            return Fill(int(first.truth), dtype)
        # A cast may round any number but these.
        is_cast = operation in _CASTS or operation in _NAMED_DTYPES
        return Fill(first.value, dtype) if first.value in (0, 1) or not is_cast else None

    def _number(self, term: Term) -> float | None:
        fill = self.fill(term)
        return term.number if fill is None else fill.value

    def _computed(self, operation: str, left: Term, right: Term) -> float | None:
        fills = self.fill(left), self.fill(right)
        if not any(fills):
            return None
        first, second = self._number(left), self._number(right)
        if first is not None and second is not None:
            value = (_ARITHMETIC | _COMPARISONS)[operation](first, second)
            return value if math.isfinite(value) else None
        if operation == "eq" and fills[0] is not None and second == 0:
            return 0
        # Zero times infinity is NaN, so the other factor has to be known.
        is_zero = (first == 0 and _is_finite_number(right)) or (second == 0 and _is_finite_number(left))
        return 0 if operation == "mul" and is_zero else None

    def simplified(self, term: Term) -> Term:
        """Return `term` without an operation that changes nothing. Its arguments are simplified already."""
        if term.operation in contracts.NEUTRAL_MASKS:
            return self._without_neutral_masks(term)
        match term.operation, term.args:
            case _ if term.keywords:
                pass
            case "mul" | "add" | "and" | "or", (mask, tensor) if self._is_neutral(term.operation, mask, tensor):
                return self._widened(tensor, mask)
            case operation, (tensor, mask) if operation in _NEUTRAL and self._is_neutral(operation, mask, tensor):
                return self._widened(tensor, mask)
            case "masked_fill", (tensor, mask, _) if self.fill(mask) == Fill(0, "bool"):
                return tensor
            case "where", (mask, first, second) if (fill := self.fill(mask)) and fill.dtype == "bool":
                tensor, other = (first, second) if fill.truth else (second, first)
                is_alike = other.operation in contracts.LIKES and other.args[:1] == (tensor,) and not other.keywords
                if _is_tensor(tensor) and (is_alike or other.number is not None or _is_finite_number(other)):
                    return tensor
            case "to" | "type" | "type_as", (tensor, like):
                narrow = tensor.args[0] if tensor.operation == "widened" else tensor
                if like in (attribute(narrow, "dtype"), narrow):
                    return narrow
            case "view" | "reshape", (Term("view" | "reshape", (tensor, *_)), *shape):
                return Term(term.operation, (tensor, *shape))
        return term

    def _is_neutral(self, operation: str, mask: Term, tensor: Term) -> bool:
        fill = self.fill(mask)
        if fill is None or self.fill(tensor) is not None or not _is_tensor(tensor):
            return False
        if operation in ("and", "or") and (fill.dtype, self.dtype(tensor)) != ("bool", "bool"):
            return False
        return fill.value == _NEUTRAL[operation]

    def _widened(self, tensor: Term, mask: Term) -> Term:
        """Return `tensor`, marked as `widened` if arithmetic with `mask` may promote its dtype."""
        dtype = self.dtype(mask)
        may_widen = dtype == "float64" or (dtype == "float32" and self.has_half_precision)
        return Term("widened", (tensor,)) if may_widen and self.dtype(tensor) != dtype else tensor

    def _without_neutral_masks(self, term: Term) -> Term:
        keywords = dict(term.keywords)
        if keywords.get("is_causal", constant(False)) != constant(False) or "**" in keywords:
            return term
        for name, neutral_flag in contracts.NEUTRAL_MASKS[term.operation].items():
            mask = keywords.get(name, NONE)
            fill = self.fill(mask)
            adds_zeros = fill is not None and fill.value == 0 and fill.dtype not in ("bool", "given")
            hides_nothing = fill is not None and fill.dtype == "bool" and fill.truth == neutral_flag
            if adds_zeros or hides_nothing or mask == NONE:
                keywords.pop(name, None)
        return dataclasses.replace(term, keywords=tuple(keywords.items()))


def _chosen_dtype(term: Term) -> Dtype | None:
    """Return the dtype that a cast or a `dtype=` keyword asks for."""
    given = dict(term.keywords).get("dtype")
    if given is None and term.operation in _CASTS:
        given = next((arg for arg in term.args[1:] if not _is_device(arg)), None)
    if given is None:
        return None
    return _NAMED_DTYPES.get(given.label.rpartition(".")[2], "float64") if given.operation == "library" else "cast"


def _is_device(term: Term) -> bool:
    name = term.label[0] if term.operation in ("variable", "setting") else term.label
    return term.operation == "constant" or "device" in (name, term.operation)


def _is_finite_number(term: Term) -> bool:
    if term.operation == "attribute":
        return term.args[0].operation in ("finfo", "iinfo")
    return term.number is not None and math.isfinite(term.number)


def _is_tensor(term: Term) -> bool:
    """Return whether `term` is computed from inputs. A mask would give its own shape to a number or a weight."""
    return any(part.operation in ("variable", "call") for part in term.walk()) and term.operation != "attribute"
