"""Keeps the attributes that `forward` writes with a decorator, where no plain form does."""

from __future__ import annotations

import ast
import dataclasses
import functools
from typing import Any

from rewriter.analysis.attribute_uses import stem, uses_of
from rewriter.analysis.construction import can_set_up
from rewriter.analysis.effects import Effects
from rewriter.analysis.references import Instance
from rewriter.analysis.state import State, exported_state_of, state_of
from rewriter.analysis.values import NUMBERS, Kind
from rewriter.engine.code import Decorate, call, literal, tuple_of
from rewriter.engine.rule import Edit, Outcomes, Refusal
from rewriter.engine.subject import Subject
from rewriter.tracers import DROPPING_STATE
from rewriter.transforms.state.callers import USED_AGAIN, second_uses
from rewriter.transforms.state.entries import (
    NOT_SHARED,
    has_state_decorator,
    holds_container,
    is_entry,
    methods_in,
    read_too_early,
    reads_of,
)


def keep_state(subject: Subject) -> Outcomes:
    """Decorate each method that writes state with `rt.stateful`, or say why that would not keep it."""
    is_needed = subject.options.tracers != {"compile"}
    if not (is_needed or subject.program.emulates):
        return
    is_decorated = has_state_decorator(subject.node)
    state_for = functools.cache(lambda module: _left_to_decorator(subject, {module}))
    is_exported = not subject.options.tracers.isdisjoint(DROPPING_STATE)
    uses = dict(second_uses(subject, state_for)) if is_exported and not is_decorated else {}
    reads_submodule = "True" if any(uses.values()) else None
    for scope, own, modules in methods_in(subject):
        state = _left_to_decorator(subject, modules)
        if not (state.carried or state.cached) or not is_entry(subject, scope, own):
            continue
        if not (is_needed or state.tensors):
            continue
        effects = subject.effects(scope.body)
        writes = [
            store.node
            for store in effects.stores
            if ast.unparse(store.owner) == own and store.name in (*state.carried, *state.cached)
        ]
        writes += [node for node, names in effects.called_stores.items() if any(o == own for o, _ in names)]
        if not (writes := writes or reads_of(subject, scope, own, state.carried)):
            continue
        at = min(writes, key=lambda node: node.lineno)  # type: ignore[attr-defined]
        values = [
            subject.program.attribute(subject.unit, module, name)
            for module in modules
            for name in state.carried
            if "*" not in name
        ]
        if holds_container(subject, modules, state.carried):
            yield Refusal(
                at, "A list, a tuple or an array is kept for the next call, which export drops.", "Keep it in buffers."
            )
            continue
        if refusal := read_too_early(subject, at, modules, state.carried):
            yield refusal
            continue
        starts_unset = any(value is None or value.may_be(Kind.NONE | Kind.UNBOUND) for value in values)
        is_lazy = starts_unset or subject.program.memo.get(("lazy", frozenset(modules)), False)
        names = [literal(name) for name in state.carried]
        tensors = tuple_of([literal(name) for name in state.tensors]) if state.tensors else None
        sets_up = names and scope is subject.node and can_set_up(subject.program, subject.unit)
        setup = [call("{rt}.carry_state", "self", *names, tensors=tensors)] if sets_up else []
        written = (*state.carried, *state.cached) if scope is subject.node else ()
        shared = _twins(subject, modules, written, effects)
        twins = [literal(name) for name in shared]
        setup += [call("{rt}.unalias", "self", *twins)] if twins else []
        apart = [literal(name) for name in sorted({*shared, *_borrowing(subject, modules, written, effects)})]
        options = {"lazy": "True" if is_lazy else None, "apart": tuple_of(apart) if apart else None}
        resets = [literal(name) for name in _reset_to_numbers(subject, modules, state.tensors)] if sets_up else []
        options["tensors"] = tuple_of(resets) if resets else None
        options["reads_submodule"] = reads_submodule if scope is subject.node else None
        decorator = Decorate(scope, call("{rt}.stateful", *names, **options))
        listed = ", ".join(f"`{name}`" for name in state.carried or state.cached)
        note = f"ONNX and jax do not keep {listed} from call to call. {NOT_SHARED}" if names else ""
        yield Edit(
            at, f"The forward pass writes {listed}.", [decorator], note, setup, blocks=None if names else ("jax",)
        )
        is_decorated = is_decorated or scope is subject.node
    if uses and not is_decorated:
        use = next(iter(uses))
        if subject.receiver_name(subject.node) is None:
            yield Refusal(use, USED_AGAIN, "Make this function a method of a module.")
        else:
            yield Edit(
                use, USED_AGAIN, [Decorate(subject.node, call("{rt}.stateful", reads_submodule=reads_submodule))]
            )


def _left_to_decorator(subject: Subject, modules: set[Instance]) -> State:
    state = state_of(subject.program, modules)
    if state.carried and subject.options.state == "fresh":
        return State()
    if subject.is_torch_only and (state.carried or state.cached):  # These tracers leave no cache on the module.
        return dataclasses.replace(exported_state_of(subject.program, modules), cached=())
    return state


def _twins(subject: Subject, modules: set[Instance], names: tuple[str, ...], effects: Effects) -> list[str]:
    """Those of `names` that are now one tensor with another attribute, where nothing is changed in place."""
    resolver: Any = subject.program.resolver
    if not resolver.is_live or effects.mutated or not can_set_up(subject.program, subject.unit):
        return []
    found = set()
    for instance in (instance for module in modules for instance in resolver.instances(module)):
        tensors = {name: id(t) for name, t in (vars(instance) | instance._buffers).items() if hasattr(t, "data_ptr")}
        found |= {name for name in names if list(tensors.values()).count(tensors.get(name, 0)) > 1}
    return sorted(found)


def _borrowing(subject: Subject, modules: set[Instance], names: tuple[str, ...], effects: Effects) -> set[str]:
    """Those of `names` that a call may give the very tensor of another attribute, as a reset does."""
    if not subject.program.resolver.is_live or effects.mutated:
        return set()
    stores = [use.store for use in uses_of(subject.program, subject.unit, subject.facts, modules) if use.store]
    return {
        stem(store.name)
        for store in stores
        for path in store.value.storage
        if store.name in names and isinstance(path, str) and "." in path and store.value.only(Kind.TENSOR)
        if stem(path.rpartition(".")[2]) != stem(store.name)
    }


def _reset_to_numbers(subject: Subject, modules: set[Instance], tensors: tuple[str, ...]) -> list[str]:
    """Those of `tensors` that a call may also give a Python number."""
    stores = [use.store for use in uses_of(subject.program, subject.unit, subject.facts, modules) if use.store]
    return sorted({stem(store.name) for store in stores if store.name in tensors and store.value.only(NUMBERS)})
