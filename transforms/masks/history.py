"""Finds what runs before and after a statement, in any analysed function, and what last changed a variable."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.effects import callee_units, effects_of
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import Liveness, assigned_names
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.values import UNKNOWN, Value
from rewriter.sources.module import blocks_of, parents_in


@dataclasses.dataclass(eq=False)
class Scope:
    """One version of a function: the edited one for the function that a rule looks at, else the original."""

    program: Program
    unit: Unit
    facts: Facts
    _mutated: dict[ast.stmt, frozenset[Any]] = dataclasses.field(default_factory=dict)

    @property
    def node(self) -> ast.FunctionDef:
        return self.facts.function

    @property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return parents_in(self.node)

    @functools.cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.node.body)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return node if isinstance(node, ast.stmt) else self.statement_of(self.parents[node])

    def value_before(self, name: str, statement: ast.stmt) -> Value:
        return self.facts.before.get(statement, {}).get(name, UNKNOWN)

    def calls_to(self, unit: Unit) -> list[ast.AST]:
        program, facts = self.program, self.facts
        return [site for site in facts.callees if any(u is unit for _, u in callee_units(program, facts, site))]

    def around(self, statement: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Return the statements of the same block, before and after `statement`."""
        parent = self.parents[statement]
        block = next(block for block in blocks_of(parent) if statement in block)
        return block[: block.index(statement)], block[block.index(statement) + 1 :]

    def earlier(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        """Yield the statements that may have run before, latest first. A loop or a `try` around it counts as one."""
        while statement is not self.node:
            yield from reversed(self.around(statement)[0])
            statement = self.statement_of(self.parents[statement])
            is_plain_if = isinstance(statement, ast.If) and not assigned_names([statement.test])
            if not is_plain_if and statement is not self.node:
                yield statement

    def later(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """Return the statements from there to the end of the function, or `None` inside anything but `if`."""
        parent, rest = self.parents[statement], self.around(statement)[1]
        if parent is self.node:
            return rest
        outer = self.later(parent) if isinstance(parent, ast.If) else None
        return None if outer is None else rest + outer

    def mutated_by(self, statement: ast.stmt) -> frozenset[Any]:
        """Return the storage that a statement changes in place."""
        if statement not in self._mutated:
            targets = effects_of(self.program, self.facts, [statement]).mutated
            self._mutated[statement] = frozenset().union(*(self.facts.value(target).storage for target in targets))
        return self._mutated[statement]

    def last_change(self, name: str, statement: ast.stmt) -> ast.stmt | None:
        """Return the latest statement before `statement` that may bind the variable, or change its tensor."""
        storage = self.value_before(name, statement).storage
        for other in self.earlier(statement):
            if name in assigned_names([other]) or (storage and storage & self.mutated_by(other)):
                return other
        return None

    def definition(self, name: str, statement: ast.stmt) -> ast.Assign | None:
        """Return the plain assignment that gave the variable the value which it has at `statement`."""
        match change := self.last_change(name, statement):
            case ast.Assign(targets=[ast.Name(id=target)]) if target == name:
                return change
        return None

    def stated_shapes(self, name: str, history: list[ast.stmt]) -> list[list[ast.expr]] | None:
        """Return the sizes that a `view` or an `assert` last gave it, on each path. `history` is latest first."""
        for index, statement in enumerate(history):
            match statement:
                case ast.Assert(test=ast.Compare(left, [ast.Eq()], [ast.Tuple(sizes)])):
                    if ast.unparse(left) in (f"{name}.size()", f"{name}.shape"):
                        return [sizes]
                case _ if name not in assigned_names([statement]):
                    pass
                case ast.Assign([ast.Name()], ast.Call(ast.Attribute(attr="view" | "reshape"), sizes, [])):
                    return [sizes]
                case ast.If(body=body, orelse=orelse):
                    older = history[index + 1 :]
                    first, second = (self.stated_shapes(name, arm[::-1] + older) for arm in (body, orelse))
                    return first + second if first and second else None
                case _:
                    return None
        return None
