from __future__ import annotations

import ast

from rewriter.analysis.liveness import always_leaves, assigned_names
from rewriter.engine.code import Moved, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.GUARD,
    fixes=[
        Example(
            'if x.abs().max() > 100:\n    if self.strict:\n        raise ValueError("too large")\n'
            "    x = x.clamp(-100, 100)\nreturn x",
            "self.strict = True",
        )
    ],
    leaves=[Example('if x.dim() > 2:\n    if x.shape[0] > 1:\n        raise ValueError("one batch only")\nreturn x')],
)
def nested_check(subject: Subject) -> Outcomes:
    """A `raise` that a setting selects, inside a branch on tensor values, moves in front of that branch as a check.

    Left inside, it would be raised while tracing, whatever the values are.
    """
    for node in subject.find(ast.If):
        inner, effects = node.body[0], subject.effects([node.test]) if subject.decides(node.test) else None
        if effects is None or effects.draws or effects.writes or assigned_names([node.test]):
            continue
        if isinstance(inner, ast.If) and not subject.decides(inner.test) and always_leaves(inner.body, (ast.Raise,)):
            check = statements(
                "if {test} and {setting}:\n    {body}", test=node.test, setting=inner.test, body=Moved(inner.body, {})
            )
            rest = Moved([node], {tuple(node.body): [Moved(inner.orelse, {}), Moved(node.body[1:], {})]})
            reason = "Tensor values decide whether this `raise` is reached."
            yield Edit(node, reason, [Replace(node, [check, rest])], prepares=[node.test])
