"""Recognises the branches that pad, cut, resize or scale by the length of an input."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.contracts import FIXED_COUNTS
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS, NUMBERS
from rewriter.engine.code import expression
from rewriter.transforms.shapes.both_sides import Branch
from rewriter.transforms.shapes.sizes import has_operator, reached

_WITH_VALUE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)


def is_length_branch(branch: Branch) -> bool:
    sizes = branch.sizes
    if isinstance(branch.node, ast.While) or not (sizes.tests_length(branch.node.test) or _uses_amount(branch)):
        return False
    if branch.effects.stores or branch.effects.called_stores or branch.effects.draws:
        return False
    return (
        any(inner.resizes(node) for inner, nodes in branch.code() for node in nodes)
        or _builds_table(branch)
        or any(map(sizes.slices, branch.own_nodes))
        or _picks_an_amount(branch)
        or _only_rescales(branch)
        or bool(past_the_limit(branch))
    )


def _builds_table(branch: Branch) -> bool:
    """Return whether one side computes a table from the sizes alone, and the other takes one from the module."""
    facts, node = branch.sizes.facts, branch.node
    if not isinstance(node, ast.If) or not all(isinstance(part, ast.Assign) for part in branch.body):
        return False
    values = [part.value for part in branch.body]
    is_stored = any(isinstance(value, ast.Attribute) and facts.value(value).may_be(ARRAYS) for value in values)
    is_built = any(isinstance(value, ast.Call) and branch.sizes.is_sized_by_input(value) for value in values)
    is_pinned = any(sizes.operation(part) in FIXED_COUNTS for sizes, parts in branch.code() for part in parts)
    return is_stored and is_built and not is_pinned and not any(facts.value(value).is_fed() for value in values)


def past_the_limit(branch: Branch) -> dict[ast.AST, Any]:
    """Return the reads of `n` in `if n > limit:` that a setting is scaled by, each with the code to stand for it.

    That side runs for shorter inputs too, where a power of `n / limit - 1` would not be a real number.
    """
    if not isinstance(node := branch.node, (ast.If, ast.IfExp)) or not branch.arms or branch.effects.units:
        return {}
    match node.test:
        case ast.Compare(length, [ast.Gt() | ast.GtE() as op], [limit]) | ast.Compare(
            limit, [ast.Lt() | ast.LtE() as op], [length]
        ):
            is_inclusive = isinstance(op, (ast.GtE, ast.LtE))
        case _:
            return {}
    facts, parts = branch.sizes.facts, reached(branch.sizes.facts, branch.arms[0])
    if branch.sizes.sources(limit) or set(assigned_names(branch.arms[0])) & set(read_names([node.test])):
        return {}
    scaled = [part for part in parts if has_operator(part, ast.Div, ast.Pow)]
    reads = [inner for part in scaled if not facts.value(part).may_be(ARRAYS) for inner in ast.walk(part)]
    reads = [read for read in reads if isinstance(read, ast.expr) and ast.unparse(read) == ast.unparse(length)]
    longer = "max({length}, {limit})" if is_inclusive else "max({length}, {limit} + 1)"
    return dict.fromkeys(reads, expression(longer, length=ast.unparse(length), limit=limit))


def _only_rescales(branch: Branch) -> bool:
    """Return whether the sides run nothing but arithmetic on tensors, such as `x = x * scale`."""
    assignments = [node for part in branch.body for node in ast.walk(part) if isinstance(node, ast.Assign)]
    own = [node for node in branch.own_nodes if isinstance(node, ast.stmt) and not isinstance(node, ast.If)]
    is_arithmetic = all(
        isinstance(node.value, ast.BinOp) and ast.unparse(node.targets[0]) == ast.unparse(node.value.left)
        for node in assignments
    )
    are_tensors = all(node in assignments and branch.sizes.facts.value(node.value).only(ARRAYS) for node in own)  # type: ignore[attr-defined]
    return bool(assignments) and is_arithmetic and are_tensors and not branch.effects.units


def _uses_amount(branch: Branch) -> bool:
    """Return whether it pads or cuts by the very number that it tests."""
    sizes, name = branch.sizes, branch.sizes.tested_amount(branch.node.test)
    users = [node for node in branch.own_nodes if sizes.resizes(node) or sizes.slices(node)] if name else []
    return name in read_names(users)


def _picks_an_amount(branch: Branch) -> bool:
    """Return whether the sides only compute a number, for other code to pad or cut by."""
    sizes, facts = branch.sizes, branch.sizes.facts
    values = [part.value if isinstance(part, _WITH_VALUE) and part.value else part for part in branch.body]
    if not values or not all(facts.value(value).only(NUMBERS) for value in values):
        return False
    if facts.result.only(NUMBERS):
        return sizes.rounds(branch.node.test)
    used = sizes.amounts()
    return branch.node in used or any(name_of(source) in assigned_names(branch.body) for source in used)
