from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator

from rewriter.analysis.contracts import RUNNING_STATISTICS
from rewriter.analysis.effects import Effects, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program
from rewriter.analysis.references import Instance
from rewriter.analysis.state import State, state_of
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Decorate, call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.state.attributes import built_instances
from rewriter.transforms.state.callers import USED_AGAIN, second_uses
from rewriter.transforms.state.entries import (
    has_state_decorator,
    holds_container,
    is_entry,
    methods_in,
    read_too_early,
    reads_of,
    tuple_of_names,
)

_NOTE = "Each traced call starts from the initial state, and writes nothing."
_ADVICE = "Keep it in a buffer of its own, and change it in that module's `forward`."


@rule(
    Stage.STATE,
    DEFAULT_TRACERS,
    fixes=[
        Example("self.calls += 1\nreturn x * self.calls", "self.calls = 0", state="fresh"),
        Example(
            "self.total.add_(x.detach().sum())\nreturn x + self.total",
            'self.register_buffer("total", torch.zeros(()))',
            state="fresh",
        ),
    ],
    leaves=[
        Example("self.last_input = x\nreturn x + 1", state="fresh"),
        Example("self.calls += 1\nreturn x * self.calls", "self.calls = 0"),
    ],
    refuses=[Example("self.past = [*self.past[1:], x]\nreturn sum(self.past)", "self.past = [0, 0]", state="fresh")],
)
def fresh_state(subject: Subject) -> Outcomes:
    """With `state="fresh"`, a traced call starts from the module's initial state, and writes nothing.

    A method that writes state gets a decorator. So does a caller that may run it twice, or that reads what it wrote:
    the state lasts until that caller returns. Eager mode keeps its state from call to call.
    """
    if subject.options.state != "fresh":
        return
    for scope, own, modules in methods_in(subject):
        state, effects = state_of(subject.program, modules), subject.effects(scope.body)
        changed = dict(_changed_in_place(subject.facts, effects, own))
        written = {store.name: store.node for store in effects.stores if ast.unparse(store.owner) == own}
        written |= {name: at for at, names in effects.called_stores.items() for owner, name in names if owner == own}
        writes = changed | {name: at for name, at in written.items() if name in state.carried}
        uses = [*writes.values()] or reads_of(subject, scope, own, state.carried)
        if not uses or not is_entry(subject, scope, own):
            continue
        at = min(uses, key=lambda node: node.lineno)  # type: ignore[attr-defined]
        names = tuple(sorted({*state.carried, *changed}))
        if holds_container(subject, modules, names):
            yield Refusal(at, "A list, a tuple or an array is kept for the next call.", "Keep it in buffers.")
        elif refusal := read_too_early(subject, at, modules, names):
            yield refusal
        elif hidden := [name for name in changed if "." in name or _shares_memory(subject, modules, name)]:
            reason = f"`{own}.{hidden[0]}` is changed in place, and cannot be put back."
            yield Refusal(changed[hidden[0]], reason, _ADVICE)
        else:
            caches = tuple_of_names([name for name in state.cached if name not in names])
            decorator = call("{rt}.stateless", *map(literal, names), caches=caches)
            listed = ", ".join(f"`{name}`" for name in names)
            yield Edit(at, f"The forward pass writes {listed}.", [Decorate(scope, decorator)], _NOTE)
        return
    state_for = functools.cache(functools.partial(_with_changes, subject.program))
    if not has_state_decorator(subject.node) and (found := next(second_uses(subject, state_for), None)):
        yield Edit(found[0], USED_AGAIN, [Decorate(subject.node, call("{rt}.stateless"))], _NOTE)


def _changed_in_place(facts: Facts, effects: Effects, own: str) -> Iterator[tuple[str, ast.AST]]:
    """Yield the path from `own` to each tensor that is changed in place, and where."""
    for target in (target for target in effects.mutated if facts.value(target).may_be(ARRAYS)):
        paths = [path for path in facts.value(target).storage if isinstance(path, str) and path.startswith(f"{own}.")]
        yield from ((path.partition(".")[2].removesuffix(".data"), target) for path in paths)
    for at, names in effects.called_changes.items():
        yield from ((name, at) for owner, name in names if owner == own and name not in RUNNING_STATISTICS)


def _shares_memory(subject: Subject, modules: set[Instance], name: str) -> bool:
    """Return whether the tensor is a parameter, or another attribute is a view of it. No copy can replace it."""
    for instance in built_instances(subject, modules):
        tensors = {key: t for key, t in (vars(instance) | instance._buffers).items() if hasattr(t, "untyped_storage")}
        storages = [tensor.untyped_storage() for tensor in tensors.values()]
        if name in instance._parameters or (name in tensors and storages.count(tensors[name].untyped_storage()) > 1):
            return True
    return False


def _with_changes(program: Program, module: Instance) -> State:
    """Return the module's state, with the tensors that its methods change in place."""
    state, changed = state_of(program, {module}), set[str]()
    for unit, facts in program.analysed():
        if module in unit.receivers():
            own = unit.source.node.args.args[0].arg
            changed.update(dict(_changed_in_place(facts, unit_effects(program, unit), own)))
    return dataclasses.replace(state, carried=(*state.carried, *changed))
