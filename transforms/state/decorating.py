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
from rewriter.engine.code import Decorate, call, literal
from rewriter.engine.rule import Edit, Outcomes, Refusal
from rewriter.engine.subject import Subject
from rewriter.tracers import DROPPING_STATE
from rewriter.transforms.state.attributes import built_instances
from rewriter.transforms.state.callers import USED_AGAIN, second_uses
from rewriter.transforms.state.entries import (
    NOT_SHARED,
    has_state_decorator,
    holds_container,
    is_entry,
    methods_in,
    read_too_early,
    reads_of,
    tuple_of_names,
    values_of,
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
        if holds_container(subject, modules, state.carried):
            reason = "A list, a tuple or an array is kept for the next call, which export drops."
            yield Refusal(at, reason, "Keep it in buffers.")
        elif refusal := read_too_early(subject, at, modules, state.carried):
            yield refusal
        else:
            yield _decoration(subject, at, scope, modules, state, reads_submodule)
            is_decorated = is_decorated or scope is subject.node
    if uses and not is_decorated:
        use = next(iter(uses))
        if subject.receiver_name(subject.node) is None:
            yield Refusal(use, USED_AGAIN, "Make this function a method of a module.")
        else:
            decorator = call("{rt}.stateful", reads_submodule=reads_submodule)
            yield Edit(use, USED_AGAIN, [Decorate(subject.node, decorator)])


def _decoration(
    subject: Subject, at: ast.AST, scope: ast.FunctionDef, modules: set[Instance], state: State, reads_submodule: Any
) -> Edit:
    """Return the edit that puts `rt.stateful` on `scope`, and prepares its state in `__init__`."""
    is_outermost = scope is subject.node
    names, effects = [literal(name) for name in state.carried], subject.effects(scope.body)
    setup, resets = [], []
    if names and is_outermost and can_set_up(subject.program, subject.unit):
        setup.append(call("{rt}.carry_state", "self", *names, tensors=tuple_of_names(state.tensors)))
        resets = _reset_to_numbers(subject, modules, state.tensors)
    written = (*state.carried, *state.cached) if is_outermost else ()
    if aliased := _aliased_now(subject, modules, written, effects):
        setup.append(call("{rt}.unalias", "self", *map(literal, aliased)))
    starts_unset = any(
        value is None or value.may_be(Kind.NONE | Kind.UNBOUND) for value in values_of(subject, modules, state.carried)
    )
    decorator = call(
        "{rt}.stateful",
        *names,
        lazy="True" if starts_unset or subject.program.memo.get(("lazy", frozenset(modules))) else None,
        apart=tuple_of_names(sorted({*aliased, *_aliased_later(subject, modules, written, effects)})),
        tensors=tuple_of_names(resets),
        reads_submodule=reads_submodule if is_outermost else None,
    )
    listed = ", ".join(f"`{name}`" for name in state.carried or state.cached)
    note = f"ONNX and jax do not keep {listed} from call to call. {NOT_SHARED}" if names else ""
    reason = f"The forward pass writes {listed}."
    return Edit(at, reason, [Decorate(scope, decorator)], note, setup, blocks=None if names else ("jax",))


def _left_to_decorator(subject: Subject, modules: set[Instance]) -> State:
    """Return the state that no other rule keeps for the wanted tracers."""
    state = state_of(subject.program, modules)
    if state.carried and subject.options.state == "fresh":
        return State()
    if subject.is_torch_only and (state.carried or state.cached):  # These tracers leave no cache on the module.
        return dataclasses.replace(exported_state_of(subject.program, modules), cached=())
    return state


def _aliased_now(subject: Subject, modules: set[Instance], names: tuple[str, ...], effects: Effects) -> list[str]:
    """Return those of `names` that are one tensor with another attribute, if nothing is changed in place."""
    if not subject.program.resolver.is_live or effects.mutated or not can_set_up(subject.program, subject.unit):
        return []
    found = set()
    for instance in built_instances(subject, modules):
        tensors = {name: id(t) for name, t in (vars(instance) | instance._buffers).items() if hasattr(t, "data_ptr")}
        found |= {name for name in names if list(tensors.values()).count(tensors.get(name, 0)) > 1}
    return sorted(found)


def _aliased_later(subject: Subject, modules: set[Instance], names: tuple[str, ...], effects: Effects) -> set[str]:
    """Return those of `names` that a call may give the very tensor of another attribute, as a reset does."""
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
    """Return those of `tensors` that a call may also give a Python number."""
    stores = [use.store for use in uses_of(subject.program, subject.unit, subject.facts, modules) if use.store]
    return sorted({stem(store.name) for store in stores if store.name in tensors and store.value.only(NUMBERS)})
