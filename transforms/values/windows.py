"""Finds the fixed width of a slice whose bounds are tensors, as in `x[start : start + 4]`."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import ARRAYS, NUMBERS, Kind
from rewriter.engine.subject import Subject


def width_of(subject: Subject, part: ast.Slice) -> ast.expr | None:
    """An expression for `upper - lower` that holds no tensor, if the text shows one."""
    if part.lower is None or part.upper is None or not subject.value(part.upper).may_be(ARRAYS | Kind.INPUT):
        return None
    for lower in _spellings(subject, part.lower):
        for upper in _spellings(subject, part.upper):
            width = _difference(lower, upper)
            if width is not None and subject.value(width).only(NUMBERS) and _is_pure(subject, [lower, upper]):
                return width
    return None


def _difference(lower: ast.expr, upper: ast.expr) -> ast.expr | None:
    if isinstance(upper, ast.BinOp) and isinstance(upper.op, ast.Add):
        return upper.right if _same(upper.left, lower) else upper.left if _same(upper.right, lower) else None
    if isinstance(lower, ast.BinOp) and isinstance(lower.op, ast.Sub) and _same(lower.left, upper):
        return lower.right
    match lower, upper:
        case ast.BinOp(index, ast.Mult(), width), ast.BinOp(
            ast.BinOp(base, ast.Add(), ast.Constant(1)), ast.Mult(), step
        ):
            return width if _same(index, base) and _same(width, step) else None
    return None


def _same(first: ast.expr, second: ast.expr) -> bool:
    return ast.dump(first) == ast.dump(second)


def _is_pure(subject: Subject, nodes: list[ast.AST]) -> bool:
    effects = subject.effects(nodes)
    return not (effects.writes or effects.draws or effects.obstacles)


def _spellings(subject: Subject, bound: ast.expr) -> list[ast.expr]:
    """`bound`, and for a name also what the statement just before assigned to it."""
    statement = subject.statement_of(bound)
    block = subject.draft.block_of(statement)
    for earlier in block[: block.index(statement)][::-1] if isinstance(bound, ast.Name) else ():
        match earlier:
            case ast.Assign([ast.Name(name)], value) if name == bound.id and name not in read_names([value]):  # type: ignore[attr-defined]
                between = block[block.index(earlier) + 1 : block.index(statement)]
                stored = {
                    n.id
                    for s in between
                    for n in ast.walk(s)
                    if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
                }
                is_current = stored.isdisjoint([name, *read_names([value])]) and _is_pure(subject, [*between])
                return [bound, value] if is_current else [bound]
    return [bound]
