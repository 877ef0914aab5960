"""Slice bounds that are tensors, and the fixed width between two of them, as in `x[start : start + 4]`."""

from __future__ import annotations

import ast

from rewriter.analysis.host_reads import fixed_width
from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import variables_in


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
    for start in _equivalents(subject, lower):
        for stop in _equivalents(subject, upper):
            width = fixed_width(start, stop, subject.facts)
            if width is not None and _is_pure(subject, [start, stop]):
                return width
    return None


def _is_pure(subject: Subject, nodes: list[ast.AST]) -> bool:
    effects = subject.effects(nodes)
    return not (effects.writes or effects.draws or effects.obstacles)


def _equivalents(subject: Subject, bound: ast.expr) -> list[ast.expr]:
    """Return `bound`, and for a variable also the expression that it was given in this block, if that still holds."""
    if not isinstance(bound, ast.Name):
        return [bound]
    statement = subject.statement_of(bound)
    block = subject.draft.block_of(statement)
    for earlier in block[: block.index(statement)][::-1]:
        match earlier:
            case ast.Assign([ast.Name(name)], value) if name == bound.id and name not in read_names([value]):
                between = block[block.index(earlier) + 1 : block.index(statement)]
                stored = {variable.id for variable in variables_in(between, ast.Store)}
                is_current = stored.isdisjoint([name, *read_names([value])]) and _is_pure(subject, [*between])
                return [bound, value] if is_current else [bound]
    return [bound]
