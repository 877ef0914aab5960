"""Where the attributes of a module are read and written, and which of those places run before or after some code."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from rewriter.analysis.effects import callee_units, unit_effects
from rewriter.analysis.facts import Facts, Store
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Instance
from rewriter.analysis.state import modules_of
from rewriter.sources.module import blocks_of, parents_in


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    facts: Facts
    node: ast.AST
    name: str
    """The stem of the attribute's name."""
    modules: set[Instance]
    store: Store | None = None


def stem(pattern: str) -> str:
    """Return the name without a computed prefix: for two callers, `f"{kind}_table"` and `table` hold one thing."""
    return pattern.rpartition("*")[2].lstrip("_") if "*" in pattern else pattern


def loaded_name(facts: Facts, node: ast.AST) -> str | None:
    """Return the stem of the attribute of a module that `node` reads."""
    return next((use.name for use in _uses(facts) if use.node is node and use.store is None), None)


def _uses(facts: Facts) -> Iterator[Use]:
    places = [(node, name, owner, None) for (node, name), owner in facts.loads.items()]
    for node, name, owner, store in (*places, *((s.node, s.name, s.owner, s) for s in facts.stores.values())):
        if modules := modules_of(facts, owner):
            yield Use(facts, node, stem(name), modules, store)


def uses_of(program: Program, unit: Unit, facts: Facts, modules: set[Instance]) -> list[Use]:
    """Return the uses in the whole program. `facts` are those of the present text of `unit`."""
    every = [facts, *(known for other, known in program.analysed() if other is not unit)]
    return [use for known in every for use in _uses(known) if use.modules & modules]


def uses_in(program: Program, facts: Facts, nodes: Iterable[ast.AST], without: Unit | None = None) -> list[Use]:
    """Return the uses in `nodes` and in all that they call. Calls that lead to `without` are not followed."""
    inside: set[ast.AST] = set()
    units: set[Unit] = set()
    pending = [node for node in nodes if not isinstance(node, ast.FunctionDef)]
    while pending:
        if (node := pending.pop()) in inside:
            continue
        inside.add(node)
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Name):
            pending += facts.nested_functions(node)
        called = {unit for _, unit in callee_units(program, facts, node)}
        called |= {inner for unit in called for inner in unit_effects(program, unit).units}
        if without not in called:
            units |= called
    own = [use for use in _uses(facts) if use.node in inside]
    return [*own, *(use for unit in units if unit.facts is not None for use in _uses(unit.facts))]


def uses_around(program: Program, unit: Unit, facts: Facts, span: Sequence[ast.stmt]) -> tuple[list[Use], list[Use]]:
    """Return the uses that a call of the model may run before the statements in `span`, and those after them."""
    before: list[Use] = []
    after: list[Use] = []
    pending: list[tuple[Unit, Facts, ast.AST, ast.AST]] = [(unit, facts, span[0], span[-1])]
    seen: set[ast.AST] = set()
    while pending:
        current, known, first, last = pending.pop()
        scope, earlier, later = _neighbours(known.function, first, last)
        before += uses_in(program, known, earlier, unit)
        after += uses_in(program, known, later, unit)
        if scope not in seen:
            seen.add(scope)
            pending += [(*site, site[-1]) for site in _call_sites(program, current, known, scope)]
    return before, after


def _neighbours(function: ast.AST, first: ast.AST, last: ast.AST) -> tuple[ast.AST, list[ast.AST], list[ast.AST]]:
    """Return the function around the code, and what may run before and after the code in there."""
    parents = parents_in(function)
    earlier: list[ast.AST] = [*first.args, *first.keywords] if isinstance(first, ast.Call) else []
    later: list[ast.AST] = []
    while not isinstance(first, ast.FunctionDef):
        parent = parents[first]
        blocks = blocks_of(parent) if isinstance(parent, ast.stmt) else []
        others = [child for child in ast.iter_child_nodes(parent) if child is not first]
        if block := next((block for block in blocks if first in block), None):
            earlier += block[: block.index(first)]  # type: ignore[arg-type]
            later += block[block.index(last) + 1 :]  # type: ignore[arg-type]
            # Of an `if`, only the test runs too.
            others = [parent.test] if isinstance(parent, ast.If) else [node for node in others if node not in block]
        if not isinstance(parent, ast.FunctionDef):
            earlier += others
        first = last = parent
    return first, earlier, later


def _call_sites(program: Program, unit: Unit, facts: Facts, scope: ast.AST) -> list[tuple[Unit, Facts, ast.AST]]:
    """Return the calls of the function `scope`.

    A nested function that its own unit does not call is a decorator's wrapper, which the unit's callers run.
    """
    sites: list[tuple[Unit, Facts, ast.AST]] = [
        (unit, facts, node) for node in facts.calls if scope in facts.nested_functions(node.func)
    ]
    return sites or [
        (caller, caller.facts, node)
        for caller in unit.callers
        if caller.facts is not None
        for node in caller.facts.callees
        if any(callee is unit for _, callee in callee_units(program, caller.facts, node))
    ]
