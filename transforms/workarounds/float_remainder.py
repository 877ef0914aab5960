from __future__ import annotations

import ast

from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.values import NUMBERS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[Example("if x.shape[1] % 0.5 != 0:\n    raise ValueError('uneven')\nreturn x + 1", target="export")],
    leaves=[Example("return x + x.shape[1] % 2", target="export")],
)
def float_remainder(subject: Subject) -> Outcomes:
    """A size whose remainder by a float is taken becomes an `int`: export fails on that for a dynamic size.

    This pins that one size, and leaves the others free. A patch leaves it out unless it is asked for all edits.
    """
    floats = {p.arg for p in parameters_of(subject.node.args) if getattr(p.annotation, "id", "") == "float"}
    for node in subject.find(ast.BinOp) if not subject.options.is_minimal else ():
        size, divisor = subject.value(node.left), node.right
        if isinstance(node.op, ast.Mod) and size.may_be(Kind.SHAPE) and size.only(NUMBERS):
            is_float = subject.traits.category(divisor) == "float" or getattr(divisor, "id", "") in floats
            if is_float and isinstance(node.left, (ast.Name, ast.Subscript)) and _is_read_size(subject, node.left):
                change = Replace(node.left, call("int", node.left))
                yield Edit(node, "Export cannot take the remainder of a dynamic size by a float.", [change], blocks=())


def _is_read_size(subject: Subject, node: ast.expr) -> bool:
    """Whether it is an entry of a shape, and so an integer."""
    if not isinstance(node, ast.Name):
        return subject.traits.category(node) == "int"
    stores = [name for name in subject.find(ast.Name) if name.id == node.id and isinstance(name.ctx, ast.Store)]
    sources = [ast.unparse(getattr(subject.statement_of(store), "value", store)) for store in stores]
    return bool(sources) and all(source.endswith((".size()", ".shape")) for source in sources)
