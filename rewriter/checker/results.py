"""What a check found."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from rewriter.findings import Finding

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One kind of use, such as padding or gradients, in eager mode."""

    name: str
    status: Literal["equal", "differs", "not run"]
    calls: int = 0
    rejected: int = 0
    """How many of the calls both models refused."""
    difference: float = 0.0
    """The largest one, relative to the size of the tensor that it was found in."""
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Mismatch:
    comparison: str
    call: str
    message: str
    module: str = ""
    """The first submodule whose output differs."""
    source: str = ""
    """Where that submodule's `forward` is defined."""
    edits: tuple[str, ...] = ()
    saved_calls: str = ""
    """A safetensors file with the calls that lead to the mismatch."""


@dataclasses.dataclass(frozen=True)
class Site:
    """An edit, and how much of the original code at its place the compared calls ran."""

    finding: Finding
    missing: tuple[str, ...]
    """Among `line`, `true side` and `false side`."""

    @property
    def verified(self) -> bool:
        return not self.missing


@dataclasses.dataclass(frozen=True)
class TracerResult:
    """One model under one tracer. `pinned` is right, but had to be traced again for another size."""

    status: Literal["ok", "pinned", "fails", "wrong", "not run"]
    detail: str = ""
    place: str = ""
    """The model's own line, where tracing failed."""
    difference: float | None = None
    graphs: int | None = None
    breaks: int | None = None
    recompiles: int | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("fails", "wrong")


@dataclasses.dataclass(frozen=True)
class TracerRow:
    tracer: str
    original: TracerResult
    rewritten: TracerResult


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport:
    model: str
    comparisons: tuple[Comparison, ...]
    mismatches: tuple[Mismatch, ...] = ()
    tracers: tuple[TracerRow, ...] = ()
    sites: tuple[Site, ...] = ()
    refusals: tuple[Finding, ...] = ()
    gaps: tuple[str, ...] = ()
    """What the check did not cover."""
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Return whether the first comparison ran, nothing differed, and no tracer failed on the rewritten model."""
        statuses = [comparison.status for comparison in self.comparisons]
        is_equal = statuses[:1] == ["equal"] and "differs" not in statuses
        return is_equal and not any(row.rewritten.failed for row in self.tracers)

    @property
    def unverified(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if not site.verified)

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for entry, site in zip(fields["sites"], self.sites, strict=True):
            entry["verified"] = site.verified
        return {"format_version": FORMAT_VERSION, "ok": self.ok, **fields}

    def to_html(self) -> str:
        from rewriter.checker.reporting.page import render_page

        return render_page(self)

    def __bool__(self) -> bool:
        """Return `ok`, so that `assert check(a, b)` cannot pass by accident."""
        return self.ok

    def __repr__(self) -> str:
        from rewriter.checker.reporting.terminal import render_text

        return render_text(self)
