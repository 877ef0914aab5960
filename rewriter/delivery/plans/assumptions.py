"""Works out which settings of a model the edits rest on."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis.facts import Facts
from rewriter.analysis.libraries import is_in_place
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.program import Unit
from rewriter.analysis.references import Function
from rewriter.analysis.syntax import attribute_of
from rewriter.delivery.plans.plan import EVERY_SUBMODULE, address_of
from rewriter.engine.registry import all_rules
from rewriter.engine.rule import Stage
from rewriter.engine.run import Outcome

Flag = tuple[str, tuple[Any, ...]]
"""An attribute of `self`, such as `config.scale`, and the values that the analysis saw."""
_EXITS = (ast.Return, ast.Continue, ast.Break)


class Assumptions:
    """The tables have the meanings that they have in a `Plan`."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        self.frozen: dict[str, set[Any]] = collections.defaultdict(set)
        self.flags: dict[str, set[Any]] = collections.defaultdict(set)
        self.called: dict[str, set[Any]] = collections.defaultdict(set)
        self.checking: set[Unit] = set()
        """The methods that have to check the settings of their module."""
        self._callees: dict[Unit, list[Unit]] = collections.defaultdict(list)
        for outcome in outcomes:
            for caller in outcome.unit.callers:
                self._callees[caller].append(outcome.unit)
        for outcome in (outcome for outcome in outcomes if outcome.is_edited):
            self._add_lowered(outcome.unit, _lowered_statements(outcome))
            self._add(self.frozen, outcome.unit, _hoisted(outcome))

    def _add(self, table: dict[str, set[Any]], unit: Unit, found: Iterable[Any]) -> None:
        found = set(found)
        for receiver in (receiver for receiver in unit.receivers() if receiver.is_module and found):
            table[address_of(receiver.cls)] |= found
            if table is not self.flags:
                self.checking.add(unit)

    def _add_lowered(self, unit: Unit, statements: list[ast.stmt]) -> None:
        """Record what lowered statements assume of their module, and of the functions that they call."""
        if not statements or unit.facts is None:
            return
        self._add(self.frozen, unit, _deciding(unit.facts, statements))
        self._add(self.called, unit, _members_used(unit.facts, statements))
        self._add(self.called, unit, _sources(unit.facts, statements))
        self._add_callers(unit, set())
        nodes = [node for statement in statements for node in ast.walk(statement)]
        sources = {layer.source for n in nodes for c in unit.facts.callees.get(n, ()) for layer in c.function.layers}
        pending, reached = [callee for callee in self._callees[unit] if callee.source in sources], set()
        while pending:
            if (callee := pending.pop()) not in reached and callee.facts is not None:
                reached.add(callee)
                pending += self._callees[callee]
                found = list(_deciding(callee.facts, callee.facts.function.body))
                self._add(self.flags, callee, found)
                if set(callee.receivers()) & set(unit.receivers()):
                    self._add(self.frozen, unit, found)
                    self._add(self.called, unit, _members_used(callee.facts, callee.facts.function.body))

    def _add_callers(self, unit: Unit, seen: set[Unit]) -> None:
        """Record the assumptions of a plain function on its calling methods, which pass it layers and settings."""
        if unit in seen or any(r.is_module for r in unit.receivers()):
            return
        seen.add(unit)
        for caller, facts in ((caller, caller.facts) for caller in unit.callers if caller.facts is not None):
            calls = [node for node, found in facts.callees.items() if any(_is_of(c.function, unit) for c in found)]
            switches = [(path, values) for path, values in _constants(facts, calls) if set(values) <= {True, False}]
            self._add(self.frozen, caller, switches)
            self._add(self.called, caller, _members_used(facts, calls))
            later = [argument for call in calls if isinstance(call, ast.Call) for argument in call.args[1:]]
            if any(_is_receiver(facts, argument) for argument in later):
                self._add(self.called, caller, [EVERY_SUBMODULE])
            self._add_callers(caller, seen)

    def tables(self) -> dict[str, Any]:
        tables = {"frozen": self.frozen, "flags": self.flags, "called": self.called}
        return {name: {key: tuple(sorted(v, key=repr)) for key, v in table.items()} for name, table in tables.items()}


def _lowered_statements(outcome: Outcome) -> list[ast.stmt]:
    """Find the original statements that a graph now runs conditionally. An early exit makes all that follows so."""
    rules = {name for name, rule in all_rules().items() if rule.stage in (Stage.NORMALISE, Stage.LOWER)}
    lines = {finding.line for finding in outcome.findings if finding.status == "fixed" and finding.rule in rules}
    statements = [node for node in ast.walk(outcome.unit.source.node) if isinstance(node, ast.stmt)][1:]
    found = []
    for line in lines:
        around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
        for statement in around[-1:]:
            if isinstance(statement, ast.If) and any(isinstance(node, _EXITS) for node in ast.walk(statement)):
                found += [node for node in statements if node.lineno >= statement.lineno]
            elif any(isinstance(n, (ast.If, ast.For, ast.While, ast.IfExp, ast.BoolOp)) for n in ast.walk(statement)):
                found.append(statement)
    return found


def _is_of(function: Function, unit: Unit) -> bool:
    return any(layer.source is unit.source for layer in function.layers)


def _is_receiver(facts: Facts, node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and [node.id] == [parameter.arg for parameter in facts.function.args.args[:1]]


def _sources(facts: Facts, statements: list[ast.stmt]) -> Iterator[str]:
    """Find the submodules whose results may share memory with what the statements change in place."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    if any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or is_in_place(attribute_of(node))
        for node in nodes
    ):
        names = set(read_names(statements))
        assignments = [node for node in ast.walk(facts.function) if isinstance(node, ast.Assign)]
        sources = [node.value for node in assignments if not names.isdisjoint(assigned_names([node]))]
        yield from _members_used(facts, sources)


def _members_used(facts: Facts, nodes: Iterable[ast.AST]) -> list[str]:
    return [path.partition(".")[0] for _, path in _own_attributes(facts, nodes)]


def _own_attributes(facts: Facts, nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.Attribute, str]]:
    """Find each chain of attributes on the first parameter, with its dotted path."""
    parameters = [*facts.function.args.posonlyargs, *facts.function.args.args]
    if not parameters:
        return
    for node in (node for outer in nodes for node in ast.walk(outer)):
        names: list[str] = []
        owner = node
        while isinstance(owner, ast.Attribute):
            names, owner = [owner.attr, *names], owner.value
        if isinstance(node, ast.Attribute) and isinstance(owner, ast.Name) and owner.id == parameters[0].arg:
            yield node, ".".join(names)


def _constants(facts: Facts, nodes: Iterable[ast.AST]) -> Iterator[Flag]:
    for node, path in _own_attributes(facts, nodes):
        if constants := facts.value(node).constants:
            yield path, tuple(sorted(constants, key=repr))


def _deciding(facts: Facts, statements: list[ast.stmt]) -> Iterator[Flag]:
    """Find the settings that rule code out, or that turn dropout or work in place off."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, (ast.If, ast.IfExp, ast.While)) and facts.value(node.test).known_truth() is not None:
            yield from _constants(facts, [node.test])
        elif isinstance(node, ast.Call):
            switches = _constants(facts, [*node.args, *node.keywords])
            yield from ((path, values) for path, values in switches if path in ("training", "inplace"))


def _hoisted(outcome: Outcome) -> Iterator[Flag]:
    """Find the settings that the function no longer reads, as its setup has read them once."""
    if outcome.setup and outcome.unit.facts is not None and outcome.facts is not None:
        kept = {path for _, path in _own_attributes(outcome.facts, outcome.facts.function.body)}
        before = _constants(outcome.unit.facts, outcome.unit.facts.function.body)
        yield from ((path, values) for path, values in before if path not in kept and "." in path)
