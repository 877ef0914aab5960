from __future__ import annotations

import ast
from collections.abc import Callable

from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import is_constant, is_name
from rewriter.engine.code import Change, InsertBefore, Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.sizes.origins import ZERO_COUNT_TESTS, integer, is_nonnegative, operation_of, origin, reads_of

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_RUNS = """
ids, order = x.argmax(-1).sort()
out = torch.zeros_like(x)
ends = ids.bincount().cpu().numpy().cumsum(0)
for i, end in enumerate(ends):
    start = {}
    if {}:
        continue
    rows = order[start:end]
    out.index_add_(0, rows, self.experts[i](x[rows]))
return out
"""
_USUAL = _RUNS.format("0 if i == 0 else ends[i - 1]", "start == end")
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}


@rule(
    Stage.GUARD,
    DEFAULT_TRACERS,
    fixes=[
        Example(_USUAL, _EXPERTS, target="export"),
        Example(_USUAL, _EXPERTS),
        Example(_RUNS.format("ends[i - 1] if 0 < i else 0", "not start < end"), _EXPERTS, target="export"),
    ],
    leaves=[
        Example(_USUAL.replace("return out", "return out * ends[-1]"), _EXPERTS),
        Example(_RUNS.format("ends[i - 1] if 1 < i else 0", "start == end"), _EXPERTS),
        Example(_RUNS.format("0 if i == 0 else ends[i - 1]", "start <= end"), _EXPERTS),
    ],
)
def running_ends(subject: Subject) -> Outcomes:
    """Replace a loop over `counts.cumsum()`, the ends of each expert's rows, by a loop over the counts.

    The start of the rows becomes a running sum. That is the form in which the other rules know dispatch by sorting.
    """
    for loop in subject.find(ast.For):
        match loop:
            case ast.For(
                ast.Tuple([ast.Name(index), ast.Name() as end]),
                ast.Call(ast.Name("enumerate"), [ast.Name() as ends], []),
                [ast.Assign([ast.Name(start)], previous), _, *_],
                [],
            ) if _is_previous_end(previous, ends.id, index):
                if changes := _over_counts(subject, loop, ends, start, end):
                    yield Edit(loop, "Tensor values decide where each run of rows ends.", changes, prepares=[loop])


def _truth_at_minimum(test: ast.expr, name: str, above_minimum: Callable[[ast.expr], int | None]) -> bool | None:
    """Return the truth of `test` when the integer `name` is at its minimum, if it is the opposite for all larger ones.

    `above_minimum` says by how much an expression exceeds that minimum.
    """
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            truth = _truth_at_minimum(operand, name, above_minimum)
            return None if truth is None else not truth
        case ast.Compare(left, [op], [right]) if is_name(left, name):
            return ZERO_COUNT_TESTS.get((type(op), above_minimum(right)))
        case ast.Compare(left, [op], [right]) if is_name(right, name):
            return ZERO_COUNT_TESTS.get((_MIRRORED.get(type(op), type(op)), above_minimum(left)))
    return False if is_name(test, name) and above_minimum(ast.Constant(0)) == 0 else None


def _is_previous_end(node: ast.expr, ends: str, index: str) -> bool:
    """Return whether `node` is 0 in the first iteration, and `ends[index - 1]` in the others."""
    if not isinstance(node, ast.IfExp) or (if_first := _truth_at_minimum(node.test, index, integer)) is None:
        return False
    first, later = (node.body, node.orelse) if if_first else (node.orelse, node.body)
    match later:
        case ast.Subscript(items, ast.BinOp(position, ast.Sub(), step)) if is_constant(step, 1):
            return is_constant(first, 0) and is_name(items, ends) and is_name(position, index)
    return False


def _over_counts(subject: Subject, loop: ast.For, ends: ast.Name, start: str, end: ast.Name) -> list[Change]:
    first, *rest = loop.body
    if (found := _summed_counts(subject, origin(subject, ends))) is None or len(reads_of(subject, ends.id)) != 2:
        return []
    skip = rest[0] if _skips_empty_run(rest[0], start, end.id) else None
    work = rest[1:] if skip else rest
    if not work or exits_in(work, ast.Continue) or start in read_names([origin(subject, ends)]):
        return []
    if {start, end.id} & {*assigned_names(work), *subject.live_after(loop)}:
        return []
    count, last = subject.fresh("count"), Moved(work[-1:], {}, with_comments=False)
    return [
        Replace(*found),
        InsertBefore(loop, statements("{start} = 0", start=start)),
        Replace(end, expression(count)),
        Replace(first, statements("{end} = {start} + {count}", end=end.id, start=start, count=count)),
        *([Replace(skip.test, expression(f"{count} == 0"))] if isinstance(skip, ast.If) else []),
        Replace(work[-1], statements("{last}\n{start} = {end}", last=last, start=start, end=end.id)),
    ]


def _summed_counts(subject: Subject, node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Return the call of `cumsum` that gives `node`, and the counts that it adds up."""
    operation, arguments = operation_of(subject, node)
    if operation in ("cpu", "numpy", "tolist"):
        return _summed_counts(subject, arguments[0])
    is_along_rows = operation == "cumsum" and [integer(axis) for axis in arguments[1:]] in ([], [0], [-1])
    return (node, arguments[0]) if is_along_rows and is_nonnegative(subject, arguments[0]) else None


def _skips_empty_run(node: ast.stmt, start: str, end: str) -> bool:
    match node:
        case ast.If(test, [ast.Continue()], []):  # No count is negative, so `start` is the minimum of `end`.
            return _truth_at_minimum(test, end, lambda other: 0 if is_name(other, start) else None) is True
    return False
