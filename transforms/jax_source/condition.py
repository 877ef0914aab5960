from __future__ import annotations

import ast
import functools
from typing import Any

from rewriter.analysis.values import ARRAYS, Mark
from rewriter.engine.code import Moved, Replace, call, expression, statements
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.shapes import is_gentle
from rewriter.transforms.jax_source.spelling import Spelling

_SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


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
        spelling = Spelling(subject, part)
        if (code := _respelled(subject, part, spelling)) is not None:
            changes = [Replace(part, code), *spelling.changes]
            yield Edit(part, "Python asks for the truth of an array.", changes, prepares=[_holder(subject, part)])


def _holder(subject: JaxSubject, node: ast.AST) -> ast.AST:
    statement = subject.statement_of(node)
    return getattr(statement, "test", statement)


def _chained(op: ast.boolop, parts: list[Any]) -> Any:
    slots = {f"part{index}": part for index, part in enumerate(parts)}
    return expression((" and " if isinstance(op, ast.And) else " or ").join(f"{{{slot}}}" for slot in slots), **slots)


def _split(subject: JaxSubject, node: Any) -> Any:
    """`if a and b`, where only `b` is traced, as two nested branches."""
    test = node.test
    if not isinstance(test, ast.BoolOp) or not subject.decides(test):
        return None
    traced = [part for part in test.values if subject.decides(part)]
    if not traced or not (static := [part for part in test.values if part not in traced]):
        return None
    parts = {"static": _chained(test.op, static), "traced": _chained(test.op, traced)}
    is_and = isinstance(test.op, ast.And)
    if isinstance(node, ast.IfExp):
        inner = "({body} if {traced} else {orelse})"
        text = f"{inner} if {{static}} else {{orelse}}" if is_and else f"{{body}} if {{static}} else {inner}"
        return expression(text, body=node.body, orelse=node.orelse, **parts)
    otherwise = "\nelse:\n    {orelse}" * bool(node.orelse)
    arms = {"body": Moved(node.body, {}), "orelse": Moved(node.orelse, {})}
    if not is_and:
        return statements("if {static}:\n    {body}\nelif {traced}:\n    {body}" + otherwise, **arms, **parts)
    inner_if = statements("if {traced}:\n    {body}" + otherwise, **arms, **parts)
    return statements("if {static}:\n    {inner}" + otherwise, inner=inner_if, **arms, **parts)


def _as_statement(subject: JaxSubject, node: Any) -> Any:
    """In a module, a side that calls something may need statements above it."""
    statement = subject.parent(node)
    if not isinstance(node, ast.IfExp) or not isinstance(statement, (ast.Assign, ast.Return)):
        return None
    calls = [inner for side in (node.body, node.orelse) for inner in ast.walk(side) if isinstance(inner, ast.Call)]
    if (
        not subject.decides(node.test)
        or not subject.program.family_at(node)
        or all(subject.facts.external(c.func) for c in calls)
    ):
        return None
    body, orelse = (Moved([statement], {node: side}) for side in (node.body, node.orelse))
    return statements("if {test}:\n    {body}\nelse:\n    {orelse}", test=node.test, body=body, orelse=orelse)


def _respelled(subject: JaxSubject, node: Any, spelling: Spelling) -> Any:
    if isinstance(node, ast.UnaryOp):
        is_traced = isinstance(node.op, ast.Not) and subject.decides(node.operand)
        return call(spelling.name("jax.numpy.logical_not"), node.operand) if is_traced else None
    if isinstance(node, ast.Call):
        return _as_choice(subject, node) or (_unwrapped(subject, node) if _is_only_tested(subject, node) else None)
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
        if len(node.ops) < 2 or not all(type(op) in _SYMBOLS for op in node.ops):
            return None
        links = [
            expression(f"{{a}} {_SYMBOLS[type(op)]} {{b}}", a=operands[i], b=operands[i + 1])
            for i, op in enumerate(node.ops)
        ]
        is_traced = subject.decides(node) or any(subject.value(operand).may_be(ARRAYS) for operand in operands)
        return _chained(ast.And(), links) if is_traced else None
    traced = [part for part in node.values if subject.decides(part) or subject.value(part).only(ARRAYS)]
    if not any(map(subject.decides, node.values[:-1])):
        return None
    if not _is_only_tested(subject, node) and not all(_is_bool(subject, part) for part in node.values):
        return None
    name = spelling.name("jax.numpy.logical_and" if isinstance(node.op, ast.And) else "jax.numpy.logical_or")
    static = [part if _is_bool(subject, part) else call("bool", part) for part in node.values if part not in traced]
    combined = functools.reduce(lambda left, right: call(name, left, right), traced)  # type: ignore[arg-type, return-value]
    return _chained(node.op, [*static, combined])


def _as_choice(subject: JaxSubject, node: ast.Call) -> Any:
    """`max(a, b)` as Python defines it. `jnp.maximum` would split the gradient of a tie, and pass NaN on."""
    site = subject.facts.calls[node]
    symbol = {"builtins.max": ">", "builtins.min": "<"}.get(site.name)
    if not symbol or len(site.args) != 2 or site.keywords or site.open_ended:
        return None
    if not any(value.only(ARRAYS) for value in site.args) or not all(is_gentle(subject, arg) for arg in node.args):
        return None
    return expression(f"{{b}} if {{b}} {symbol} {{a}} else {{a}}", a=node.args[0], b=node.args[1])


def _unwrapped(subject: JaxSubject, node: ast.Call) -> Any:
    """The array in `bool(array)`, `float(array)` or `array.item()`."""
    site = subject.facts.calls[node]
    if site.name in ("builtins.float", "builtins.bool") and site.args and site.args[0].only(ARRAYS):
        is_compared = isinstance(subject.parent(node), ast.Compare)
        return None if is_compared and site.operation == "bool" else Moved(node.args[0], {})
    is_item = site.operation == "item" and not site.args and site.receiver and site.receiver.only(ARRAYS)
    return Moved(node.func.value, {}) if is_item else None  # type: ignore[attr-defined]


def _is_bool(subject: JaxSubject, node: ast.expr) -> bool:
    is_negation = isinstance(getattr(node, "op", None), ast.Not)
    return is_negation or isinstance(node, ast.Compare) or Mark.MASK in subject.value(node).marks


def _is_only_tested(subject: JaxSubject, node: ast.AST) -> bool:
    parent = subject.parent(node)
    if getattr(parent, "test", None) is node or isinstance(getattr(parent, "op", None), ast.Not):
        return True
    if isinstance(parent, ast.Call):
        return subject.facts.external(parent.func).startswith("jax.numpy.logical_")
    is_part = isinstance(parent, ast.BoolOp) or (isinstance(parent, ast.Compare) and isinstance(node, ast.Call))
    return is_part and _is_only_tested(subject, parent)
