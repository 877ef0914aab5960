"""The callers through which a submodule's state has to last, since they use it more than once in one call."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator

from rewriter.analysis.effects import callee_units, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Unit
from rewriter.analysis.references import Instance
from rewriter.analysis.state import State, modules_of
from rewriter.engine.subject import Subject

_REPEATING = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_Attributes = set[tuple[Instance, str]]
USED_AGAIN = "State that a submodule writes is used again in the same call."


def second_uses(subject: Subject, state: Callable[[Instance], State]) -> Iterator[tuple[ast.AST, bool]]:
    """Yield where the function may reach a submodule's state again, and whether it only reads that state there."""
    facts, own = subject.facts, set(subject.unit.receivers())
    stored = [module for module, names in subject.program.stored.items() if names and module not in own]
    if not any(state(module).carried or state(module).cached for module in stored if isinstance(module, Instance)):
        return
    carried: _Attributes = set()
    written: _Attributes = set()
    for node in subject.find(ast.Call, guarded=True):
        called = {unit for _, unit in callee_units(subject.program, facts, node)}
        # A container of torch's has no source to read, and may hold one module several times.
        is_container = not called and any(getattr(r, "is_module", False) for r in facts.value(node.func).references)
        reached = subject.effects([node]).units if is_container else _reached(subject, called)
        reads, writes = _uses([unit.facts for unit in reached if unit.facts is not None], state, own)
        lasting = {(module, name) for module, name in reads | writes if name in state(module).carried}
        is_repeated = is_container or any(isinstance(outer, _REPEATING) for outer in subject.ancestors(node))
        if lasting & carried or (lasting and is_repeated) or (reads - writes) & written:
            yield node, bool((reads - writes) & written & carried)
        carried, written = carried | lasting, written | writes
    for (read, name), owner in facts.loads.items():
        if any((module, name) in written for module in modules_of(facts, owner)):
            yield read, any((module, name) in carried for module in modules_of(facts, owner))


def _reached(subject: Subject, called: set[Unit]) -> set[Unit]:
    return called.union(*(unit_effects(subject.program, unit).units for unit in called))


def _uses(
    functions: Iterable[Facts], state: Callable[[Instance], State], skipped: set[Instance]
) -> tuple[_Attributes, _Attributes]:
    """Return the state that the functions read, and that which they write."""
    reads: _Attributes = set()
    writes: _Attributes = set()
    for facts in functions:
        places = [(reads, owner, name) for (_, name), owner in facts.loads.items()]
        for found, owner, name in (*places, *((writes, store.owner, store.name) for store in facts.stores.values())):
            modules = modules_of(facts, owner) - skipped
            found |= {(m, name) for m in modules if name in state(m).carried or name in state(m).cached}
    return reads, writes
