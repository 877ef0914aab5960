"""Tells the capacity of a table, which grows to fit a length, from a counter, which every call moves."""

from __future__ import annotations

import ast
import re

from rewriter.analysis.facts import Facts
from rewriter.analysis.values import DATA, SHAPE, Kind

# The last three are what `growing-table` and `length-slice` make of a maximum, and a later pass over the file reads.
_MAXIMUM = re.compile(r"max|\w+\.(any_length\(max\)|at_least|room_for)")


def is_capacity(facts: Facts, write: ast.AST, name: str) -> bool:
    """Whether the function holds the attribute `name` against a size, and only multiplies it or takes a maximum."""
    for node in ast.walk(facts.function):
        if isinstance(node, (ast.Assign, ast.AugAssign)) and write in ast.walk(node):
            is_maximum = isinstance(node.value, ast.Call) and bool(_MAXIMUM.fullmatch(ast.unparse(node.value.func)))
            if not is_maximum and not isinstance(getattr(node, "op", getattr(node.value, "op", None)), ast.Mult):
                return False
    for node in ast.walk(facts.function):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
            sides = [node.left, node.comparators[0]]
            for own, other in (sides, sides[::-1]):
                size = facts.values.get(other, SHAPE)  # A short circuit may have hidden it so far.
                if getattr(own, "attr", "") == name and size.may_be(Kind.SHAPE) and not size.may_be(DATA):
                    return True
    return False
