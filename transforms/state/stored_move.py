from __future__ import annotations

import ast

from rewriter.analysis.state import modules_of, moved_tensor
from rewriter.analysis.values import Kind
from rewriter.engine.code import Moved, Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import variables_in

_RATES = "self.rates = torch.arange(4.0)"
_BRANCH = "if x.sum() > 0:\n    self.rates = self.rates.to({})\n    x = x + self.rates\nreturn x"


@rule(
    Stage.OPTIONAL,
    attempt="plain",
    instead_of=("tensor-branch",),
    fixes=[Example(_BRANCH.format("x.device"), _RATES)],
    leaves=[Example(_BRANCH.format("x.dtype"), _RATES)],
)
def stored_move(subject: Subject) -> Outcomes:
    """A move of an attribute to a device, at the start of a branch on tensor values, is done before the branch.

    A move changes no value. Without it the branch writes no attribute, and `torch.where` or `torch.cond` can hold it.
    """
    for node in subject.find(ast.If):
        if not subject.decides(node.test) or subject.draft.is_elif(node):
            continue
        moves = [arm[0] for arm in (node.body, node.orelse) if len(arm) > 1 and _is_move(subject, arm[0])]
        if moves and len(moves) == len(subject.effects([node]).stores):
            arms = [arm for arm in (node.body, node.orelse) if arm and arm[0] in moves]
            rest = Moved([node], {tuple(arm): Moved(arm[1:], {}) for arm in arms}, with_comments=False)
            change = Replace(node, [*(Moved([move], {}, with_comments=False) for move in moves), rest])
            yield Edit(node, "A branch on tensor values writes an attribute.", [change], prepares=[node])


def _is_move(subject: Subject, statement: ast.stmt) -> bool:
    """Return whether it is `self.name = self.name.to(device)`, and cannot fail where the branch is not taken."""
    match statement:
        case ast.Assign(targets=[ast.Attribute(value=owner) as target], value=value) if moved := moved_tensor(value):
            names = [subject.value(node) for node in variables_in([value])]
            is_bound = not any(name.may_be(Kind.NONE | Kind.UNBOUND) for name in names)
            is_own = ast.unparse(moved) == ast.unparse(target) and bool(modules_of(subject.facts, owner))
            return is_own and is_bound and subject.value(moved).only(Kind.TENSOR)
    return False
