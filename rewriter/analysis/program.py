"""Analyses every function that a forward pass can reach, until what each passes to the others is settled."""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import fnmatch
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts, data_dependence, libraries
from rewriter.analysis.facts import CallSite, Facts, Store
from rewriter.analysis.references import External, Function, Instance, Layer, Resolver
from rewriter.analysis.signatures import bind_arguments, defaults_of, parameters_of, value_of_default
from rewriter.analysis.statements import Interpreter
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import (
    ARRAYS,
    NOTHING,
    UNKNOWN,
    UNSURE,
    Kind,
    Place,
    Value,
    join,
    join_all,
    map_parts,
    reference,
    without_storage,
)
from rewriter.sources.module import MAX_NESTING, SourceFunction, SourceModule, nesting_of

MAX_VISITS, MAX_CALL_DEPTH, RECURSION_LIMIT = 60, 40, 6000


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What one eager run showed. It sharpens kinds, and never decides a branch."""

    arguments: dict[Place, dict[str, Value]] = dataclasses.field(default_factory=dict)
    """By the file and first line of a function."""
    tested: frozenset[Place] = frozenset()
    """The lines that asked for a tensor's truth."""
    diverging: frozenset[Place] = frozenset()
    """Those of `tested` that a compiled model skips, if skipping them changes the outputs."""
    kept: frozenset[str] = frozenset()
    """The names that the run bound anew on the model, if a second call depends on that."""
    scalar_indices: frozenset[Place] = frozenset()
    """The lines that indexed a tensor with 0-d tensors."""

    def joined(self, other: Evidence) -> Evidence:
        """Return what both runs showed together."""
        arguments = dict(self.arguments)
        for place, seen in other.arguments.items():
            known = arguments.get(place, {})
            arguments[place] = known | {name: join(known.get(name, NOTHING), value) for name, value in seen.items()}
        return Evidence(
            arguments,
            self.tested | other.tested,
            self.diverging | other.diverging,
            self.kept | other.kept,
            self.scalar_indices | other.scalar_indices,
        )

    def about(self, path: str) -> Evidence:
        """Return what the run showed of one file, which it may have known by another spelling of `path`."""
        files = {file for file, _ in (*self.arguments, *self.tested, *self.diverging)}
        same = {file for file in files if os.path.realpath(file) == os.path.realpath(path)}
        return Evidence(
            {(path, line): seen for (file, line), seen in self.arguments.items() if file in same},
            frozenset((path, line) for file, line in self.tested if file in same),
            frozenset((path, line) for file, line in self.diverging if file in same),
            scalar_indices=frozenset((path, line) for file, line in self.scalar_indices if file in same),
        )


@dataclasses.dataclass(eq=False)
class Unit:
    """A function, with all that its callers pass to it."""

    source: SourceFunction
    layers: list[Layer] = dataclasses.field(default_factory=list)
    arguments: dict[str, Value] = dataclasses.field(default_factory=dict)
    excluded: frozenset[str] = contracts.TRACERS
    """The tracers that guards keep away from every call of it."""
    callers: dict[Unit, None] = dataclasses.field(default_factory=dict)
    decorates: Value = NOTHING
    """For a decorator that is read from text, the instances whose methods it wraps."""
    is_root: bool = False
    result: Value = NOTHING
    plain_result: Value = NOTHING
    """What a caller gets that passes no number or shape which tensor values decide."""
    facts: Facts | None = None
    failure: str = ""
    """Why it could not be analysed."""
    visits: int = 0

    def receivers(self) -> list[Instance]:
        """Return the instances that its first parameter can be."""
        first = next(iter(self.arguments.values()), NOTHING)
        return [target for target in first.references if isinstance(target, Instance)]


class Program:
    """The functions that a model reaches. `editable` says which of them the rewrite at hand may change."""

    def __init__(
        self,
        resolver: Resolver,
        evidence: Evidence | None = None,
        editable: Callable[[SourceFunction], bool] = lambda source: True,
        is_constructing: bool = False,
    ) -> None:
        self.resolver, self.evidence, self.editable = resolver, evidence or Evidence(), editable
        self.is_constructing = is_constructing
        """Follow calls only into the methods of one instance, as is enough to learn what `__init__` sets."""
        self.units: dict[SourceFunction, Unit] = {}
        self.stored: dict[Instance, dict[str, Value]] = collections.defaultdict(dict)
        """What the analysed code writes to the attributes of each class."""
        self.aliases: dict[str, Value] = {}
        """Names that rewritten code may use before its module imports them."""
        self.jax_modules: list[SourceModule] = []
        """The files whose JAX code has an analysis of its own."""
        self.emulates = True
        """Whether a value may be one of the emulator's, such as a tensor that is `None` for some inputs."""
        self.only_exports = False
        """Whether `is_exporting()` is as good a guard as `is_compiling()`, since torch.compile is not a target."""
        self.tracers = contracts.TRACERS
        """What a guard keeps away from all of these only eager mode computes."""
        self.memo: dict[Any, Any] = {}
        """For answers that are derived from the settled program."""
        self._readers: dict[Instance, dict[tuple[Unit, str], None]] = collections.defaultdict(dict)
        self._varying: dict[Instance, set[str]] = collections.defaultdict(set)
        """The attributes that count, or hold a number from a tensor. A number that a branch only picks is not one."""
        self._queue: dict[Unit, None] = {}
        self._running: list[Unit] = []
        self._settled = False

    def add_root(self, function: Function, takes_inputs: bool) -> None:
        """Analyse `function` as called from outside. With `takes_inputs`, by a user who passes it tensors."""
        receiver = None if function.receiver is None else reference(function.receiver)
        for layer in function.layers:
            signature = layer.source.node.args
            arguments = bind_arguments(signature, None, receiver)
            defaults = defaults_of(signature)
            for parameter in parameters_of(signature)[0 if receiver is None else 1 :]:
                value = libraries.declared(parameter.annotation)
                default = defaults.get(parameter.arg)
                if default is not None and not is_constant(default, None):
                    value = value if value.kind else Value(Kind.STATIC)
                elif not value.kind:
                    value = Value(Kind.INPUT if takes_inputs else Kind.UNKNOWN, fed=True)
                if default is not None:
                    value = join(value, value_of_default(default).but(constants=None))
                arguments[parameter.arg] = value
            self._enter(layer, function, arguments, frozenset()).is_root = True

    def settle(self) -> None:
        """Analyse the queued functions until no argument, result or attribute changes."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
        try:
            while self._queue:
                self._visit(self._queue.popitem()[0])
        finally:
            sys.setrecursionlimit(limit)

    def _visit(self, unit: Unit) -> None:
        unit.visits += 1
        if unit.failure or unit.visits > MAX_VISITS:
            return
        self._running.append(unit)
        try:
            unit.facts = self._interpret(unit, unit.source.node, None)
            result = plain = without_storage(unit.facts.result)
            if data_dependence.is_proxy(result) and any(map(data_dependence.follows_values, unit.arguments.values())):
                plain = without_storage(self._interpret(unit, unit.source.node, None, plain=True).result)
        except Exception as error:  # A fault in the analysis costs this function, and no more.
            if os.environ.get("REWRITER_DEBUG"):
                raise
            unit.facts, unit.failure = None, f"the analysis failed ({type(error).__name__}: {error})"
            result = plain = UNKNOWN
        finally:
            self._running.pop()
        results = join(unit.result, result), join(unit.plain_result, plain)
        if results != (unit.result, unit.plain_result):
            unit.result, unit.plain_result = results
            self._queue = unit.callers | self._queue

    def analyse_again(self, unit: Unit, node: ast.FunctionDef, origins: list[int] | None) -> Facts:
        """Return the facts of an edited version of the unit. What is known of other functions stays as it is."""
        self._settled = True
        return self._interpret(unit, node, origins)

    def unit_of(self, source: SourceFunction) -> Unit | None:
        return self.units.get(source)

    def analysed(self) -> Iterator[tuple[Unit, Facts]]:
        return ((unit, unit.facts) for unit in list(self.units.values()) if unit.facts is not None)

    def _interpret(self, unit: Unit, node: ast.FunctionDef, origins: list[int] | None, plain: bool = False) -> Facts:
        """Run the interpreter on the unit's arguments, as its annotations and the evidence sharpen them."""
        arguments = {
            name: data_dependence.made_plain(value) if plain else value for name, value in unit.arguments.items()
        }
        seen = self.evidence.arguments.get((unit.source.module.path, unit.source.first_line), {})
        for parameter in parameters_of(node.args):
            value = arguments.get(parameter.arg, UNKNOWN)
            known = join(seen.get(parameter.arg, NOTHING), libraries.declared(parameter.annotation))
            if value.may_be(UNSURE) and known.kind & ~Kind.NONE:
                # A `None` among unknown callers is a guess, where the annotation and the example both say otherwise.
                unsure = UNSURE | Kind.NONE if parameter.arg in seen and known.only(Kind.TENSOR) else UNSURE
                value = join(value.but(kind=value.kind & ~unsure), known.but(fed=known.fed or value.fed))
            elif parameter.arg in seen and seen[parameter.arg].may_be(ARRAYS) and not value.may_be(ARRAYS):
                value = join(value, seen[parameter.arg])
            if parameter.arg == contracts.CONFIG and value.may_be(UNSURE):  # It came through `**kwargs`.
                value = self.resolver.any_config()
            arguments[parameter.arg] = value.but(marks=value.marks | known.marks) if known.marks else value
        return Interpreter(self, unit, Facts(node), origins).run(arguments)

    def _enter(self, layer: Layer, function: Function, arguments: dict[str, Value], excluded: frozenset[str]) -> Unit:
        """Join the arguments of a call into the unit of `layer`, and queue the unit if that changes it."""
        unit = self.units.get(layer.source)
        if unit is None:
            unit = self.units[layer.source] = Unit(layer.source)
            if nesting_of(layer.source.node) > MAX_NESTING:
                unit.failure = f"it is nested more than {MAX_NESTING} levels deep"
                unit.result = unit.plain_result = UNKNOWN
        if layer.source.node.name == "forward":  # Anyone may call a module, with any flags.
            arguments = {name: value.but(constants=None) for name, value in arguments.items()}
        is_decorator = layer.live is None and layer is not function.layers[-1]
        decorates = reference(function.receiver) if is_decorator and function.receiver else NOTHING
        if is_decorator:
            arguments = bind_arguments(layer.source.node.args, None, None)
        merged = {name: join(unit.arguments.get(name, NOTHING), without_storage(v)) for name, v in arguments.items()}
        state = (merged, unit.excluded & excluded, join(unit.decorates, decorates))
        if state != (unit.arguments, unit.excluded, unit.decorates) or layer not in unit.layers:
            unit.arguments, unit.excluded, unit.decorates = state
            if layer not in unit.layers:
                unit.layers.append(layer)
            self._queue.pop(unit, None)
            self._queue[unit] = None
        return unit

    # What the interpreter asks for

    def call(self, caller: Unit, function: Function, site: CallSite | None, excluded: frozenset[str]) -> Value:
        if not function.layers or (self.is_constructing and function.receiver not in caller.receivers()):
            return UNKNOWN
        receiver = None if function.receiver is None else reference(function.receiver)
        for layer in function.layers:
            arguments = bind_arguments(layer.source.node.args, site, receiver)
            unit = self.units.get(layer.source) if self._settled else self._enter(layer, function, arguments, excluded)
            # Callees come first: a caller that went on without their result would take a guard for an ordinary test.
            while unit in self._queue and unit not in self._running and len(self._running) < MAX_CALL_DEPTH:
                del self._queue[unit]
                self._visit(unit)
            if unit is not None:
                unit.callers[caller] = None
        if unit is None:
            return UNKNOWN
        is_fed = any(value.is_fed() for value in arguments.values())
        result = unit.result if any(map(data_dependence.follows_values, arguments.values())) else unit.plain_result
        return _with_shared_storage(
            _for_caller(result, is_fed), unit.facts.result if unit.facts else NOTHING, arguments
        )

    def free_variable(self, unit: Unit, name: str) -> Value | None:
        found = [self.resolver.free_variable(layer, name) for layer in unit.layers]
        return join_all(value for value in found if value) if any(found) else self.aliases.get(name)

    def inherited(self, unit: Unit, name: str) -> Value:
        found = [self.resolver.inherited(unit.layers[0], receiver, name) for receiver in unit.receivers()]
        return join_all(found) if found else UNKNOWN

    def decorated_receiver(self, unit: Unit) -> Value:
        return unit.decorates if unit.decorates.kind else reference(Instance(unit.source, is_module=True))

    def attribute(self, reader: Unit, target: Any, name: str) -> Value | None:
        """Return the attribute's initial value, joined with all that the analysed code writes to it."""
        if not isinstance(target, Instance):
            return self.resolver.attribute(target, name)
        is_being_set = self.is_constructing and name in self.stored[target]
        initial = None if is_being_set else self.resolver.attribute(target, name)
        self._readers[target][reader, name] = None
        written = [value for pattern, value in self.stored[target].items() if names_overlap(pattern, name)]
        if not written:
            return initial
        value = join_all([initial or Value(Kind.UNBOUND), *written]).but(constants=None)
        is_python = not self.emulates and not any(names_overlap(other, name) for other in self._varying[target])
        return value.but(kind=value.kind & ~Kind.HOST) if value.may_be(ARRAYS) or is_python else value

    def store(self, writer: Unit, target: Instance, store: Store) -> None:
        """Join a write into what is known of the attribute, and queue the functions that read it."""
        value = without_storage(store.value).but(optional=frozenset())
        initial = None if self.is_constructing else self.resolver.attribute(target, store.name)
        if initial is not None and len(value.constants or ()) == 1 and value.constants == initial.constants:
            return
        if store.accumulates or value.may_be(Kind.HOST):
            self._varying[target].add(store.name)
        is_counter = value.is_number() and (store.decided or store.accumulates)
        if is_counter and target.is_module and not self.is_constructing:
            value = value.but(kind=value.kind | Kind.HOST)
        old = self.stored[target].get(store.name, NOTHING)
        if self._settled or store.name == "*" or join(old, value) == old:
            return
        self.stored[target][store.name] = join(old, value)
        readers = [unit for unit, name in self._readers[target] if names_overlap(store.name, name)]
        self._queue = dict.fromkeys(readers) | self._queue

    @contextlib.contextmanager
    def without_emulator(self, tracers: frozenset[str]) -> Iterator[None]:
        self.emulates, self.only_exports = False, tracers <= contracts.GUARDS[contracts.EXPORTING]
        self.tracers = contracts.COMPILING if tracers <= contracts.COMPILING else contracts.TRACERS
        try:
            yield
        finally:
            self.emulates, self.only_exports, self.tracers = True, False, contracts.TRACERS

    def use_runtime_as(self, alias: str) -> None:
        self.aliases[alias] = reference(External(contracts.RUNTIME))
        self.aliases["torch"] = reference(External("torch"))


def reachable(units: Iterable[Unit], neighbours: Callable[[Unit], Iterable[Unit]]) -> set[Unit]:
    """Return the units, and all that `neighbours` leads to from them in any number of steps."""
    found = set(units)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def names_overlap(first: str, second: str) -> bool:
    """Return whether two attribute names, either of which may be a pattern, can be the same."""
    if "*" not in first and "*" not in second:
        return first == second
    return fnmatch.fnmatchcase(first, second) or fnmatch.fnmatchcase(second, first)


def _with_shared_storage(result: Value, inside: Value, arguments: dict[str, Value]) -> Value:
    """Give a call's result the memory of the arguments that the callee returns. `inside` is what the callee sees."""
    shared = frozenset().union(*(arguments[name].storage for name in inside.storage if name in arguments))
    if result.items is not None and inside.items is not None and len(result.items) == len(inside.items):
        items = zip(result.items, inside.items, strict=True)
        result = result.but(items=tuple(_with_shared_storage(item, own, arguments) for item, own in items))
    return result.but(storage=shared)


def _for_caller(result: Value, is_fed: bool) -> Value:
    """Return a result that joins all callers as one of them gets it: if no input values go in, none come back."""
    if is_fed or not result.is_fed():
        return result
    return map_parts(result.but(fed=False), lambda part: _for_caller(part, False))
