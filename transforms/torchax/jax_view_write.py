from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.libraries import is_in_place
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.torchax.gaps import BLOCKS, VIEW_METHODS, WRITES_TO_SLICES

_REASON = "torchax loses a write through a view, with no error."


@rule(
    Stage.RESPELL,
    BLOCKS,
    fixes=[
        Example("y = x * 2\ny[0].zero_()\nreturn y"),
        Example("y = x * 2\ny.view(-1)[3] = 0\nreturn y"),
    ],
    leaves=[Example("y = x * 2\ny[0].add_(1)\ny[1][2] = 0\nreturn y")],
    refuses=[Example("y = x * 2\nflat = y.view(-1)\nflat[3] = 0\nreturn y")],
)
def jax_view_write(subject: Subject) -> Outcomes:
    """Under jax, carry a write through a view over to the tensor that it is a view of.

    `rt.through` gives back the tensor, except under jax. A view that is kept in a variable is reported.
    """
    views: dict[str, ast.expr] = {}
    for statement in subject.find(ast.Expr, ast.Assign, ast.AugAssign, guarded=True):
        if "jax" in subject.facts.excluded[statement]:
            continue
        target, method = _written(subject, statement)
        base, steps = _chain(target)
        if steps and _is_tensor(subject, base) and not isinstance(statement, ast.AugAssign):
            if set(steps) != {"[]"} or method not in WRITES_TO_SLICES:
                yield Edit(statement, _REASON, [Replace(base, call("{rt}.through", base))])
        elif getattr(base, "id", "") in views and ast.unparse(views[base.id]) in subject.live_after(statement):
            yield Refusal(statement, _REASON, "Take the view in the statement that writes, or assign the result.")
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            name, (source, taken) = statement.targets[0].id, _chain(statement.value)
            views = {view: of for view, of in views.items() if name not in (view, ast.unparse(of))}
            if set(taken) - {"[]"} and _is_tensor(subject, source) and ast.unparse(source) != name:
                views[name] = source


def _written(subject: Subject, statement: ast.stmt) -> tuple[Any, str]:
    """What the statement changes in place, and by which method."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, method)) as node) if node in subject.facts.calls:
            return (target, method) if is_in_place(subject.facts.calls[node].operation) else (None, "")
        case ast.Assign([ast.Subscript(target)]) | ast.AugAssign(ast.Subscript(target) | (ast.Name() as target)):
            return target, "[]"
    return None, ""


def _chain(node: Any) -> tuple[Any, list[str]]:
    """The tensor that `node` is a view of, and the steps from there."""
    match node:
        case ast.Subscript(inner):
            step = "[]"
        case ast.Call(ast.Attribute(inner, step)) if step in VIEW_METHODS:
            pass
        case _:
            return node, []
    base, steps = _chain(inner)
    return base, [*steps, step]


def _is_tensor(subject: Subject, node: Any) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute)) and subject.value(node).may_be(ARRAYS | Kind.INPUT)
