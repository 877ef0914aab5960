from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import DATA
from rewriter.engine.code import Moved, Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import joined
from rewriter.transforms.masks.shortcuts import callers_skip_work, hides_values, is_guard, matters

REASON = "A tracer takes a fixed answer here, where eager mode asks tensor values, and so computes something else."
SHIFT = "\nif low:\n    x = x + 1\nreturn x"


@rule(
    Stage.GUARD,
    fixes=[
        Example("low = not torch.compiler.is_compiling() and x.min() < 0" + SHIFT),
        Example("low = False if torch.compiler.is_compiling() else x.min() < 0" + SHIFT),
        Example("if torch.compiler.is_compiling():\n    low = False\nelse:\n    low = bool(x.min() < 0)" + SHIFT),
        Example("low = False\nif not torch.compiler.is_compiling():\n    low = x.min() < 0" + SHIFT),
    ],
    leaves=[Example("low = not torch.compiler.is_compiling() and x.shape[0] > 100" + SHIFT)],
)
def diverging_value(subject: Subject) -> Outcomes:
    """A flag that is computed from tensor values in eager mode, but fixed under a tracer, is computed there too.

    It is left alone where it only picks a shortcut, or decides whether to log.
    """
    for node in subject.find(ast.Assign, ast.Return, ast.If):
        if isinstance(node, ast.If):
            change, names = _unguarded_block(subject, node)
        else:
            change, names = _unguarded_value(subject, node.value), assigned_names([node])
        if change is None:
            continue
        users = list(_deciding_users(subject, node, set(names)))
        if users or (isinstance(node, ast.Return) and not callers_skip_work(subject)):
            yield Edit(node, REASON, [change], prepares=[node, *users])


def _unguarded_value(subject: Subject, value: ast.expr | None) -> Replace | None:
    if isinstance(value, ast.BoolOp):
        is_or = isinstance(value.op, ast.Or)
        kept = [part for part in value.values if not is_guard(subject, part, is_or) or _asks_values(subject, part)]
        if len(kept) < len(value.values) and any(_asks_values(subject, part) for part in kept):
            return Replace(value, joined(value.op, kept))
    elif isinstance(value, ast.IfExp):
        for answer, traced, eager in ((True, value.body, value.orelse), (False, value.orelse, value.body)):
            if _only_guards(subject, value.test, answer) and _is_number(traced) and _asks_values(subject, eager):
                return Replace(value, Moved(eager, {}))
    return None


def _unguarded_block(subject: Subject, node: ast.If) -> tuple[Replace | None, list[str]]:
    for answer, traced, eager in ((True, node.body, node.orelse), (False, node.orelse, node.body)):
        is_fixed = all(isinstance(statement, ast.Assign) and _is_number(statement.value) for statement in traced)
        if is_fixed and _only_guards(subject, node.test, answer):
            asking = [s for s in eager if isinstance(s, ast.Assign) and _asks_values(subject, s.value)]
            if names := [name for name in assigned_names(asking) if name in subject.live_after(node)]:
                return Replace(node, Moved(eager, {})), names
    return None, []


def _only_guards(subject: Subject, test: ast.expr, answer: bool) -> bool:
    return is_guard(subject, test, answer) and not hides_values(subject, test)


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, (int, float))


def _asks_values(subject: Subject, node: ast.expr) -> bool:
    is_hidden = "compile" in subject.facts.excluded.get(node, frozenset()) - subject.unit.excluded
    return is_hidden and (subject.value(node).may_be(DATA) or hides_values(subject, node))


def _deciding_users(subject: Subject, after: ast.stmt, names: set[str]) -> Iterator[ast.AST]:
    """Yield the later code whose result, and not only its speed, depends on one of `names`."""
    for node in subject.find(ast.If, ast.IfExp, ast.While, ast.Assert, ast.Return):
        if node.lineno <= (after.end_lineno or after.lineno):
            continue
        if not isinstance(node, ast.Return):
            if names.intersection(read_names([node.test])) and matters(subject, node):
                yield node
        elif name_of(node.value) in names and not callers_skip_work(subject):
            yield node
