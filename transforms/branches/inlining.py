"""Writes a short arm as one expression for each of its results, so that it fits a lambda or `torch.where`."""

from __future__ import annotations

import ast
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.effects import is_log_call
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Moved, expression
from rewriter.engine.subject import Subject

MAX_LENGTH = 110
_SCOPES = (ast.Lambda, ast.comprehension, ast.NamedExpr)


@dataclasses.dataclass(frozen=True)
class Inlined:
    code: Any
    node: ast.expr | None
    """The expression that gives the value last. `None` for a variable that the arm leaves as it is."""
    length: int
    is_branch: bool = False
    """Whether it is a conditional expression on tensor values, which a later round lowers."""


def inlined(subject: Subject, arm: Sequence[ast.stmt], results: Sequence[str]) -> list[Inlined] | None:
    """Return the values of the variables `results` after `arm`, or else what it returns. `None` if it is too long."""
    found = _Inliner(subject).run(arm, results)
    return found if found is not None and sum(value.length for value in found) <= MAX_LENGTH else None


def only_logs_eagerly(subject: Subject, statement: ast.stmt) -> bool:
    """Return whether a traced arm can leave the statement out."""
    match statement:
        case ast.Expr(value=value):
            return is_log_call(subject.facts, value) and not subject.effects([value]).writes
        case ast.If(test=test, body=body, orelse=[]):
            is_eager = subject.options.tracers <= subject.value(test).false_under
            return is_eager and all(only_logs_eagerly(subject, inner) for inner in body)
    return isinstance(statement, ast.Pass)


class _Inliner:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.values: dict[str, Inlined] = {}
        self.uses: collections.Counter[ast.expr | None] = collections.Counter()
        self.assigned: list[ast.expr] = []

    def run(self, arm: Sequence[ast.stmt], results: Sequence[str]) -> list[Inlined] | None:
        statements = [statement for statement in arm if not only_logs_eagerly(self.subject, statement)]
        match statements:
            case [ast.If() as inner] if self.subject.decides(inner.test):
                return self._chain(inner, results)
        if len(statements) > 1 and (self.subject.effects(statements).draws or _has_scopes(statements)):
            return None
        found = None
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self.values[name] = self._expression(value)
                    self.assigned.append(value)
                case ast.Return(value=ast.expr() as value) if not assigned_names([value]):
                    items = value.elts if isinstance(value, ast.Tuple) else [value]
                    found = [self._expression(item) for item in items]
                case _:
                    return None
        found = found or [self._variable(name) for name in results]
        return found if all(map(self._is_computed_once, self.assigned)) else None

    def _chain(self, node: ast.If, results: Sequence[str]) -> list[Inlined] | None:
        """Write an `elif` with one result as a conditional expression."""
        match inlined(self.subject, node.body, results), inlined(self.subject, node.orelse, results):
            case [first], [second] if not assigned_names([node.test]):
                code = expression("{a} if {test} else {b}", a=first.code, test=node.test, b=second.code)
                return [Inlined(code, first.node or second.node, max(first.length, second.length), is_branch=True)]
        return None

    def _variable(self, name: str) -> Inlined:
        value = self.values.get(name, Inlined(name, None, len(name)))
        self.uses[value.node] += 1
        return value

    def _expression(self, node: ast.expr) -> Inlined:
        names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name) and inner.id in self.values]
        parts = {name: self._variable(name.id) for name in names}
        length = len(ast.unparse(node)) + sum(part.length - len(name.id) for name, part in parts.items())
        is_branch = isinstance(node, ast.IfExp) and self.subject.decides(node.test)
        return Inlined(Moved(node, {name: part.code for name, part in parts.items()}), node, length, is_branch)

    def _is_computed_once(self, value: ast.expr) -> bool:
        """Return whether inlining neither drops nor repeats `value`. Work without tensors may be repeated."""
        is_free = not self.subject.value(value).holds(DATA | Kind.INPUT) and not self.subject.effects([value]).risky
        return self.uses[value] == 1 or (self.uses[value] > 1 and is_free)


def _has_scopes(statements: Sequence[ast.stmt]) -> bool:
    return any(isinstance(node, _SCOPES) for statement in statements for node in ast.walk(statement))
