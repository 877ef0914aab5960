"""Recognises the calls and subscripts at which tensor values leave the graph, or decide a shape."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, UNSURE, Kind, Mark, Value
from rewriter.runtime.aliases import current_name

WRAPPERS = ("emulate", "keep_real_size", "index_as_view")


def is_wrapped(node: Any) -> bool:
    """Whether `node` is `rt.emulate(...)` or one of its kin."""
    return _calls_helper(node, WRAPPERS)


def _calls_helper(node: Any, names: tuple[str, ...]) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), name)):
            return current_name(name) in names and owner.rstrip("_0123456789") in ("rt", "trace_rt")
    return False


def subject_of(call: CallSite) -> Value:
    """The receiver of a method, or the first argument of a function."""
    return call.inputs[0] if call.inputs else Value()


def is_of_tensor(call: CallSite) -> bool:
    """Whether this calls a torch function or a tensor's method."""
    if call.name:
        is_static = call.name.startswith(contracts.STATIC_PREFIXES) and call.operation != "is_nonzero"
        return call.name.startswith("torch.") and not is_static
    if call.receiver is None:
        return False
    known = contracts.TENSOR_METHODS | contracts.SELECTORS | contracts.TENSOR_PREDICATES | {"repeat_interleave"}
    return call.receiver.may_be(ARRAYS) or (call.receiver.may_be(UNSURE) and call.operation in known)


def reads_number(call: CallSite) -> bool:
    """Whether the call turns tensor values into Python or NumPy values."""
    if call.name in ("builtins.int", "builtins.float", "builtins.bool", "builtins.round"):
        return subject_of(call).may_be(DATA | Kind.INPUT)
    if call.name.startswith(("math.", "numpy.")):
        return any(value.may_be(DATA | Kind.INPUT) for value in call.inputs)
    return is_of_tensor(call) and call.operation in contracts.READERS | contracts.TENSOR_PREDICATES


def is_from_values(size: Value) -> bool:
    """A size that may as well be a Python number, like the length of a cache, is taken for one."""
    is_tensor = size.may_be(ARRAYS | Kind.INPUT) and not size.may_be(NUMBERS)
    return is_tensor or size.may_be(Kind.HOST) or any(map(is_from_values, size.parts()))


def fixed_width(lower: ast.expr, upper: ast.expr, facts: Facts) -> ast.expr | None:
    """An expression for `upper - lower` that holds no tensor, if the text shows one."""
    lower, upper = [end.args[0] if _calls_helper(end, ("as_slice_bound",)) else end for end in (lower, upper)]  # type: ignore[attr-defined]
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
    """The arguments of a tensor operation that Python reads as sizes or positions."""
    operation = call.operation
    if operation not in contracts.SIZE_ARGUMENTS or not is_of_tensor(call):
        return []
    first, keywords = contracts.SIZE_ARGUMENTS[operation]
    has_subject = bool(call.name) and operation not in contracts.FACTORIES
    only_repeats = operation == "repeat_interleave" and len(call.args) == 1 and "repeats" not in call.keywords
    given = call.args[first + (has_subject and not only_repeats) :]
    given = given[:1] if operation in ("full", "new_full", "pad") else given
    return [*given, *(value for name, value in call.keywords.items() if name in keywords)]


def makes_ragged(call: CallSite) -> bool:
    """Whether the values of the arguments decide the shape of the result, or make a tracer think so."""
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
    """Whether the subscript has a boolean mask, or a slice whose bounds come from tensor values."""
    return any(has_value_bounds(part, facts) or may_be_mask(part, facts) for part in index_parts(node))
