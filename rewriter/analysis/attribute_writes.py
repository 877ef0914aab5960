"""Records writes to attributes, and tells those that build on the attribute's old value."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import helpers
from rewriter.analysis.expressions import Evaluator
from rewriter.analysis.facts import Facts, Store
from rewriter.analysis.references import Instance
from rewriter.analysis.syntax import attribute_of, is_constant, is_name
from rewriter.analysis.values import DATA, NUMBERS, SHAPE, STATIC, Kind, Value, join


class WriteEvaluator(Evaluator):
    statement: ast.stmt
    branches: tuple[ast.If, ...] = ()
    """The `if` statements around `statement`."""

    def store(self, node: ast.AST, owner_node: ast.expr, name: str, value: Value) -> None:
        """Record that `node` writes `value` to an attribute, in the facts and in the program."""
        store = Store(node, owner_node, name, value, self.path.decided, self._accumulates(node, name, value))
        earlier = self.facts.stores.get((node, name))
        self.facts.stores[node, name] = (
            dataclasses.replace(store, value=join(earlier.value, value)) if earlier else store
        )
        for target in self.facts.value(owner_node).references:
            if isinstance(target, Instance):
                self.program.store(self.unit, target, store)

    def _accumulates(self, node: ast.AST, name: str, value: Value) -> bool:
        if self._reads_old_value(name) and (self.program.is_constructing or not _is_capacity(self.facts, node, name)):
            return True
        if value.constants in ({True}, {False}) and self._marks_first_call(name):
            return True
        return value.only(NUMBERS | Kind.HOST) and self._replaces_operand(name)

    def _reads_old_value(self, name: str) -> bool:
        """Return whether the statement is an augmented assignment, or reads an attribute of that name."""
        for node in ast.walk(self.statement):
            match node:
                case ast.Attribute(ctx=ast.Load()) if self.attribute_name(node) == name:
                    return True
                case ast.Call(function, arguments) if self.facts.external(function) == "builtins.getattr":
                    if any(is_constant(argument, name) for argument in arguments):
                        return True
        return isinstance(self.statement, ast.AugAssign)

    def _replaces_operand(self, name: str) -> bool:
        """Return whether every call overwrites the attribute here, after it has computed with the old value."""
        if self.program.is_constructing or self.statement not in self.facts.function.body:
            return False
        loads = [node for node, loaded in self.facts.loads if loaded == name and node.lineno < self.statement.lineno]  # type: ignore[attr-defined]
        if not loads or any(n == name and s.lineno <= loads[0].lineno for s, n in self.facts.stores):  # type: ignore[attr-defined]
            return False
        tests = [node.test for node in ast.walk(self.facts.function) if isinstance(node, (ast.If, ast.IfExp))]
        return not {part for test in tests for part in ast.walk(test)}.issuperset(loads)

    def _marks_first_call(self, name: str) -> bool:
        """Return whether the attribute is the flag of a branch, around this statement, that learns from the inputs."""
        for branch in self.branches:
            if any(attribute_of(node) == name for node in ast.walk(branch.test)):
                nodes = [node for statement in branch.body for node in ast.walk(statement)]
                for_type = {operand for node in nodes for operand in _read_for_type(node)}
                names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in for_type]
                return any(self.path.variables.get(name, STATIC).is_fed() for name in names)
        return False


def _read_for_type(node: ast.AST) -> list[ast.expr]:
    """Return the operands of which only the dtype or the device is read, as `x` in `table.to(x)` and `x.device`."""
    match node:
        case ast.Attribute(tensor, "device" | "dtype"):
            return [tensor]
        case ast.Call(ast.Attribute(attr="to" | "type_as"), tensors):
            return tensors
    return []


def _is_capacity(facts: Facts, write: ast.AST, name: str) -> bool:
    """Return whether the attribute is the capacity of a table, which grows to fit a length, and not a counter.

    It is if the function compares it with a size, and `write` only multiplies it or takes a maximum.
    """
    nodes = list(ast.walk(facts.function))
    assignments = [n for n in nodes if isinstance(n, (ast.Assign, ast.AugAssign)) and write in ast.walk(n)]
    if not all(map(_is_product_or_maximum, assignments)):
        return False
    for node in nodes:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
            sides = [node.left, node.comparators[0]]
            for own, other in (sides, sides[::-1]):
                size = facts.values.get(other, SHAPE)  # A short circuit may have hidden it so far.
                if attribute_of(own) == name and size.may_be(Kind.SHAPE) and not size.may_be(DATA):
                    return True
    return False


def _is_product_or_maximum(assignment: ast.Assign | ast.AugAssign) -> bool:
    match assignment:
        case ast.AugAssign(op=ast.Mult()) | ast.Assign(value=ast.BinOp(op=ast.Mult())):
            return True
        case ast.AugAssign(value=ast.Call(function)) | ast.Assign(value=ast.Call(function)):
            return is_name(function, "max") or bool(helpers.MAXIMUM.fullmatch(ast.unparse(function)))
    return False
