from __future__ import annotations

import ast
import contextlib
import dataclasses
from typing import Any

from rewriter.analysis.liveness import assigned_names
from rewriter.engine.code import Moved, Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Operands, Unlowerable, require_traceable, value_of
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.branches.copies import require_copies_suffice
from rewriter.transforms.branches.dispatch import dispatch, is_free_to_evaluate
from rewriter.transforms.branches.plain_branch import plain_ternary
from rewriter.transforms.branches.predication import needs_predication
from rewriter.transforms.branches.results import require_same_form
from rewriter.transforms.traced_forms import if_else

REASON = "The conditional expression depends on tensor values."


@rule(
    Stage.LOWER,
    fixes=[
        Example("return x / 255 if x.max() > 1.5 else x"),
        Example("return x - (0.0 if x.min() < 0 else 0.5)"),
        Example(
            "layer = self.first if x.sum() > 0 else self.second\nreturn layer(x)",
            "self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)",
        ),
    ],
    leaves=[Example("return x if self.training else -x")],
)
def tensor_ternary(subject: Subject) -> Outcomes:
    """`a if test else b` on tensor values becomes `torch.where` or `torch.cond`, as an `if` statement does."""
    for node in subject.find(ast.IfExp):
        if subject.decides(node.test):
            try:
                yield _lowered(subject, node)
            except Unlowerable as error:
                yield error.refusal(node)


def _lowered(subject: Subject, node: ast.IfExp) -> Edit:
    arms = [node.body, node.orelse]
    effects, statement = subject.effects(arms), subject.statement_of(node)
    binds = any(isinstance(inner, ast.NamedExpr) for arm in arms for inner in ast.walk(arm))
    is_whole_value = value_of(statement) is node
    if is_whole_value and (binds or effects.writes or needs_predication(subject, arms, effects)):
        body, orelse = (Moved([statement], {node: arm}) for arm in arms)
        return Edit(node, REASON, [Replace(statement, if_else(node.test, body, orelse))], prepares=[statement])
    if binds or effects.stores or effects.called_stores:
        raise Unlowerable("assigns inside an expression", "Write it as an `if` statement.")
    require_traceable(
        subject, node, arms, dataclasses.replace(effects, blockers=[]) if subject.is_torch_only else effects
    )
    pairs = [(subject.value(node.body), subject.value(node.orelse))]
    require_same_form(subject, node, pairs, [(node.body, node.orelse)])
    require_copies_suffice(subject, node, assigned_names([statement]) if is_whole_value else [])
    if subject.is_plain and not needs_predication(subject, arms, effects):
        with contextlib.suppress(NoPlainForm):
            return Edit(node, REASON, [plain_ternary(subject, node, effects)], prepares=[node])
        require_traceable(subject, node, arms, effects)
    if not subject.is_plain and all(is_free_to_evaluate(subject, arm) for arm in arms):
        code: Any = call("{rt}.select", node.test, *arms)
    else:
        operands = Operands.of(subject, node, [[arm] for arm in arms], (), effects)
        code = dispatch(subject, node, [operands.lambda_of(arm) for arm in arms], operands, effects, pairs)
    return Edit(node, REASON, [Replace(node, code)])
