"""Splits an arm that only sets attributes into statements that may always run, and the values that it would set."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.analysis.attribute_uses import loaded_name, stem, uses_in, uses_of
from rewriter.analysis.construction import is_buffer
from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.effects import Effects
from rewriter.analysis.facts import Store
from rewriter.analysis.liveness import assigned_names, in_scope, read_names
from rewriter.analysis.state import HAS_EXPORTED_FORM, absence_test, is_setting, modules_of, moved_tensor
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.code import Change, Moved, Replace, call, expression, literal, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.spellings import variables_in
from rewriter.transforms.state.attributes import read_for_device_or_dtype
from rewriter.transforms.traced_forms import beside, if_chain


@dataclasses.dataclass(frozen=True)
class Write:
    store: Store
    source: ast.expr | None
    """The original value. `None` for one of the results of a call."""
    code: Any

    @property
    def key(self) -> Any:
        """Return the code for the attribute's name."""
        node = self.store.node
        if not isinstance(node, ast.Call):
            return literal(self.store.name)
        return node.args[0] if self.registers else node.args[1]

    @property
    def registers(self) -> bool:
        return isinstance(self.store.node, ast.Call) and isinstance(self.store.node.func, ast.Attribute)

    @property
    def is_tensor(self) -> bool:
        return not self.store.value.may_be(Kind.RAGGED) and (self.store.value.only(Kind.TENSOR) or self.registers)

    @property
    def attribute(self) -> Any:
        """Return the code that reads the attribute."""
        if "*" in self.store.name:
            return call("getattr", self.store.owner, self.key)
        return f"{ast.unparse(self.store.owner)}.{self.store.name}"


def set_for_this_call(subject: Subject, writes: Sequence[Write], value: Any) -> Any:
    """Return a write that export does not take for a change of the buffer, which may share memory with a table."""
    store = writes[0].store
    kinds = {
        is_buffer(subject.program.resolver, module, stem(store.name))
        for module in modules_of(subject.facts, store.owner)
    }
    registers = any(write.registers for write in writes)
    if registers and False not in kinds and not subject.program.resolver.is_live:
        kinds = {True}
    if kinds != {True} and (registers or kinds != {False}):
        raise NoPlainForm
    table = "_buffers" if True in kinds else "__dict__"
    return statements(f"{{owner}}.{table}[{{key}}] = {{value}}", owner=store.owner, key=writes[0].key, value=value)


def beside_span(subject: Subject, span: Sequence[ast.stmt], traced: list[Any], guard: Any) -> Change:
    """Put the traced form before the branches, and tell `forward-state` that export no longer runs their writes."""
    lines = {subject.place(store.node) for store in subject.effects(span).stores}
    subject.program.memo.setdefault(HAS_EXPORTED_FORM, set()).update(lines)
    if len(span) == 1:
        return Replace(span[0], beside(subject, span[0], traced, guard))
    eager = Moved(span, {}, with_comments=False)
    if span[-1] is subject.scope_of(span[-1]).body[-1]:
        return Replace(span, [if_chain([(guard, [*traced, statements("return")])]), eager])
    return Replace(span, if_chain([(guard, traced), (None, eager)]))


def plain_guard(subject: Subject) -> Any:
    """Return the test for the traced form, or `None` where the emulator serves better, by sparing a recompile."""
    if not subject.is_torch_only:
        return None
    if subject.program.only_exports:
        return expression("torch.compiler.is_exporting()")
    return subject.tracing if subject.options.plain else None


class Arm:
    """An arm that reads only settings, attributes and the variables in `given`. Any other raises `NoPlainForm`.

    `span` is the branch that the arm belongs to. `given` holds the code that takes the place of each such variable.
    """

    def __init__(
        self, subject: Subject, span: Sequence[ast.stmt], body: Sequence[ast.stmt], given: Mapping[str, Any]
    ) -> None:
        self.subject, self.span, self.body = subject, span, body
        self.steps: list[Any] = []
        self.writes: dict[str, Write] = {}
        """By the stem of the attribute's name."""
        self._known = dict(given)
        self._stores = {store.node: store for store in subject.facts.stores.values()}
        inside = set(in_scope(body))
        self._taken = {node.id for node in in_scope(span) if isinstance(node, ast.Name) and node not in inside}
        self._require_pure(given)
        for statement in body:
            self._add(statement)

    def _require_pure(self, given: Mapping[str, Any]) -> None:
        subject, effects = self.subject, self.subject.effects(self.body)
        if effects.draws or effects.mutated or effects.called_stores or effects.obstacles or effects.blockers:
            raise NoPlainForm
        owners = {ast.unparse(store.owner) for store in effects.stores}
        if owners != {subject.receiver_name(self.span[0])} or any(not stem(store.name) for store in effects.stores):
            raise NoPlainForm
        is_read_later = not subject.live_after(self.span[-1]).isdisjoint(assigned_names(self.body))
        if is_read_later or (effects.steep and self._reads_parameters(effects)):
            raise NoPlainForm
        variables = subject.facts.before[self.span[0]]
        placed = read_for_device_or_dtype(in_scope(self.body))
        for name in (node.id for node in in_scope(self.body) if isinstance(node, ast.Name) and node not in placed):
            if name in variables and name not in given and not self._is_setting(name):
                raise NoPlainForm

    def _reads_parameters(self, effects: Effects) -> bool:
        """Return whether the arm may read a parameter, whose gradient may be NaN where the result is not used."""
        program, own = self.subject.program, {stem(store.name) for store in effects.stores}
        uses = [use for use in uses_in(program, self.subject.facts, self.body) if use.name not in own]
        tensors = [use for use in uses if use.facts.value(use.node).may_be(ARRAYS)]
        return any(is_buffer(program.resolver, module, use.name) is None for use in tensors for module in use.modules)

    def _is_setting(self, name: str) -> bool:
        facts = self.subject.facts
        sources = definitions_of(name, self.span[0], self.subject.draft.parents)
        is_attribute = all(source is not None and loaded_name(facts, source) for source in sources)
        return is_attribute or is_setting(facts, name, facts.before[self.span[0]][name])

    def _add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If(test=test, body=[ast.Assign() as fill], orelse=[]) if unset := absence_test(test):
                _, name, when_unset = unset
                self._add(fill)
                self._leave_unset(name, when_unset)
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value, code in list(zip(targets, values, map(self._code, values), strict=True)):
                    self._assign(target, value, code)
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value):
                code = self._code(value)
                self.steps.append(statements("{names} = {code}", names=list(map(self._unpacked, targets)), code=code))
            case ast.Assign(targets=[target], value=value):
                self._assign(target, value, self._code(value))
            case ast.Expr(value=ast.Call(func=function, args=arguments) as node) if node in self._stores:
                values = arguments[1:2] if isinstance(function, ast.Attribute) else arguments[2:]
                if not values:
                    raise NoPlainForm
                self._assign(node, values[0], self._code(values[0]))
            case _:
                raise NoPlainForm

    def _code(self, value: ast.expr) -> Moved:
        """Return `value`, with what the arm has assigned so far in place of each variable and attribute."""
        if any(isinstance(node, (ast.Lambda, ast.comprehension, ast.NamedExpr)) for node in ast.walk(value)):
            raise NoPlainForm
        reads = [node for node in ast.walk(value) if isinstance(node, (ast.Name, ast.Attribute))]
        replacing = {node: self._known[ast.unparse(node)] for node in reads if ast.unparse(node) in self._known}
        self._require_unwritten(value, set(replacing))
        return Moved(value, replacing)

    def _require_unwritten(self, value: ast.expr, replaced: set[ast.expr]) -> None:
        """Reject reads of what the branch sets: the traced form sets it last, and earlier calls' values are gone."""
        subject = self.subject
        written = [store for store in subject.effects(self.span).stores if not self._only_moves(store)]
        for use in uses_in(subject.program, subject.facts, [value]):
            if use.node not in replaced and use.name in {stem(store.name) for store in written}:
                raise NoPlainForm

    def _only_moves(self, store: Store) -> bool:
        node, parent = store.node, self.subject.parent(store.node)
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and self._holds(node.args[2], stem(store.name))
        return isinstance(parent, ast.Assign) and self._holds(parent.value, stem(store.name))

    def _holds(self, value: ast.expr | None, name: str) -> bool:
        """Return whether `value` is that attribute, at most on another device."""
        if isinstance(value, ast.Name):
            return all(self._holds(source, name) for source in self.subject.traits.definitions(value))
        if value is not None and (moved := moved_tensor(value)) is not None:
            return self._holds(moved, name)
        return value is not None and loaded_name(self.subject.facts, value) == name

    def _local(self, name: str) -> str:
        local = self.subject.fresh(name) if name in self._taken else name
        self._taken.add(name)
        return local

    def _assign(self, target: ast.expr, value: ast.expr | None, code: Any) -> None:
        if isinstance(target, ast.Name):
            self._known[target.id] = self._local(target.id)
            self.steps.append(statements("{name} = {code}", name=self._known[target.id], code=code))
        elif (store := self._stores.get(target)) is not None:
            self._known[f"{ast.unparse(store.owner)}.{store.name}"] = code
            if not self._only_moves(store):
                self.writes[stem(store.name)] = Write(store, value, code)
                self._taken |= set(read_names([value])) if value is not None else set()
        else:
            raise NoPlainForm

    def _unpacked(self, target: ast.expr) -> str:
        if isinstance(target, ast.Name):
            self._known[target.id] = "_" if target.id == "_" else self._local(target.id)
            return self._known[target.id]
        if not isinstance(target, ast.Attribute):
            raise NoPlainForm
        self._taken |= {node.id for node in variables_in([self.subject.node])} & {target.attr}
        local = self._local(target.attr)
        self._assign(target, None, local)
        return local

    def _leave_unset(self, name: str, when_unset: bool) -> None:
        """Drop the write of a constant that the first call stores, if no other code uses it. Each call computes it."""
        subject, write = self.subject, self.writes.pop(name, None)
        if write is None or not when_unset or write.store.value.is_fed():
            raise NoPlainForm
        modules, inside = modules_of(subject.facts, write.store.owner), set(in_scope(self.body))
        starts = [subject.program.resolver.attribute(module, name) for module in modules]
        uses = [use for use in uses_of(subject.program, subject.unit, subject.facts, modules) if use.name == name]
        if any(start and start.may_be(DATA) for start in starts) or any(use.node not in inside for use in uses):
            raise NoPlainForm
