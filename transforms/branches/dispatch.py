"""Chooses the runtime helper that runs one arm of a branch."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.effects import Effects
from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import Kind
from rewriter.engine.code import call
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Operands, draws_keyword, variables_at
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of, is_layer_drop
from rewriter.transforms.branches.plain_numbers import guards_on_unbacked_size
from rewriter.transforms.branches.results import are_plain_tensors


def dispatch(
    subject: Subject, node: ast.If | ast.IfExp, arms: list[Any], operands: Operands, effects: Effects, pairs: Sequence
) -> Any:
    """Return the call that runs one of the arms."""
    if subject.is_plain and (test := _tensor_test(subject, node, effects, pairs)) is not None:
        helper = "{rt}.tensor_where" if effects.may_run_needlessly else "{rt}.tensor_cond"
        return call(helper, test, *arms, *operands.passed())
    arguments = [node.test, *arms, *operands.passed()]
    if effects.may_run_needlessly:
        return call("{rt}.where", *arguments, mutates=operands.mutates_keyword())
    is_even = are_plain_tensors(pairs) and all(subject.value(target).only(Kind.TENSOR) for target in effects.mutated)
    draws = draws_keyword(subject, node, effects)
    mutates, is_in_loop = operands.mutates_keyword(), isinstance(subject.parent(node), ast.For)
    void = "True" if mutates is not None and is_even and is_in_loop and not pairs else None
    return call("{rt}.cond", *arguments, mutates=mutates, uneven=None if is_even else "True", draws=draws, void=void)


def _tensor_test(subject: Subject, node: ast.If | ast.IfExp, effects: Effects, pairs: Sequence) -> Any:
    """Return the test for a helper that takes tensors alone, or `None` where the arms or the test need more."""
    values = [value for pair in pairs for side in pair for value in side.items or [side]]
    is_static = subject.is_torch_only or not any(subject.value(n).may_be(Kind.RAGGED) for n in ast.walk(node))
    if not values or not all(value.only(Kind.TENSOR | Kind.INPUT) for value in values) or not is_static:
        return None
    if effects.draws or effects.writes or is_layer_drop(node.test) or subject.options.target == "fx":
        return None
    arms = [*node.body, *node.orelse] if isinstance(node, ast.If) else [node.body, node.orelse]
    variables = variables_at(subject, node)
    has_number = any(variables[name].holds(Kind.HOST) for name in read_names(arms) if name in variables)
    if has_number or guards_on_unbacked_size(subject, node, arms):
        return None
    try:
        condition = condition_of(subject, [node.test])
    except NoPlainForm:
        return None
    return condition.code if condition.is_tensor else condition.as_tensor()


def is_free_to_evaluate(subject: Subject, node: ast.expr) -> bool:
    """Return whether evaluating `node` on the side that is not taken is free, and cannot raise."""
    value = subject.value(node)
    if isinstance(node, ast.Attribute):
        owner = node.value
        return isinstance(owner, ast.Name) and subject.value(owner).only(Kind.STATIC) and value.only(Kind.TENSOR)
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not value.may_be(Kind.UNBOUND))
