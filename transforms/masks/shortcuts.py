"""Recognises the arms that a traced model can do without."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.contracts import COMPILING, EAGER, TRACERS
from rewriter.analysis.effects import is_log_call
from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.syntax import is_constant, name_of
from rewriter.engine.code import expression
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import value_of


def is_guard(subject: Subject, node: ast.expr, answer: bool) -> bool:
    """Return whether `node` is the model's own test for a compiler, and gives `answer` under it."""
    value = subject.value(node)
    is_ours = any(subject.helper(inner) for inner in ast.walk(node))
    tracers, others = (value.true_under, value.false_under) if answer else (value.false_under, value.true_under)
    # Removing it leaves eager mode as it is only if it is certain to give the other answer there.
    return bool(tracers & COMPILING) and EAGER <= others and not is_ours and not subject.decides(node)


def matters(subject: Subject, node: Any) -> bool:
    """Return whether a test decides more than a shortcut, or whether to log."""
    if isinstance(node, ast.IfExp):
        return not any(is_constant(arm, None) for arm in (node.body, node.orelse))
    if isinstance(node, ast.If):
        arms = [arm for arm in (node.body, node.orelse) if arm]
        return not any(is_shortcut(subject, arm) for arm in arms) and not only_logs(subject, node, node.body)
    return True


def only_logs(subject: Subject, branch: ast.stmt, body: Sequence[ast.stmt]) -> bool:
    """Return whether `body`, a part of `branch`, does nothing but report, and prepare what it reports."""
    if not any(is_log_call(subject.facts, node) for node in in_scope(body)):
        return False
    if set(assigned_names(body)) & subject.live_after(branch):
        return False
    allowed = (ast.Expr, ast.Assign, ast.AugAssign, ast.If, ast.For, ast.Pass)
    if not all(isinstance(node, allowed) for node in in_scope(body) if isinstance(node, ast.stmt)):
        return False
    calls = [node.value for node in in_scope(body) if isinstance(node, ast.Expr)]
    effects = subject.effects(body)
    own = set(assigned_names(body))
    changes = [target for target in effects.mutated if ast.unparse(target) not in own]
    return all(is_log_call(subject.facts, call) for call in calls) and not (
        effects.stores or effects.called_stores or changes or effects.draws
    )


def is_shortcut(subject: Subject, body: Sequence[ast.stmt]) -> bool:
    """Return whether `body` only answers `None`, or answers whether some work can be skipped."""
    if not body:
        return False
    for statement in body:
        if isinstance(statement, ast.If):
            if not all(is_shortcut(subject, arm) for arm in (statement.body, statement.orelse) if arm):
                return False
        elif not isinstance(statement, (ast.Return, ast.Assign)) or not _gives_none_or_flag(subject, statement):
            return False
    return True


def _gives_none_or_flag(subject: Subject, statement: ast.Return | ast.Assign) -> bool:
    value = statement.value
    if value is None or is_constant(value, None):
        return True
    if isinstance(statement, ast.Assign):
        names = assigned_names(statement.targets)
        reads = [n for n in ast.walk(subject.node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
        uses = [read for read in reads if read.id in names]
        if not names or not all(isinstance(subject.parent(use), ast.Return) for use in uses):
            return False
    return isinstance(value, ast.Constant) and isinstance(value.value, bool) and callers_skip_work(subject)


def callers_skip_work(subject: Subject) -> bool:
    """Return whether every known caller uses this function's answer to pick `None` or a flag, and for nothing else."""
    for caller in subject.unit.callers:
        callees = caller.facts.callees if caller.facts else {}
        sites = [
            node
            for node, called in callees.items()
            if any(layer.source is subject.unit.source for callee in called for layer in callee.function.layers)
        ]
        assigned = [s for s in ast.walk(caller.source.node) if isinstance(s, ast.Assign) and s.value in sites]
        names = set(assigned_names(assigned))
        for branch in (node for node in ast.walk(caller.source.node) if isinstance(node, ast.If)):
            if any(node in sites or name_of(node) in names for node in ast.walk(branch.test)):
                if not any(isinstance(value_of(arm[-1]), ast.Constant) for arm in (branch.body, branch.orelse) if arm):
                    return False
    return True


def eager_only(subject: Subject, test: Any) -> Any:
    return expression("not {tracing} and {test}", tracing=subject.tracing, test=test)


def hides_values(subject: Subject, node: ast.AST) -> bool:
    """Return whether `node` holds a test of tensor values that a guard keeps from some tracer."""
    facts = subject.facts
    hidden = [inner for inner in ast.walk(node) if facts.excluded.get(inner, TRACERS) - subject.unit.excluded]
    return any(inner in facts.guarded_tests or inner in facts.tests for inner in hidden)
