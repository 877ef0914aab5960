from __future__ import annotations

import ast

from rewriter.analysis.values import NUMBERS, Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[Example("return x * torch.as_tensor(x.shape[1] / 3).ceil()", target="export")],
    leaves=[Example("return x * torch.as_tensor(4 / 3).ceil()", target="export")],
)
def size_as_tensor(subject: Subject) -> Outcomes:
    """`torch.as_tensor` of a size becomes `torch.tensor`, since the first pins an export to the example's size.

    A patch leaves this out unless it is asked for all edits.
    """
    if subject.options.is_minimal:
        return
    for node in subject.find(ast.Call, guarded=True):
        if subject.facts.external(node.func) == "torch.as_tensor" and len(node.args) == 1:
            size = subject.value(node.args[0])
            if size.only(NUMBERS) and size.may_be(Kind.SHAPE) and "export" not in subject.facts.excluded[node]:
                change = Replace(node.func, expression("torch.tensor"))
                yield Edit(node, "`as_tensor` pins an export to the example's size.", [change], blocks=())
