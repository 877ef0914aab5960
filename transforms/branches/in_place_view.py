from __future__ import annotations

import ast

from rewriter.analysis.program import Unit
from rewriter.analysis.reshaping import reshapes_own_tensor
from rewriter.engine.code import Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_GATED = "y = x.sum(0, keepdim=True)\nif x.sum() > 0:\n    {}\nreturn y"


@rule(
    Stage.GUARD,
    instead_of=("tensor-branch",),
    fixes=[
        Example(_GATED.format("y = x.mean(0)\n    y.unsqueeze_(0)")),
        Example(_GATED.format("y = x.mean(0).unsqueeze_(0)")),
    ],
    leaves=[Example("y = x.mean(0)\ny.unsqueeze_(0)\nreturn y")],
)
def in_place_view(subject: Subject) -> Outcomes:
    """Near a branch on tensor values, `unsqueeze_`, `squeeze_` and `transpose_` become their out-of-place forms.

    `torch.cond` cannot hold a change of shape in place. The edit is made where only one variable holds the tensor.
    """
    if not _is_near_branch(subject.unit, set()):
        return
    for node in subject.find(ast.Call):
        if isinstance(node.func, ast.Attribute) and reshapes_own_tensor(subject.facts, node):
            tensor, statement = node.func.value, subject.parent(node)
            method = expression("{tensor}.{name}", tensor=tensor, name=node.func.attr.rstrip("_"))
            change = Replace(node.func, method)
            if isinstance(statement, ast.Expr) and isinstance(tensor, ast.Name):
                view = Moved(node, {node.func: method})
                change = Replace(statement, statements("{name} = {view}", name=tensor.id, view=view))
            reason = f"`{node.func.attr}` changes a shape in place, which a branch of a graph cannot."
            yield Edit(node, reason, [change])


def _is_near_branch(unit: Unit, seen: set[Unit]) -> bool:
    seen.add(unit)
    has_tests = unit.facts is not None and bool(unit.facts.tests)
    return has_tests or any(_is_near_branch(caller, seen) for caller in unit.callers if caller not in seen)
