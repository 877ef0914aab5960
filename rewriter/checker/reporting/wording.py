"""Phrases that the table and the page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.reporting import counted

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


def result_text(result: TracerResult) -> str:
    parts: list[str] = [result.status]
    if result.graphs is not None:
        parts.append(counted(result.graphs, "graph"))
    if result.breaks:
        parts.append(counted(result.breaks, "break"))
    if result.recompiles:
        parts.append(counted(result.recompiles, "recompile"))
    if result.difference is not None:
        parts.append(f"diff {number(result.difference)}")
    return ", ".join(parts)


def calls_text(comparison: Comparison) -> str:
    return f"{comparison.calls} ({comparison.rejected} rejected)" if comparison.rejected else str(comparison.calls)


def site_text(site: Site) -> str:
    if site.verified:
        return "verified"
    return "unverified: never ran" if "line" in site.missing else f"unverified: the {site.missing[0]} never ran"


def number(value: float) -> str:
    return f"{value:.1e}" if value else "0"
