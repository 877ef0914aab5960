"""Phrases that the table and the page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rewriter.checker.results import CheckReport, Comparison, Site, TracerResult


def verdict(report: CheckReport) -> str:
    if report.mismatches:
        return "FAILED: the models differ"
    if failing := [row.tracer for row in report.tracers if row.rewritten.failed]:
        return f"FAILED: equal in eager mode, but not under {', '.join(failing)}"
    if not report.ok:
        return "FAILED: the models could not be compared"
    unverified = len(report.unverified)
    return f"OK, with {unverified} of {len(report.sites)} edits unverified" if unverified else "OK"


def cell_text(cell: TracerResult) -> str:
    parts: list[str] = [cell.status]
    if cell.graphs is not None:
        parts.append(_counted(cell.graphs, "graph"))
    if cell.breaks:
        parts.append(_counted(cell.breaks, "break"))
    if cell.recompiles:
        parts.append(_counted(cell.recompiles, "recompile"))
    if cell.difference is not None:
        parts.append(f"diff {number(cell.difference)}")
    return ", ".join(parts)


def calls_text(comparison: Comparison) -> str:
    return f"{comparison.calls} ({comparison.rejected} rejected)" if comparison.rejected else str(comparison.calls)


def site_text(site: Site) -> str:
    if site.verified:
        return "verified"
    return "unverified: never ran" if "line" in site.missing else f"unverified: the {site.missing[0]} never ran"


def number(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
