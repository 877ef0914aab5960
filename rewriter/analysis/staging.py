"""Where tensor values become Python values (`HOST`) or shapes (`RAGGED`), and how those spread.

Each function returns `None` where the ordinary rules apply.
"""

from __future__ import annotations

import ast

from rewriter.analysis.contracts import SHAPE_FUNCTIONS, STATIC_MEMBERS, TENSOR_PREDICATES, words
from rewriter.analysis.facts import CallSite
from rewriter.analysis.values import ARRAYS, DATA, HOST, UNSURE, Kind, Value

RAGGED = Value(Kind.RAGGED, fed=True)
READERS = words("item tolist numpy")
CONVERSIONS = words("builtins.int builtins.float builtins.bool")
RAGGED_MAKERS = words("nonzero argwhere masked_select unique unique_consecutive")


def call_result(call: CallSite) -> Value | None:
    first = call.inputs[0] if call.inputs else Value()
    of_tensor = call.name.startswith("torch.") or (not call.name and first.may_be(ARRAYS | UNSURE))
    if of_tensor and call.operation in READERS | TENSOR_PREDICATES:
        return HOST
    if of_tensor and (call.operation in RAGGED_MAKERS or (call.operation == "where" and len(call.inputs) == 1)):
        return RAGGED
    if (call.name in CONVERSIONS or call.name.startswith(("math.", "numpy."))) and first.may_be(DATA):
        return HOST
    if first.may_be(Kind.RAGGED) and (call.name == "builtins.len" or call.operation in SHAPE_FUNCTIONS):
        return HOST
    return None


def subscript_result(node: ast.Subscript, container: Value, index: Value) -> Value | None:
    return HOST if container.only(Kind.HOST) else None


def attribute_result(owner: Value, name: str) -> Value | None:
    if name in STATIC_MEMBERS:
        return None
    return HOST if owner.only(Kind.HOST) or (name == "shape" and owner.may_be(Kind.RAGGED)) else None


def iteration_result(iterable: Value) -> Value | None:
    """The element that a loop over `iterable` sees."""
    return HOST if iterable.only(Kind.HOST) else None


def reads_values(call: CallSite) -> bool:
    """Whether this call itself takes values out of the graph, or gives a shape that depends on them."""
    first = call.inputs[0] if call.inputs else Value()
    if not first.may_be(ARRAYS | UNSURE) or call.operation in SHAPE_FUNCTIONS or call.name == "builtins.len":
        return False
    return call_result(call) is not None
