from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import read_names
from rewriter.engine.code import Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import is_in_try
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.branches.logic import negated
from rewriter.transforms.checks.plain_check import plain_check
from rewriter.transforms.checks.raises import check_message, only_raises

REASON = "The check depends on tensor values."
NOTE = "Compiled and exported models reject the input with a RuntimeError. ONNX and jax drop the check."


@rule(
    Stage.GUARD,
    fixes=[
        Example('if x.max() > 100:\n    raise ValueError(f"{x.max()} is too large")\nreturn x + 1'),
        Example('if x.max() > 100:\n    raise ValueError("too large")\nreturn x + 1', target="export"),
        Example('assert not x.isnan().any(), "the input holds NaN"\nreturn x + 1'),
        Example(
            'if x.max() > 100:\n    fail("too large")\nreturn x + 1',
            outside="def fail(message):\n    raise ValueError(message)",
        ),
    ],
    leaves=[Example('if x.dim() != 2:\n    raise ValueError("expected a matrix")\nreturn x + 1')],
    refuses=[Example("try:\n    assert x.sum() > 0\nexcept AssertionError:\n    x = -x\nreturn x")],
)
def value_check(subject: Subject) -> Outcomes:
    """`assert` and `if ...: raise` on tensor values become assertions in the graph.

    Eager mode raises the same exception with the same message.
    """
    for node in subject.find(ast.If, ast.Assert):
        if not subject.decides(node.test):
            continue
        if isinstance(node, ast.Assert):
            must_hold, message = True, node.msg
        elif errors := _errors(subject, node.body):
            must_hold, message = False, errors[-1]
        elif errors := _errors(subject, node.orelse):
            must_hold, message = True, errors[-1]
        else:
            continue
        if is_in_try(subject, node):
            reason = f"{REASON} It stands in a `try`, and a graph cannot catch errors."
            yield Refusal(node, reason, "Use `if` and `else`.")
        else:
            text = check_message(message, node.test)
            change = plain_check(subject, node, must_hold, text) if subject.is_plain else None
            change = change or Replace(node.test, _checked(node.test, must_hold, text))
            yield Edit(node, REASON, [change], NOTE, prepares=[node.test])


def _errors(subject: Subject, arm: list[ast.stmt]) -> list[Any]:
    """Return the exceptions that `arm` raises, or the call that does so, if it always ends in an error."""
    if only_raises(arm):
        return [jump.exc for jump in exits_in(arm, ast.Raise)]
    if not arm or not isinstance(arm[-1], ast.Expr) or exits_in(arm, ast.Return, ast.Break, ast.Continue):
        return []
    called = [unit for _, unit in callee_units(subject.program, subject.facts, arm[-1].value)]
    # An abstract method raises too. Only a live model shows that no subclass has replaced it.
    is_abstract = any("NotImplementedError" in read_names(unit.source.node.body) for unit in called)
    is_function = isinstance(arm[-1].value, ast.Call) and isinstance(arm[-1].value.func, ast.Name)
    is_known = subject.program.resolver.is_live or is_function or not is_abstract
    return [arm[-1].value] if is_known and called and all(only_raises(u.source.node.body) for u in called) else []


def _checked(test: ast.expr, must_hold: bool, message: Any) -> Any:
    if operand := negated(test):
        return expression("not {inner}", inner=_checked(operand, not must_hold, message))
    return call("{rt}.emulated_assert_true" if must_hold else "{rt}.emulated_assert_false", test, message)
