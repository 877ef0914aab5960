from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.contracts import RUNNING_STATISTICS
from rewriter.analysis.effects import Effects, callee_units, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Instance
from rewriter.analysis.state import modules_of, state_of
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Decorate, call, literal, tuple_of
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.state.entries import has_state_decorator, holds_container, is_entry, methods_in

_REPEATING = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NOTE = "Each traced call starts from the initial state, and writes nothing."
_ADVICE = "Keep it in a buffer of its own, and change it in that module's `forward`."


@rule(
    Stage.STATE,
    ("compile", "export", "onnx", "jax"),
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
        if not writes or not is_entry(subject, scope, own):
            continue
        at = min(writes.values(), key=lambda node: node.lineno)  # type: ignore[attr-defined]
        names = tuple(sorted({*state.carried, *changed}))
        if holds_container(subject, modules, names):
            yield Refusal(at, "A list, a tuple or an array is kept for the next call.", "Keep it in buffers.")
        elif hidden := [name for name in changed if "." in name or _shares_memory(subject, modules, name)]:
            yield Refusal(
                changed[hidden[0]], f"`{own}.{hidden[0]}` is changed in place, and cannot be put back.", _ADVICE
            )
        else:
            caches = [literal(name) for name in state.cached if name not in names]
            decorator = call("{rt}.stateless", *map(literal, names), caches=tuple_of(caches) if caches else None)
            listed = ", ".join(f"`{name}`" for name in names)
            yield Edit(at, f"The forward pass writes {listed}.", [Decorate(scope, decorator)], _NOTE)
        return
    if not has_state_decorator(subject.node) and (use := _second_use(subject)) is not None:
        reason = "State that a submodule writes is used again in the same call."
        yield Edit(use, reason, [Decorate(subject.node, call("{rt}.stateless"))], _NOTE)


def _changed_in_place(facts: Facts, effects: Effects, own: str) -> Iterator[tuple[str, ast.AST]]:
    """Yield the path from `own` to each tensor that is changed in place, and where."""
    for target in (target for target in effects.mutated if facts.value(target).may_be(ARRAYS)):
        paths = [path for path in facts.value(target).storage if isinstance(path, str) and path.startswith(f"{own}.")]
        yield from ((path.partition(".")[2].removesuffix(".data"), target) for path in paths)
    for at, names in effects.called_changes.items():
        yield from ((name, at) for owner, name in names if owner == own and name not in RUNNING_STATISTICS)


def _shares_memory(subject: Subject, modules: set[Instance], name: str) -> bool:
    """Return whether the tensor is a parameter, or another attribute is a view of it. No copy can replace it."""
    world = subject.program.world
    for instance in (found for module in modules if world.is_live for found in world.instances(module)):  # type: ignore[attr-defined]
        tensors = {key: t for key, t in (vars(instance) | instance._buffers).items() if hasattr(t, "untyped_storage")}
        storages = [tensor.untyped_storage() for tensor in tensors.values()]
        if name in instance._parameters or (name in tensors and storages.count(tensors[name].untyped_storage()) > 1):
            return True
    return False


def _second_use(subject: Subject) -> ast.AST | None:
    """Return where the function may run a method that writes state for a second time, or reads what that wrote."""
    program, facts, seen = subject.program, subject.facts, set[Unit]()
    for node in subject.find(ast.Call, guarded=True):
        called = {unit for _, unit in callee_units(program, facts, node)}
        # A container of torch's has no source to read, and may hold one module several times.
        reached = (
            called.union(*(unit_effects(program, unit).units for unit in called)) or subject.effects([node]).units
        )
        writers = {unit for unit in reached if _written_by(program, unit)}
        is_repeated = not called or any(isinstance(outer, _REPEATING) for outer in subject.ancestors(node))
        if writers and (writers & seen or is_repeated):
            return node
        seen |= writers
    for (read, name), owner in facts.loads.items():
        for unit in (unit for unit in seen if not modules_of(facts, owner).isdisjoint(unit.receivers())):
            if name in _written_by(program, unit) or name in state_of(program, modules_of(facts, owner)).cached:
                return read
    return None


def _written_by(program: Program, unit: Unit) -> set[str]:
    """Return the names of the state that a function writes on a module."""
    facts, effects, parameters = unit.facts, unit_effects(program, unit), unit.source.node.args.args
    if facts is None:
        return set()
    names = {s.name for s in effects.stores if s.name in state_of(program, modules_of(facts, s.owner)).carried}
    is_method = parameters and any(receiver.is_module for receiver in unit.receivers())
    return names.union(dict(_changed_in_place(facts, effects, parameters[0].arg)) if is_method else ())
