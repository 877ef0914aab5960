from __future__ import annotations

import ast
import contextlib
import itertools
from typing import Any

from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.syntax import is_name
from rewriter.engine.code import Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.experts.hits import BINCOUNT_NOTE, BINCOUNT_REASON
from rewriter.transforms.experts.known import ID, ZERO, MayMatter
from rewriter.transforms.experts.no_rows import NoRows
from rewriter.transforms.sizes.origins import (
    compared_with_zero,
    is_layer_list,
    loop_variables,
    operation_of,
    sole_loop_over,
)

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_RUNS = """
ids, order = x.argmax(-1).sort()
out, start = torch.zeros_like(x), 0
for i, n in enumerate(ids.bincount().tolist()):
    rows = order[start : start + n]
    out.index_add_(0, rows, self.experts[i](x[rows]))
    start += {}
return out
"""


@rule(
    Stage.GUARD,
    DEFAULT_TRACERS,
    fixes=[Example(_RUNS.format("n"), _EXPERTS), Example(_RUNS.format("n"), _EXPERTS, target="export")],
    leaves=[Example(_RUNS.format("n + 1"), _EXPERTS)],
)
def bincount_length(subject: Subject) -> Outcomes:
    """Pass the number of experts to `bincount` as `minlength`, where a loop takes one count for each expert.

    A count of 0 must change nothing in that loop.
    """
    for node in subject.find(ast.Call):
        operation, arguments = operation_of(subject, node)
        if operation == "bincount" and len(arguments) == 1 and (size := _number_of_layers(subject, node)) is not None:
            change = Replace(node, call(node.func, *node.args, minlength=size))
            yield Edit(node, BINCOUNT_REASON, [change], BINCOUNT_NOTE)


def _number_of_layers(subject: Subject, node: ast.Call) -> Any:
    """Return the length of the list of layers that the counts are for, if further counts of 0 change nothing."""
    if (found := sole_loop_over(subject, node)) is None:
        return None
    loop, count = found
    operation, arguments = operation_of(subject, loop.iter)
    candidates = list(loop_variables(subject, loop).values()) if operation == "zip" else []
    if operation == "enumerate" and isinstance(loop.target, ast.Tuple) and len(arguments) == 1:
        index = ast.unparse(loop.target.elts[0])
        lookups = [inner for inner in in_scope(loop.body) if isinstance(inner, ast.Subscript)]
        candidates = [lookup.value for lookup in lookups if ast.unparse(lookup.slice) == index]
    layers = next((candidate for candidate in candidates if is_layer_list(subject, candidate)), None)
    if layers is None or loop.orelse or subject.live_after(loop).intersection(assigned_names([loop.target])):
        return None
    run = NoRows(subject, subject.facts, subject.live_after(loop.body[-1]))
    run.variables = dict.fromkeys(assigned_names([loop.target]), ID) | {count.id: ZERO}
    with contextlib.suppress(MayMatter):
        run.prove(list(itertools.takewhile(lambda node: not _skips_zero(subject, node, count), loop.body)))
        return expression("len({layers})", layers=layers)
    return None


def _skips_zero(subject: Subject, node: ast.stmt, count: ast.Name) -> bool:
    """Return whether `node` is `if count == 0: continue`."""
    match node:
        case ast.If(test, [ast.Continue()], []) if found := compared_with_zero(subject, test):
            tested, when_zero = found
            return when_zero and is_name(tested, count.id)
    return False
