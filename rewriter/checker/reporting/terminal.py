"""The report as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rewriter.checker.reporting import wording

if TYPE_CHECKING:
    from rewriter.checker.results import CheckReport, Mismatch


def render_text(report: CheckReport) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    sections = [[f"{report.model} ({versions})"], _comparisons(report), list(_tracers(report)), list(_edits(report))]
    sections += [list(_mismatch(mismatch)) for mismatch in report.mismatches]
    if report.gaps:
        sections.append(["Not covered:", *(f"  {gap}" for gap in report.gaps)])
    tolerances = ", ".join(f"{name} {limit:g}" for name, limit in report.tolerances.items())
    sections.append([f"Relative tolerances: {tolerances}", wording.verdict(report)])
    text = "\n\n".join("\n".join(lines) for lines in sections if lines)
    # The folder of an installed package is long and says nothing.
    return re.sub(r"/\S*/(?:site|dist)-packages/", "", text)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _comparisons(report: CheckReport) -> list[str]:
    rows = [
        (c.name, c.status, wording.calls_text(c), wording.number(c.difference) if c.calls else "", c.detail)
        for c in report.comparisons
    ]
    return _table([("Eager", "Result", "Calls", "Difference", ""), *rows])


def _tracers(report: CheckReport) -> Iterator[str]:
    if not report.tracers:
        return
    rows = [
        (row.tracer, wording.result_text(row.original), wording.result_text(row.rewritten)) for row in report.tracers
    ]
    yield from _table([("Tracer", "Original", "Rewritten"), *rows])
    for row in report.tracers:
        results = {"original": row.original, "rewritten": row.rewritten}
        if (row.original.detail, row.original.place) == (row.rewritten.detail, row.rewritten.place):
            results = {"both": row.original}
        for role, result in results.items():
            if result.detail:
                yield f"  {row.tracer}, {role}: {result.detail}"
            if result.place:
                yield f"    at {result.place}"


def _edits(report: CheckReport) -> Iterator[str]:
    if report.sites:
        yield f"Edits: {len(report.sites) - len(report.unverified)} of {len(report.sites)} verified"
    for site in report.unverified:
        yield f"  {site.finding.place} [{site.finding.rule}] {wording.site_text(site)}"
    if report.refusals:
        yield "Left as it was:"
    for finding in report.refusals:
        yield f"  {finding.place} [{finding.rule}] {finding.reason}"


def _mismatch(mismatch: Mismatch) -> Iterator[str]:
    yield f"Mismatch in {mismatch.comparison}, on {mismatch.call}: {mismatch.message}"
    if mismatch.module:
        yield f"  first in: {mismatch.module}"
    if mismatch.source:
        yield f"  source: {mismatch.source}"
    for edit in mismatch.edits:
        yield f"  edit: {edit}"
    if mismatch.saved_calls:
        yield f"  calls that reproduce it: {mismatch.saved_calls}"
