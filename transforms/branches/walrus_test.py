from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import assigned_names
from rewriter.engine.code import Moved, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import negated
from rewriter.transforms.traced_forms import if_else

REASON = "A test of tensor values also assigns a variable."


@rule(
    Stage.GUARD,
    fixes=[
        Example("if x.sum() > 0 and (peak := x.max()) > 1:\n    x = x / peak\nreturn x"),
        Example("if x.sum() < 0 or not (peak := x.max()) > 1:\n    return x\nreturn x / peak"),
        Example("while (peak := x.abs().max()) > 1:\n    x = x / 2\nreturn x + peak"),
    ],
    leaves=[Example("if x.dim() > 1 and (rows := len(x)) > 1:\n    x = x / rows\nreturn x")],
)
def walrus_test(subject: Subject) -> Outcomes:
    """A `:=` in a test of tensor values moves into a statement of its own, so that its variable stays visible.

    This concerns the test of a `while`, and later operands of `and` and `or`. Their lowered forms are functions.
    """
    for node in subject.find(ast.If, ast.While):
        if not subject.decides(node.test) or not assigned_names([node.test]):
            continue
        if isinstance(node, ast.While) and not node.orelse:
            template = "while True:\n    if not {test}:\n        break\n    {body}"
            code: Any = statements(template, test=node.test, body=Moved(node.body, {}))
        elif isinstance(node, ast.If) and _binds_late(subject, node.test):
            flag = subject.fresh("met")
            code = [*_into_flag(node.test, flag), if_else(flag, Moved(node.body, {}), Moved(node.orelse, {}))]
        else:
            continue
        yield Edit(node, REASON, [Replace(node, code)], prepares=[node.test])


def _binds_late(subject: Subject, test: ast.expr) -> bool:
    """Return whether tensor values decide that a `:=` in `test` runs."""
    if operand := negated(test):
        return _binds_late(subject, operand)
    parts = test.values if isinstance(test, ast.BoolOp) else []
    return any(
        _binds_late(subject, part) or (subject.decides(part) and assigned_names(parts[index + 1 :]))
        for index, part in enumerate(parts)
    )


def _into_flag(test: ast.expr, flag: str, holds: bool = True) -> list[Any]:
    """Return statements that set `flag` to `holds` where `test` is true, and to the opposite elsewhere."""
    if operand := negated(test):
        return _into_flag(operand, flag, not holds)
    if not isinstance(test, ast.BoolOp) or not assigned_names([test]):
        template = "{flag} = {yes} if {test} else {no}"
        return [statements(template, flag=flag, test=test, yes=str(holds), no=str(not holds))]
    goes_on = "if {flag}:" if isinstance(test.op, ast.And) == holds else "if not {flag}:"
    code = _into_flag(test.values[0], flag, holds)
    for part in test.values[1:]:
        code.append(statements(goes_on + "\n    {body}", flag=flag, body=_into_flag(part, flag, holds)))
    return code
