"""Rewrites each function of a program in the plainest tier that leaves it no blocker."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from rewriter.analysis.data_dependence import is_proxy
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts
from rewriter.analysis.optionals import deciding_places
from rewriter.analysis.program import Program, Unit, reachable
from rewriter.analysis.values import Value
from rewriter.engine.export_form import can_combine, combined
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome, Run
from rewriter.findings import Finding


def rewrite_program(program: Program, options: Options, export_apart: bool = False) -> Iterator[Outcome]:
    """Yield an outcome for each function that the rewrite may change, callees first.

    Each function is first rewritten without the emulator. If that leaves a blocker, it is rewritten again from its
    original text, with the emulator, and so are the functions that share emulated values or state with it.
    With `export_apart` and no target, such a function also gets a plain body for export and ONNX, where there is one.
    """
    units = [unit for unit in _callees_first(program) if program.editable(unit.source)]
    outcomes: dict[Unit, Outcome] = {}
    if options.plain or options.target != "fx":
        with program.without_emulator(options.tracers):
            _attempt(program, units, options, outcomes)
    if not options.plain:
        blocked = sharing_with(program, [unit for unit in units if unit not in outcomes or outcomes[unit].is_blocked])
        units = [unit for unit in units if unit in blocked]
        _attempt(program, units, options, outcomes)
        if export_apart and options.target is None:
            _add_export_forms(program, units, options, outcomes)
    yield from outcomes.values()


def _attempt(program: Program, units: list[Unit], options: Options, outcomes: dict[Unit, Outcome]) -> None:
    stuck: set[Unit] = set()
    for unit in units:
        outcomes[unit] = Run(program, unit, options, stuck).outcome()
        if any(f.status != "fixed" and "compile" in f.blocks for f in outcomes[unit].findings):
            stuck.add(unit)


def _add_export_forms(program: Program, units: list[Unit], options: Options, outcomes: dict[Unit, Outcome]) -> None:
    """Add the bodies for export. Functions that pass emulated values to each other get them all, or none."""
    pending = [unit for unit in units if any(finding.tier == "emulated" for finding in outcomes[unit].findings)]
    for_export = dataclasses.replace(options, target="export", also=("onnx",), tidy=False)
    neighbours = _neighbours(program) if pending else {}
    while pending:
        connected = reachable(pending[:1], lambda unit: neighbours[unit])
        pending = [unit for unit in pending if unit not in connected]
        group, exported = [unit for unit in units if unit in connected], dict[Unit, Outcome]()
        # Where the emulator leaves a blocker too, its proxies may reach code that takes only tensors.
        refused = _refused_functions(outcomes[unit] for unit in group)
        wanted = dataclasses.replace(for_export, also=("onnx", "compile")) if refused else for_export
        with program.without_emulator(wanted.tracers):
            _attempt(program, group, wanted, exported)
        edited = [unit for unit in group if outcomes[unit].is_edited or exported[unit].is_edited]
        if {unit for unit in group if exported[unit].is_blocked} <= refused:
            if all(can_combine(outcomes[unit], exported[unit]) for unit in edited):
                outcomes.update({u: combined(program, outcomes[u], exported[u], bool(refused)) for u in edited})


def _refused_functions(outcomes: Iterable[Outcome]) -> set[Unit]:
    """Return the functions that hold a blocker of both torch.compile and export."""
    return {
        outcome.unit
        for outcome in outcomes
        if any(f.status == "refused" and {"compile", "export"} <= set(f.blocks) for f in outcome.findings)
    }


def sharing_with(program: Program, units: Iterable[Unit]) -> set[Unit]:
    """Return the units, and all that exchange emulated values with them or share their state."""
    units = list(units)
    neighbours = _neighbours(program) if units else {}
    return reachable(units, lambda unit: neighbours[unit])


def _neighbours(program: Program) -> dict[Unit, set[Unit]]:
    """Map every unit to those that exchange emulated values with it directly, or share its state."""
    pairs: list[tuple[Unit, Unit]] = []
    for unit, facts in program.analysed():
        for node in facts.callees:
            inputs = facts.calls[node].inputs if node in facts.calls else ()  # type: ignore[index]
            if any(map(_needs_emulator, (*inputs, facts.value(node)))):
                pairs += [(unit, callee) for _, callee in callee_units(program, facts, node)]
        # A module's state is kept by all its methods together, and by the decorators around them.
        if facts.stores:
            owners = {owner for store in facts.stores.values() for owner in facts.value(store.owner).references}
            pairs += [(unit, other) for other, known in program.analysed() if _uses_any(other, known, owners)]
    neighbours = collections.defaultdict(set)
    for first, second in pairs:
        neighbours[first].add(second)
        neighbours[second].add(first)
    return neighbours


def _uses_any(unit: Unit, facts: Facts, owners: set[object]) -> bool:
    """Return whether the function is a method of one of `owners`, or reads or writes an attribute of one."""
    used = [unit.receivers(), *(facts.value(node).references for node in facts.owners())]
    return any(not owners.isdisjoint(found) for found in used)


def _needs_emulator(value: Value) -> bool:
    return is_proxy(value) or bool(value.named or deciding_places(value))


def survey(program: Program, unit: Unit, options: Options) -> list[Finding]:
    """Return the blockers that a first look shows in a function. Nothing is edited, so `fixed` means fixable."""
    if not options.is_torch_only:
        return Run(program, unit, options, set()).survey()
    with program.without_emulator(options.tracers):
        plain = Run(program, unit, options, set()).survey()
        if plain and options.plain:  # Whether there is a plain form shows only once the edits are made.
            return [finding for finding in Run(program, unit, options, set()).outcome().findings if finding.blocks]
    if not plain:
        return []
    # The emulator's rules name more causes, and know what can be fixed in the end.
    by_line = {finding.line: finding for finding in (*plain, *Run(program, unit, options, set()).survey())}
    return [finding for _, finding in sorted(by_line.items())]


def _callees_first(program: Program) -> list[Unit]:
    callees: dict[Unit, list[Unit]] = {unit: [] for unit in program.units.values()}
    for unit in callees:
        for caller in unit.callers:
            callees[caller].append(unit)
    ordered: dict[Unit, None] = {}
    seen: set[Unit] = set()
    pending = [(unit, False) for unit in callees]
    while pending:
        unit, is_ready = pending.pop()
        if is_ready:
            ordered[unit] = None
        elif unit not in seen:
            seen.add(unit)
            pending += [(unit, True), *((callee, False) for callee in callees[unit])]
    return list(ordered)
