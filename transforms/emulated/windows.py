"""Slice bounds that are tensors, and the fixed width between two of them, as in `x[start : start + 4]`."""

from __future__ import annotations

import ast

from rewriter.analysis.host_reads import fixed_width
from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.subject import Subject


def as_bounds(subject: Subject, lower: ast.expr | None, upper: ast.expr | None) -> list[Replace]:
    """Hand each bound that is a tensor to the runtime, with the distance between the two if that is fixed."""
    width = None if lower is None or upper is None else _width(subject, lower, upper)
    return [
        Replace(end, call("{rt}.as_slice_bound", end, width=width if end is upper else None))
        for end in (lower, upper)
        if end is not None
        and subject.value(end).may_be(ARRAYS | Kind.INPUT)
        and subject.helper(end) != "as_slice_bound"
    ]


def _width(subject: Subject, lower: ast.expr, upper: ast.expr) -> ast.expr | None:
    for start in _spellings(subject, lower):
        for stop in _spellings(subject, upper):
            width = fixed_width(start, stop, subject.facts)
            if width is not None and _is_pure(subject, [start, stop]):
                return width
    return None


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
