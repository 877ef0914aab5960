"""What `rewriter.report` returns."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence

from rewriter.errors import RewriteWarning
from rewriter.findings import Finding

_LISTED = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Each edit and each refusal. Printed, it shows them function by function, with the diff."""

    findings: tuple[Finding, ...]
    trials: tuple[tuple[str, str, str], ...] = ()
    """For each tracer that was tried, its name, the status and the details."""

    @property
    def edits(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status == "fixed")

    @property
    def refusals(self) -> tuple[Finding, ...]:
        """Return the blockers that remain."""
        return tuple(finding for finding in self.findings if finding.remains)

    @property
    def summary(self) -> str:
        """Return the numbers of edits and refusals, and of the edits in each tier."""
        counts = collections.Counter(finding.tier for finding in self.edits)
        tiers = ", ".join(f"{counts[tier]} {tier}" for tier in ("plain", "helper", "emulated") if counts[tier])
        return f"{len(self.edits)} edited, {len(self.refusals)} refused" + (f" (edits: {tiers})" if tiers else "")

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __str__(self) -> str:
        tried = [f"{name}: {status}" + (f" ({detail})" if detail else "") for name, status, detail in self.trials]
        sections = ["\n".join([self.summary, *tried, f"No {'other ' if tried else ''}tracer was tried."])]
        for (path, function), group in itertools.groupby(self.findings, key=lambda f: (f.path, f.function)):
            findings, lines = list(group), [f"{function} ({path})"]
            for finding in findings:
                status = "left" if finding.status == "refused" and not finding.blocks else finding.status
                lines.append(f"  {finding.place}: {status} [{finding.rule}] {finding.explanation}")
                lines += [f"      {text}" for text in (finding.advice, finding.note) if text]
            diff = next((finding.diff for finding in findings if finding.diff), "")
            sections.append("\n".join(lines) + textwrap.indent(f"\n\n{diff}".rstrip(), "  "))
        return "\n\n".join(sections)

    __repr__ = __str__


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def warn_of(refusals: Sequence[Finding]) -> None:
    """Give one warning for all the refusals, if there are any, to the caller of the calling function."""
    if refusals:
        lines = [f"{len(refusals)} place(s) were left as they are, and may stop a tracer:"]
        lines += map(str, refusals[:_LISTED])
        if len(refusals) > _LISTED:
            lines.append("See rewriter.report(model) for the rest.")
        warnings.warn("\n".join(lines), RewriteWarning, stacklevel=3)
