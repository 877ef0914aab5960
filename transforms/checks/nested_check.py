from __future__ import annotations

import ast
import itertools
from typing import Any

from rewriter.analysis.liveness import Liveness, always_leaves, assigned_names, read_names
from rewriter.engine.code import Moved, Replace, expression, statements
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
    """A `raise` under a Python condition, inside a branch on tensor values, moves in front of that branch as a check.

    Left inside, it would be raised while tracing, whatever the values are.
    """
    for node in subject.find(ast.If):
        if not subject.decides(node.test) or assigned_names([node.test]) or not _is_pure(subject, node.test):
            continue
        prelude = list(itertools.takewhile(lambda s: isinstance(s, ast.Assign) and _is_pure(subject, s), node.body))
        inner, following = next(iter(node.body[len(prelude) :]), None), node.body[len(prelude) + 1 :]
        if not isinstance(inner, ast.If) or subject.decides(inner.test):
            continue
        if set(assigned_names(prelude)) & set(read_names([inner.test])):
            continue
        if always_leaves(inner.body, (ast.Raise,)):
            setting, raising, other = expression("{test}", test=inner.test), inner.body, inner.orelse
        elif always_leaves(inner.orelse, (ast.Raise,)):
            setting, raising, other = expression("not {test}", test=inner.test), inner.orelse, inner.body
        else:
            continue
        template = "if {test} and {setting}:\n    {body}"
        check = statements(template, test=node.test, setting=setting, body=[Moved(prelude, {}), Moved(raising, {})])
        needed = Liveness([*other, *following], subject.live_after(node)).at_start
        kept = [prelude if needed.intersection(assigned_names(prelude)) else [], other, following]
        body: list[Any] = [Moved(block, {}) for block in kept if block] or [statements("pass")]
        reason = "Tensor values decide whether this `raise` is reached."
        remainder = Moved([node], {tuple(node.body): body})
        yield Edit(node, reason, [Replace(node, [check, remainder])], prepares=[node.test])


def _is_pure(subject: Subject, node: ast.AST) -> bool:
    effects = subject.effects([node])
    return not (effects.draws or effects.writes)
