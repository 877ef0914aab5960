"""Rewrites one file for a patch: only the functions that hold a blocker, and those that have to go along."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from rewriter.analysis.contracts import UPSTREAM_HELPERS
from rewriter.analysis.program import Evidence
from rewriter.analysis.text_resolver import analyse_text
from rewriter.delivery.module_text import edited_text
from rewriter.delivery.patch.repository import Repository
from rewriter.engine.draft import Draft
from rewriter.engine.driver import rewrite_program, sharing_with, survey
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome
from rewriter.errors import UsageError
from rewriter.findings import Finding
from rewriter.jax_source.driver import jax_outcomes
from rewriter.sources.discovery import Importers
from rewriter.sources.library import read_module
from rewriter.sources.module import SourceFunction, SourceModule


@dataclasses.dataclass(frozen=True)
class FileEdits:
    functions: dict[SourceFunction, list[str]]
    """The new lines of each function that changes."""
    findings: list[Finding]
    whole: Draft | None = None
    """The file as the JAX rules left it, if they changed it."""
    setups: dict[SourceFunction, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """For a method or a decorator, what `__init__` has to gain in each class that gets the edited code."""


def edit_file(
    module: SourceModule,
    repository: Repository,
    options: Options,
    allowed: Callable[[SourceFunction], bool],
    evidence: Evidence,
) -> FileEdits:
    """Rewrite the functions of `module` that are `allowed`, and keep the edits that a blocker needs."""

    def editable(source: SourceFunction) -> bool:
        return source.module is module and not module.is_carried(source.node) and allowed(source)

    offered = tuple(name for name in UPSTREAM_HELPERS if repository.offers(name, module))
    options = dataclasses.replace(options, library_helpers=offered, edits_users=True)
    program = analyse_text([module], everything=True, editable=editable, evidence=evidence.about(module.path))
    units = [unit for unit in program.units.values() if editable(unit.source)]
    blocked = {unit for unit in units if survey(program, unit, options)}
    of_jax = list(jax_outcomes(program, options))
    outcomes = list(rewrite_program(program, options)) if blocked or options.tidy else []
    needed = sharing_with(program, blocked)
    kept = [outcome for outcome in outcomes if options.tidy or outcome.unit in needed]
    findings = sorted((finding for o in (*kept, *of_jax) for finding in o.findings), key=lambda finding: finding.line)
    setups = {outcome.unit.source: outcome.setup for outcome in kept if _needs_setup(outcome)}
    kept = [dataclasses.replace(o, setup=()) if o.unit.source in setups else o for o in kept]
    edited = SourceModule(edited_text(module, kept, options), module.path, module.name)
    before, after = ([f for f in side.functions.values() if not f.is_nested] for side in (module, edited))
    pairs = [(old, Draft.of(new).own_lines) for old, new in zip(before, after, strict=True)]
    changed = {old: lines for old, lines in pairs if lines != Draft.of(old).own_lines}
    whole = next((outcome.draft for outcome in of_jax if outcome.is_edited), None)
    return FileEdits(changed, findings, whole, setups)


def _needs_setup(outcome: Outcome) -> bool:
    """Return whether a plain fix reads what it adds to `__init__`. The emulator also works without its additions."""
    fixes = [finding for finding in outcome.findings if finding.status == "fixed" and finding.blocks]
    return bool(outcome.setup and fixes) and all(finding.tier != "emulated" for finding in fixes)


class Reach:
    """Which functions of a file of helpers some forward pass calls."""

    def __init__(self) -> None:
        self.importers = Importers()
        self._called: dict[str, set[tuple[str, str]]] = {}

    def in_helpers(self, module: SourceModule) -> set[str]:
        calls = (call for path in self.importers.of(module.path) for call in self._called_from(path))
        return {qualname for name, qualname in calls if name == module.name}

    def _called_from(self, path: str) -> set[tuple[str, str]]:
        if path not in self._called:
            self._called[path] = set()
            with contextlib.suppress(UsageError):
                programs = analyse_text([read_module(path)]).with_summaries()
                self._called[path] = {(s.module.name, s.qualname) for program in programs for s in program.units}
        return self._called[path]
