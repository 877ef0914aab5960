from __future__ import annotations

import ast
import functools
from typing import Any

from rewriter.analysis.values import ARRAYS, Mark
from rewriter.engine.code import Moved, Replace, call, expression
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.logic import is_tested, joined, negated, unchained
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.imports import Imports
from rewriter.transforms.jax_source.shapes import may_run_anyway
from rewriter.transforms.traced_forms import if_chain, if_else


@jax_rule(
    Stage.NORMALISE,
    fixes=[
        JaxExample("if x.mean() > 0 and not jnp.isnan(x).any():\n    x = x + 1\nreturn x"),
        JaxExample("if -1 < x.mean().item() < 1:\n    x = x * 2\nreturn x"),
        JaxExample("return x / max(jnp.abs(x).sum(), 1.0)"),
        JaxExample("if x.ndim == 2 and x[0, 0] > 0:\n    x = -x\nreturn x"),
    ],
    leaves=[JaxExample("return x if x.ndim == 2 and not x.shape[0] else -x")],
)
def jax_condition(subject: JaxSubject) -> Outcomes:
    """`and`, `or`, `not`, chained comparisons, `max`, `min` and a tested `.item()` become array operations.

    The parts of a condition that no array decides stay a Python `if`, so that they still guard the code behind them.
    """
    for node in subject.find(ast.If, ast.IfExp):
        if (code := _split(subject, node) or _as_statement(subject, node)) is not None:
            target = node if isinstance(node, ast.If) or code.is_expression else subject.statement_of(node)
            yield Edit(node, "The branch depends on array values.", [Replace(target, code)], prepares=[node.test])
            return
    for part in subject.find(ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Call):
        imports = Imports(subject, part)
        if (code := _as_array_operation(subject, part, imports)) is not None:
            changes = [Replace(part, code), *imports.changes]
            yield Edit(part, "Python asks for the truth of an array.", changes, prepares=[_holder(subject, part)])


def _holder(subject: JaxSubject, node: ast.AST) -> ast.AST:
    statement = subject.statement_of(node)
    return statement.test if isinstance(statement, (ast.If, ast.While, ast.Assert)) else statement


def _split(subject: JaxSubject, node: Any) -> Any:
    """Write `if a and b`, where only `b` is traced, as two nested branches."""
    test = node.test
    if not isinstance(test, ast.BoolOp) or not subject.decides(test):
        return None
    traced = [part for part in test.values if subject.decides(part)]
    if not traced or not (static := [part for part in test.values if part not in traced]):
        return None
    parts = {"static": joined(test.op, static), "traced": joined(test.op, traced)}
    is_and = isinstance(test.op, ast.And)
    if isinstance(node, ast.IfExp):
        inner = "({body} if {traced} else {orelse})"
        text = f"{inner} if {{static}} else {{orelse}}" if is_and else f"{{body}} if {{static}} else {inner}"
        return expression(text, body=node.body, orelse=node.orelse, **parts)
    body, orelse = Moved(node.body, {}), Moved(node.orelse, {})
    if is_and:
        return if_else(parts["static"], if_else(parts["traced"], body, orelse), orelse)
    arms = [(parts["static"], body), (parts["traced"], body)]
    return if_chain([*arms, (None, orelse)] if node.orelse else arms)


def _as_statement(subject: JaxSubject, node: Any) -> Any:
    """Write a conditional expression in a module as an `if`, since a side that calls may need statements above it."""
    statement = subject.parent(node)
    if not isinstance(node, ast.IfExp) or not isinstance(statement, (ast.Assign, ast.Return)):
        return None
    calls = [inner for side in (node.body, node.orelse) for inner in ast.walk(side) if isinstance(inner, ast.Call)]
    calls_own_code = not all(subject.facts.external(inner.func) for inner in calls)
    if not (calls_own_code and subject.decides(node.test) and subject.program.family_at(node)):
        return None
    body, orelse = (Moved([statement], {node: side}) for side in (node.body, node.orelse))
    return if_else(node.test, body, orelse)


def _as_array_operation(subject: JaxSubject, node: Any, imports: Imports) -> Any:
    if isinstance(node, ast.UnaryOp):
        is_traced = isinstance(node.op, ast.Not) and subject.decides(node.operand)
        return call(imports.name("jax.numpy.logical_not"), node.operand) if is_traced else None
    if isinstance(node, ast.Call):
        return _as_choice(subject, node) or (_unwrapped(subject, node) if _is_only_tested(subject, node) else None)
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
        is_traced = subject.decides(node) or any(subject.value(operand).may_be(ARRAYS) for operand in operands)
        return unchained(node) if is_traced and len(node.ops) > 1 else None
    traced = [part for part in node.values if subject.decides(part) or subject.value(part).only(ARRAYS)]
    if not any(map(subject.decides, node.values[:-1])):
        return None
    if not _is_only_tested(subject, node) and not all(_is_bool(subject, part) for part in node.values):
        return None
    name = imports.name("jax.numpy.logical_and" if isinstance(node.op, ast.And) else "jax.numpy.logical_or")
    static = [part if _is_bool(subject, part) else call("bool", part) for part in node.values if part not in traced]
    combined = functools.reduce(lambda left, right: call(name, left, right), traced)  # type: ignore[arg-type, return-value]
    return joined(node.op, [*static, combined])


def _as_choice(subject: JaxSubject, node: ast.Call) -> Any:
    """Write `max(a, b)` as Python defines it. `jnp.maximum` would split the gradient of a tie, and pass NaN on."""
    site = subject.facts.calls[node]
    symbol = {"builtins.max": ">", "builtins.min": "<"}.get(site.name)
    if not symbol or len(site.args) != 2 or site.keywords or site.open_ended:
        return None
    if not any(value.only(ARRAYS) for value in site.args) or not all(
        may_run_anyway(subject, arg) for arg in node.args
    ):
        return None
    return expression(f"{{b}} if {{b}} {symbol} {{a}} else {{a}}", a=node.args[0], b=node.args[1])


def _unwrapped(subject: JaxSubject, node: ast.Call) -> Any:
    """Return the array in `bool(array)`, `float(array)` or `array.item()`."""
    site = subject.facts.calls[node]
    if site.name in ("builtins.float", "builtins.bool") and site.args and site.args[0].only(ARRAYS):
        is_compared = isinstance(subject.parent(node), ast.Compare)
        return None if is_compared and site.operation == "bool" else Moved(node.args[0], {})
    is_item = site.operation == "item" and not site.args and site.receiver and site.receiver.only(ARRAYS)
    return Moved(node.func.value, {}) if is_item else None  # type: ignore[attr-defined]


def _is_bool(subject: JaxSubject, node: ast.expr) -> bool:
    return bool(negated(node)) or isinstance(node, ast.Compare) or Mark.MASK in subject.value(node).marks


def _is_only_tested(subject: JaxSubject, node: ast.AST) -> bool:
    """Return whether only the truth of `node` counts, or for a call, that of a comparison with it."""
    parent = subject.parent(node)
    if isinstance(parent, ast.Call):
        return subject.facts.external(parent.func).startswith("jax.numpy.logical_")
    is_part = isinstance(parent, ast.BoolOp) or (isinstance(parent, ast.Compare) and isinstance(node, ast.Call))
    return is_tested(subject, node) or (is_part and _is_only_tested(subject, parent))
