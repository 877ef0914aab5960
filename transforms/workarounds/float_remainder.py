from __future__ import annotations

import ast

from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.syntax import is_name, name_of
from rewriter.analysis.values import NUMBERS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.spellings import assignments_of


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[Example("if x.shape[1] % 0.5 != 0:\n    raise ValueError('uneven')\nreturn x + 1", target="export")],
    leaves=[Example("return x + x.shape[1] % 2", target="export")],
)
def float_remainder(subject: Subject) -> Outcomes:
    """`size % 0.5` becomes `int(size) % 0.5`, since export fails on a dynamic size modulo a float.

    This pins that one size, and leaves the others free. A patch leaves it out unless it is asked for all edits.
    """
    if subject.options.is_minimal:
        return
    floats = {p.arg for p in parameters_of(subject.node.args) if is_name(p.annotation, "float")}
    for node in subject.find(ast.BinOp):
        size, divisor = subject.value(node.left), node.right
        if isinstance(node.op, ast.Mod) and size.may_be(Kind.SHAPE) and size.only(NUMBERS):
            is_float = subject.traits.category(divisor) == "float" or name_of(divisor) in floats
            if is_float and isinstance(node.left, (ast.Name, ast.Subscript)) and _is_read_size(subject, node.left):
                change = Replace(node.left, call("int", node.left))
                yield Edit(node, "Export cannot take the remainder of a dynamic size by a float.", [change], blocks=())


def _is_read_size(subject: Subject, node: ast.expr) -> bool:
    """Return whether it is an entry of a shape, and so an integer."""
    if not isinstance(node, ast.Name):
        return subject.traits.category(node) == "int"
    stores = [name for name in subject.find(ast.Name) if name.id == node.id and isinstance(name.ctx, ast.Store)]
    sources = [assignments_of(subject.statement_of(store)) for store in stores]
    values = [ast.unparse(value) for source in sources for _, value in source]
    return bool(sources) and all(sources) and all(value.endswith((".size()", ".shape")) for value in values)
