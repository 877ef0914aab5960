from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import Kind
from rewriter.engine.code import expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.traced_forms import in_place_of

_BEATS = {"builtins.max": ">", "builtins.min": "<"}


@rule(
    Stage.LOWER,
    attempt="plain",
    instead_of=("host-value",),
    fixes=[
        Example("scale = min(max(x.mean(), 0.25), 0.5)\nreturn x * scale"),
        Example("low, high = x.min().abs(), x.max()\nreturn x / max(low, high)"),
    ],
    leaves=[Example("return x * max(x.shape[0], 2)"), Example("return x * max(x.argmax(), 0.5)")],
)
def builtin_extreme(subject: Subject) -> Outcomes:
    """Trace Python's `max` and `min` of two values, one of them a tensor, as `clamp` or `torch.where`.

    Like Python, the traced form keeps the first value on a tie and on NaN.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        if (traced := _traced(subject, node)) is not None and _traced(subject, subject.parent(node)) is None:
            reason = f"`{ast.unparse(node.func)}` asks Python to compare tensor values."
            yield Edit(node, reason, [in_place_of(subject, node, traced, subject.tracing)])


def _traced(subject: Subject, node: ast.AST) -> Any:
    """Return the tensor form of a call of `max` or `min`, or `None` if it has no exact one."""
    match node:
        case ast.Call(func=func, args=[first, second], keywords=[]) if subject.facts.external(func) in _BEATS:
            beats, traits = _BEATS[subject.facts.external(func)], subject.traits
        case _:
            return None
    if _is_tensor(subject, first) and traits.is_static(second) and _keeps_dtype(subject, first, second):
        template = "{tensor}.clamp(min={bound})" if beats == ">" else "{tensor}.clamp(max={bound})"
        return expression(template, tensor=_traced(subject, first) or first, bound=second)
    if not any(_is_tensor(subject, side) for side in (first, second)) or subject.effects([first, second]).draws:
        return None
    if traits.is_static(first):
        is_exact = _is_tensor(subject, second) and _keeps_dtype(subject, second, first)
    else:
        categories = {_category(subject, side) for side in (first, second)} - {None}
        is_exact = _is_tensor(subject, first) and _is_tensor(subject, second) and len(categories) < 2
    if not is_exact or len(ast.unparse(node)) > 60:
        return None
    return expression(f"torch.where({{b}} {beats} {{a}}, {{b}}, {{a}})", a=first, b=second)


def _is_tensor(subject: Subject, node: ast.expr) -> bool:
    return _traced(subject, node) is not None if _is_extreme(subject, node) else subject.value(node).only(Kind.TENSOR)


def _is_extreme(subject: Subject, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and subject.facts.external(node.func) in _BEATS


def _category(subject: Subject, node: ast.expr) -> str | None:
    if isinstance(node, ast.Call) and _is_extreme(subject, node):
        return next((_category(subject, side) for side in node.args if _is_tensor(subject, side)), None)
    return subject.traits.category(node)


def _keeps_dtype(subject: Subject, tensor: ast.expr, number: ast.expr) -> bool:
    """Return whether the bound leaves the dtype as it is. A float would make an integer tensor floating.

    With no sign of integers, a float bound implies floats.
    """
    return _category(subject, tensor) in ("float", None) or subject.traits.category(number) == "int"
