"""Applies the JAX rules to a file."""

from __future__ import annotations

import copy
import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program, Unit
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome, Run, skipped_lines
from rewriter.findings import Finding
from rewriter.jax_source.program import TOP_LEVEL, JaxProgram, analyse_file, top_level
from rewriter.jax_source.resolver import is_helper
from rewriter.jax_source.subject import FileDraft, JaxSubject
from rewriter.sources.module import SourceFunction, SourceModule


def rewrite_jax_file(module: SourceModule, options: Options, of_torch: Program) -> Outcome:
    """Rewrite a whole file as one draft. The functions that the program `of_torch` runs are left alone."""
    unit, draft = Unit(top_level(module)), FileDraft.of_module(module)
    if not options.rules_for(unit.source, "jax"):
        return Outcome(unit, draft, None)
    return _FileRun(unit, draft, options, of_torch).outcome()


class _FileRun(Run):
    program: JaxProgram

    def __init__(self, unit: Unit, draft: FileDraft, options: Options, of_torch: Program) -> None:
        self.module = unit.source.module
        # The library records which files were read, and a scan's cache depends on that.
        self._latest = analyse_file(self.module, getattr(of_torch.resolver, "library", None))
        super().__init__(self._latest, self._latest.units[self._latest.top], options, set())
        self.original, self.rules = draft, options.rules_for(unit.source, "jax")
        self.skipped = {line for node in draft.node.body for line in skipped_lines(_part(draft, node))}
        for source in self.module.functions.values():
            if source in of_torch.units or options.skips(source):
                self.skipped.update(_lines_of(source))

    def outcome(self) -> Outcome:
        outcome = super().outcome()
        draft = _with_spaced_helpers(outcome.draft) if outcome.is_edited else outcome.draft
        failed = [unit for unit in self.program.units.values() if unit.failure and unit.source.module is self.module]
        failures = [
            f
            for unit in failed
            if unit is not self.unit
            for f in Run(self.program, unit, self.options, set()).outcome().findings
        ]
        findings = [self._located(finding, draft) for finding in (*outcome.findings, *failures)]
        return dataclasses.replace(outcome, draft=draft, findings=tuple(findings))

    def _subject(self, draft: Draft, facts: Facts) -> JaxSubject:
        assert isinstance(draft, FileDraft)
        if draft is not self.original and draft.module is not self._latest.module:
            self._latest = analyse_file(draft.module)
        return JaxSubject(self.program if draft is self.original else self._latest, draft, self.options)

    def _analysed(self, draft: Draft) -> Facts:
        """Return empty facts: `_subject` analyses the file again, since an edit changes what other functions get."""
        return Facts(draft.node)

    def _located(self, finding: Finding, draft: Draft) -> Finding:
        """Name the function that holds the place, and show only the part of the diff that is about it."""
        holders = [source for source in self.module.functions.values() if finding.line in _lines_of(source)]
        lines = _lines_of(holders[0]) if holders else range(finding.line, finding.line + 1)
        diff = _diff_near(self.module, draft, lines) if finding.diff else ""
        return dataclasses.replace(finding, function=holders[-1].qualname if holders else TOP_LEVEL, diff=diff)


def _part(draft: Draft, statement: Any) -> Draft:
    if not hasattr(statement, "decorator_list"):  # A draft starts at its node's first decorator.
        statement = copy.copy(statement)
        statement.decorator_list = []
    return Draft(statement, draft.lines)


def _lines_of(source: SourceFunction) -> range:
    return range(source.first_line, (source.node.end_lineno or 0) + 1)


def _diff_near(module: SourceModule, draft: Draft, lines: range) -> str:
    kept, is_near = [], True
    for line in difflib.unified_diff(module.lines, list(draft.lines), module.path, module.path, lineterm=""):
        if line.startswith("@@"):
            first, _, count = line.split()[1][1:].partition(",")
            is_near = int(first) < lines.stop and lines.start <= int(first) + int(count or 1)
        if is_near:
            kept.append(line)
    return "\n".join(kept) + "\n"


def _with_spaced_helpers(draft: Draft) -> Draft:
    """Put two blank lines around each added helper, as formatters do for a function at the top level."""
    wanted: dict[int, int] = {}
    for node in filter(is_helper, draft.node.body):
        for line, step in ((node.lineno - 1, -1), ((node.end_lineno or 0) + 1, 1)):
            nearby = [n for n in (line, line + step) if 0 < n <= len(draft.lines)]
            blank = next((i for i, n in enumerate(nearby) if draft.lines[n - 1].strip()), 2)
            wanted[line + 1 - blank if step < 0 else line] = 2 - blank
    splices = [Splice((line, 0), (line, 0), "\n" * count) for line, count in wanted.items() if count]
    return draft.spliced(splices) if splices else draft


def jax_outcomes(program: Program, options: Options) -> Iterator[Outcome]:
    """Yield an outcome for each file that holds JAX code."""
    for module in program.jax_modules:
        yield rewrite_jax_file(module, options, program)
