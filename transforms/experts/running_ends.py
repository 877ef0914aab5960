from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.engine.code import Change, InsertBefore, Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.sizes.origins import integer, is_nonnegative, operation_of, origin

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_RUNS = """
ids, order = x.argmax(-1).sort()
out = torch.zeros_like(x)
ends = ids.bincount().cpu().numpy().cumsum(0)
for i, end in enumerate(ends):
    start = 0 if i == 0 else ends[i - 1]
    if start == end:
        continue
    rows = order[start:end]
    out.index_add_(0, rows, self.experts[i](x[rows]))
return out{}
"""


@rule(
    Stage.GUARD,
    DEFAULT_TRACERS,
    fixes=[Example(_RUNS.format(""), _EXPERTS, target="export"), Example(_RUNS.format(""), _EXPERTS)],
    leaves=[Example(_RUNS.format(" * ends[-1]"), _EXPERTS)],
)
def running_ends(subject: Subject) -> Outcomes:
    """A loop over the cumulative sums of counts becomes a loop over the counts, with a running start.

    That is the form in which the other rules know dispatch by sorting.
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


def _is_previous_end(node: ast.expr, ends: str, index: str) -> bool:
    previous = f"{ends}[{index} - 1]"
    forms = [f"0 if {test} else {previous}" for test in (f"{index} == 0", f"not {index}")]
    forms += [f"{previous} if {test} else 0" for test in (index, f"{index} > 0", f"{index} != 0", f"{index} >= 1")]
    return ast.unparse(node) in forms


def _over_counts(subject: Subject, loop: ast.For, ends: ast.Name, start: str, end: ast.Name) -> list[Change]:
    first, *rest = loop.body
    uses = [node for node in subject.find(ast.Name) if node.id == ends.id and isinstance(node.ctx, ast.Load)]
    if (found := _summed_counts(subject, origin(subject, ends))) is None or len(uses) != 2:
        return []
    skip = rest[0] if _skips_empty_run(rest[0], start, end.id) else None
    work = rest[1:] if skip else rest
    if (
        not work
        or exits_in(work, ast.Continue)
        or {start, end.id} & {*assigned_names(work), *subject.live_after(loop)}
    ):
        return []
    if start in read_names([origin(subject, ends)]):
        return []
    count = subject.fresh("count")
    return [
        Replace(*found),
        InsertBefore(loop, statements("{start} = 0", start=start)),
        Replace(end, expression(count)),
        Replace(first, statements("{end} = {start} + {count}", end=end.id, start=start, count=count)),
        *([Replace(skip.test, expression(f"{count} == 0"))] if isinstance(skip, ast.If) else []),
        Replace(
            work[-1], statements("{last}\n{start} = {end}", last=Moved(work[-1:], {}, False), start=start, end=end.id)
        ),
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
        case ast.If(test, [ast.Continue()], []):
            return ast.unparse(test) in (
                f"{start} == {end}",
                f"{end} == {start}",
                f"{end} <= {start}",
                f"{start} >= {end}",
            )
    return False
