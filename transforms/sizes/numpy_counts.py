from __future__ import annotations

import ast

from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.origins import operation_of, sole_loop_over

_COUNTS = "counts = (x > 0).sum(1).cpu().numpy()\n"


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("host-value",),
    needs_torch=(2, 10),
    fixes=[Example(_COUNTS + "y = x[0]\nfor row, n in zip(x, counts):\n    y = y + row[:n].sum()\nreturn y")],
    leaves=[
        Example(_COUNTS + "return x * counts.cumsum()[-1]"),
        Example(_COUNTS + "for n in counts:\n    x = x[:n].sum() + x * n.astype(float)\nreturn x"),
    ],
)
def numpy_counts(subject: Subject) -> Outcomes:
    """Replace `.numpy()` by `.tolist()` for counts that a loop only uses as the sizes of slices."""
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        operation, arguments = operation_of(subject, node)
        if operation != "numpy" or not subject.value(arguments[0]).only(ARRAYS):
            continue
        match sole_loop_over(subject, node):
            case (loop, item) if _is_used_as_integer(subject, item):
                change = Replace(node, expression("{counts}.tolist()", counts=arguments[0]))
                yield Edit(node, "`numpy` takes tensor values out of the graph.", [change], prepares=[loop])


def _is_used_as_integer(subject: Subject, item: ast.Name) -> bool:
    """Return whether the item, and what is computed from it, is only added up, compared, and used to bound a slice."""
    names, bounds_slice = {item.id}, False
    for _ in range(2):
        for use in (node for node in subject.find(ast.Name) if node.id in names and isinstance(node.ctx, ast.Load)):
            outer = subject.parent(use)
            while isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Add | ast.Sub | ast.Mult):
                outer = subject.parent(outer)
            match outer:
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
                    names.add(name)
                case ast.Slice():
                    bounds_slice = True
                case ast.Compare() | ast.If() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                    pass
                case _:
                    return False
    return bounds_slice
