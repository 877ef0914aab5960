"""What torch's operations alias, write, draw and read. `make operators` derives the tables from torch itself."""

from __future__ import annotations

import ast
import json
from pathlib import Path

from rewriter.analysis import contracts
from rewriter.analysis.facts import CallSite
from rewriter.analysis.syntax import keyword_of
from rewriter.analysis.values import ARRAYS, Kind

_TABLES = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
TABLES = {name: contracts.words(text) for name, text in _TABLES.items()}
METHODS = TABLES["methods"] | contracts.TENSOR_METHODS
"""The methods that a tensor has, and that Python's containers and torch's modules lack."""
_ALIASING = TABLES["aliasing"] | contracts.VIEWS | contracts.DROPOUTS
_ALLOCATING = (
    TABLES["known"] | contracts.CHEAP_AND_SAFE | contracts.UNBOUNDED_SLOPE | contracts.ALLOCATING
) - _ALIASING


def may_alias(site: CallSite) -> bool:
    """Return whether the result may share memory with an argument. That of an unknown operation may."""
    if site.operation in contracts.ALIASING_ALONE:
        return sum(value.holds(ARRAYS | Kind.INPUT | Kind.UNKNOWN) for value in site.inputs) < 2
    return site.operation not in _ALLOCATING


def draws(site: CallSite) -> bool:
    """Return whether the call may draw from torch's generator."""
    operation = site.operation.rstrip("_")
    if operation in contracts.DRAWING_IF:
        rate = argument(site, *contracts.DRAWING_IF[operation])
        return site.open_ended or (rate is not None and not (isinstance(rate, ast.Constant) and not rate.value))
    is_initialiser = site.name.startswith("torch.nn.init.") and operation not in ("zeros", "ones", "constant", "eye")
    return (
        is_initialiser or operation in TABLES["drawing"] | contracts.SAMPLERS | contracts.DROPOUTS | contracts.DRAWING
    )


def hidden_writes(site: CallSite) -> list[ast.expr]:
    """Return the arguments that a function changes in place, although its name does not say so."""
    if site.operation not in TABLES["writing"] or not site.name.startswith("torch."):
        return []
    switch, written = contracts.HIDDEN_WRITES[site.operation]
    if switch is not None and argument(site, *switch) is None:
        return []
    found = [argument(site, *place) for place in written]
    return [node for node in found if node is not None and not isinstance(node, ast.Constant)]


def needs_values(site: CallSite) -> bool:
    """Return whether a torch operation reads tensor values in Python, for a check or for a size."""
    operation = site.operation
    if operation in contracts.READING_UNLESS:
        return argument(site, *contracts.READING_UNLESS[operation]) is None and not site.open_ended
    if operation in (TABLES["reading"] | contracts.READING) - contracts.TENSOR_PREDICATES:
        return True
    positional = site.inputs[: len(site.inputs) - len(site.keywords)]
    given = {str(index): value for index, value in enumerate(positional)} | site.keywords
    return operation not in contracts.SIZE_ARGUMENTS and any(
        f"{operation}:{place}" in TABLES["integer_arguments"] and value.only(ARRAYS) for place, value in given.items()
    )


def lacks_onnx(site: CallSite) -> bool:
    """Return whether the ONNX exporter has no function for a torch operation."""
    if site.operation in contracts.NOT_IN_ONNX:
        return True
    is_method = not site.name and site.receiver is not None and site.receiver.only(ARRAYS | Kind.INPUT)
    is_function = site.name.startswith("torch.") and site.name != "torch.cond"
    return site.operation in TABLES["without_onnx"] and (is_method or is_function)


def argument(site: CallSite, position: int, keyword: str) -> ast.expr | None:
    """Return the expression that is passed by that position or keyword."""
    if position < len(site.node.args):
        return site.node.args[position]
    return keyword_of(site.node, keyword)
