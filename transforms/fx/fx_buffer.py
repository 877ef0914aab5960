from __future__ import annotations

import ast

from rewriter.analysis.effects import unit_effects
from rewriter.analysis.program import Program
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, helper_name

_TOTAL = 'self.register_buffer("total", torch.ones(()))'


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[Example("y = x * self.total.abs()\nself.total.add_(1)\nreturn y", _TOTAL)],
    leaves=[Example("return x * self.total.abs()", _TOTAL)],
)
def fx_buffer(subject: Subject) -> Outcomes:
    """A buffer that `forward` changes in place is read and written by the fx graph on every call.

    torch.fx would compute with it once, as it traces, and keep the results as constants.
    """
    changed = _changed_attributes(subject.program)
    for node in subject.find(ast.Attribute):
        if node.attr in changed and isinstance(node.ctx, ast.Load) and subject.value(node).may_be(ARRAYS):
            if helper_name(subject.parent(node)) != "fx_lifted":
                reason = f"torch.fx would take `{node.attr}` for a constant, though the model changes it."
                yield Edit(node, reason, [Replace(node, call("{rt}.fx_lifted", node))])


def _changed_attributes(program: Program) -> set[str]:
    if "changed attributes" not in program.memo:
        program.memo["changed attributes"] = {
            token.rpartition(".")[2]
            for unit, facts in program.analysed()
            for target in unit_effects(program, unit).mutated
            if facts.value(target).may_be(ARRAYS)
            for token in facts.value(target).storage
            if isinstance(token, str) and "." in token
        }
    return program.memo["changed attributes"]
