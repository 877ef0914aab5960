from __future__ import annotations

import ast

from rewriter.analysis.syntax import callee_of
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[Example("y = torch.relu(x)\nreturn y / len(y)", target="export")],
    leaves=[Example("y = torch.relu(x)\nreturn sum(y[row] for row in range(len(y)))", target="export")],
)
def tensor_length(subject: Subject) -> Outcomes:
    """`len(tensor)` becomes `tensor.shape[0]`, since Python turns the first into an int and so pins an export.

    A patch leaves this out unless it is asked for all edits.
    """
    if subject.options.is_minimal:
        return
    for node in subject.find(ast.Call, guarded=True):
        if subject.facts.external(node.func) != "builtins.len" or len(node.args) != 1:
            continue
        value, user = subject.value(node.args[0]), subject.parent(node)
        is_input = value.fed and value.may_be(Kind.TENSOR) and value.only(Kind.TENSOR | Kind.NONE)
        is_count = subject.facts.external(callee_of(user)) == "builtins.range"
        if is_input and not is_count and "export" not in subject.facts.excluded[node]:
            change = Replace(node, expression("{tensor}.shape[0]", tensor=node.args[0]))
            yield Edit(node, "`len` pins an export to the example's size.", [change], blocks=())
