"""Recognises the branches that pad, cut, resize or scale by the length of an input."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.contracts import FIXED_COUNTS
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import ARRAYS, NUMBERS
from rewriter.engine.code import expression
from rewriter.transforms.shapes.both_sides import Branch
from rewriter.transforms.shapes.sizes import reached


def is_length_branch(branch: Branch) -> bool:
    sizes = branch.sizes
    if isinstance(branch.node, ast.While) or not (sizes.tests_length(branch.node.test) or _uses_amount(branch)):
        return False
    if branch.effects.stores or branch.effects.called_stores or branch.effects.draws:
        return False
    if any(inner.resizes(node) for inner, nodes in branch.code() for node in nodes):
        return True
    if _builds_table(branch):
        return True
    own = next(branch.code())[1]
    return (
        any(map(sizes.slices, own))
        or _picks_an_amount(branch)
        or _only_rescales(branch)
        or bool(past_the_limit(branch))
    )


def _builds_table(branch: Branch) -> bool:
    """Whether one side computes a table from the sizes alone, where the other takes one that the module holds."""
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
        case ast.Compare(length, [ast.Gt() | ast.GtE()], [limit]) | ast.Compare(
            limit, [ast.Lt() | ast.LtE()], [length]
        ):
            is_inclusive = isinstance(node.test.ops[0], (ast.GtE, ast.LtE))
        case _:
            return {}
    facts, parts = branch.sizes.facts, reached(branch.sizes.facts, branch.arms[0])
    if branch.sizes.sources(limit) or set(assigned_names(branch.arms[0])) & set(read_names([node.test])):
        return {}
    scaled = [part for part in parts if isinstance(getattr(part, "op", None), (ast.Div, ast.Pow))]
    reads = [inner for part in scaled if not facts.value(part).may_be(ARRAYS) for inner in ast.walk(part)]
    reads = [read for read in reads if isinstance(read, ast.expr) and ast.unparse(read) == ast.unparse(length)]
    longer = "max({length}, {limit})" if is_inclusive else "max({length}, {limit} + 1)"
    return dict.fromkeys(reads, expression(longer, length=ast.unparse(length), limit=limit))


def _only_rescales(branch: Branch) -> bool:
    """Whether the sides hold arithmetic on tensors, such as `x = x * scale`, and no more of it runs than that."""
    assignments = [node for part in branch.body for node in ast.walk(part) if isinstance(node, ast.Assign)]
    own = [node for node in next(branch.code())[1] if isinstance(node, ast.stmt) and not isinstance(node, ast.If)]
    is_arithmetic = all(
        isinstance(node.value, ast.BinOp) and ast.unparse(node.targets[0]) == ast.unparse(node.value.left)
        for node in assignments
    )
    are_tensors = all(node in assignments and branch.sizes.facts.value(node.value).only(ARRAYS) for node in own)  # type: ignore[attr-defined]
    return bool(assignments) and is_arithmetic and are_tensors and not branch.effects.units


def _uses_amount(branch: Branch) -> bool:
    """Whether it pads or cuts by the very number that it tests."""
    sizes, name = branch.sizes, branch.sizes.tested_amount(branch.node.test)
    users = [node for node in next(branch.code())[1] if sizes.resizes(node) or sizes.slices(node)] if name else []
    return name in read_names(users)


def _picks_an_amount(branch: Branch) -> bool:
    """Whether the sides only compute a number, for other code to pad or cut by."""
    sizes, facts = branch.sizes, branch.sizes.facts
    values = [getattr(part, "value", part) if isinstance(part, ast.stmt) else part for part in branch.body]
    if not values or not all(facts.value(value).only(NUMBERS) for value in values):
        return False
    if facts.result.only(NUMBERS):
        return sizes.rounds(branch.node.test)
    users = [node for node in facts.excluded if sizes.resizes(node) or sizes.slices(node)]
    used = {source for node in users for inner in ast.walk(node) for source in sizes.behind(inner)}
    return branch.node in used or any(getattr(source, "id", None) in assigned_names(branch.body) for source in used)
