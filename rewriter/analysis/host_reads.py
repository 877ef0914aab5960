"""Recognises the calls and subscripts at which tensor values leave the graph, or decide a shape."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts, helpers
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, UNSURE, Kind, Mark, Value


def is_emulator_call(node: Any) -> bool:
    """Return whether `node` calls a helper that hands a tensor to the emulator."""
    return helpers.calls_helper(node, helpers.WRAPPERS)


def first_input(call: CallSite) -> Value:
    """Return the receiver of a method, or the first argument of a function."""
    return call.inputs[0] if call.inputs else Value()


def is_of_tensor(call: CallSite) -> bool:
    """Return whether this calls a torch function or a tensor's method."""
    if call.name:
        is_static = call.name.startswith(contracts.STATIC_PREFIXES) and call.operation != "is_nonzero"
        return call.name.startswith("torch.") and not is_static
    if call.receiver is None:
        return False
    known = contracts.TENSOR_METHODS | contracts.SELECTORS | contracts.TENSOR_PREDICATES | {"repeat_interleave"}
    return call.receiver.may_be(ARRAYS) or (call.receiver.may_be(UNSURE) and call.operation in known)


def reads_number(call: CallSite) -> bool:
    """Return whether the call turns tensor values into Python or NumPy values."""
    if call.name in ("builtins.int", "builtins.float", "builtins.bool", "builtins.round"):
        return first_input(call).may_be(DATA | Kind.INPUT)
    if call.name.startswith(("math.", "numpy.")):
        return any(value.may_be(DATA | Kind.INPUT) for value in call.inputs)
    return is_of_tensor(call) and call.operation in contracts.READERS | contracts.TENSOR_PREDICATES


def is_from_values(size: Value) -> bool:
    """Return whether tensor values decide a size.

    A size that may as well be a Python number, like the length of a cache, is taken for a number.
    """
    is_tensor = size.may_be(ARRAYS | Kind.INPUT) and not size.may_be(NUMBERS)
    return is_tensor or size.may_be(Kind.HOST) or any(map(is_from_values, size.parts()))


def fixed_width(lower: ast.expr, upper: ast.expr, facts: Facts) -> ast.expr | None:
    """Return an expression for `upper - lower` that holds no tensor, if the text shows one."""
    lower, upper = [end.args[0] if helpers.calls_helper(end, helpers.SLICE_BOUNDS) else end for end in (lower, upper)]  # type: ignore[attr-defined]
    width = None
    match lower, upper:
        case _, ast.BinOp(left, ast.Add(), right) if _same(left, lower) or _same(right, lower):
            width = right if _same(left, lower) else left
        case ast.BinOp(left, ast.Sub(), right), _ if _same(left, upper):
            width = right
        case ast.BinOp(index, ast.Mult(), size), ast.BinOp(
            ast.BinOp(base, ast.Add(), ast.Constant(1)), ast.Mult(), step
        ):
            width = size if _same(index, base) and _same(size, step) else None
    return width if width is not None and facts.value(width).only(NUMBERS) else None


def _same(first: ast.expr, second: ast.expr) -> bool:
    return ast.dump(first) == ast.dump(second)


def size_arguments(call: CallSite) -> list[Value]:
    """Return the arguments of a tensor operation that Python reads as sizes or positions."""
    operation = call.operation
    if operation not in contracts.SIZE_ARGUMENTS or not is_of_tensor(call):
        return []
    first, keywords = contracts.SIZE_ARGUMENTS[operation]
    has_subject = bool(call.name) and operation not in contracts.FACTORIES
    only_repeats = operation == "repeat_interleave" and len(call.args) == 1 and "repeats" not in call.keywords
    given = call.args[first + 1 :] if has_subject and not only_repeats else call.args[first:]
    given = given[:1] if operation in ("full", "new_full", "pad") else given
    return [*given, *(value for name, value in call.keywords.items() if name in keywords)]


def makes_ragged(call: CallSite) -> bool:
    """Return whether the values of the arguments decide the shape of the result, or make a tracer think so."""
    if not is_of_tensor(call):
        return False
    operation = call.operation
    if operation in contracts.SELECTORS or operation == "bincount" or (operation == "where" and len(call.inputs) == 1):
        return True
    sizes = size_arguments(call)
    sizes = sizes[1:] if operation == "narrow" and "length" not in call.keywords else sizes
    return operation not in contracts.SAME_SHAPE and any(is_from_values(size) for size in sizes)


def index_parts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def may_be_mask(node: ast.expr, facts: Facts) -> bool:
    value = facts.value(node)
    if not value.may_be(ARRAYS | UNSURE) and Mark.NUMPY not in value.marks:
        return False
    if Mark.MASK in value.marks or value.may_be(Kind.INPUT):
        return True
    # Nothing says what dtype an annotated input has. A needless wrapper costs nothing, so its name may decide.
    return isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node).lower().endswith("mask")


def has_value_bounds(part: ast.expr, facts: Facts) -> bool:
    bounds = (part.lower, part.upper) if isinstance(part, ast.Slice) else ()
    return any(is_from_values(facts.value(bound)) for bound in bounds if bound is not None)


def selects_by_value(node: ast.Subscript, facts: Facts) -> bool:
    """Return whether the subscript has a boolean mask, or a slice whose bounds come from tensor values."""
    return any(has_value_bounds(part, facts) or may_be_mask(part, facts) for part in index_parts(node))
