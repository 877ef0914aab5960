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
    """Counts that go to NumPy only to be looped over, as the sizes of slices, become a list with `.tolist()`."""
    for node in subject.find(ast.Call) if subject.is_torch_only else ():
        operation, arguments = operation_of(subject, node)
        if operation != "numpy" or not subject.value(arguments[0]).only(ARRAYS):
            continue
        found = sole_loop_over(subject, node)
        if found is not None and _is_used_as_integer(subject, *found):
            code = expression("{counts}.tolist()", counts=arguments[0])
            yield Edit(
                node, "`numpy` takes tensor values out of the graph.", [Replace(node, code)], prepares=[found[0]]
            )


def _is_used_as_integer(subject: Subject, loop: ast.For, item: ast.Name) -> bool:
    """Whether the item, and what is computed from it, is only added up, compared, and used to bound a slice."""
    names, bounds = {item.id}, False
    for _ in range(2):
        for use in (node for node in subject.find(ast.Name) if node.id in names and isinstance(node.ctx, ast.Load)):
            outer = subject.parent(use)
            while isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Add | ast.Sub | ast.Mult):
                outer = subject.parent(outer)
            match outer:
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
                    names.add(name)
                case ast.Slice():
                    bounds = True
                case ast.Compare() | ast.If() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                    pass
                case _:
                    return False
    return bounds
