"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

import dataclasses
import importlib.resources
import itertools
from typing import TYPE_CHECKING

import jinja2

from rewriter.checker.reporting import wording

if TYPE_CHECKING:
    from rewriter.checker.results import CheckReport, Site


@dataclasses.dataclass(frozen=True)
class DiffRow:
    before: str | None
    after: str | None
    changed: bool


def render_page(report: CheckReport) -> str:
    source = importlib.resources.files("rewriter.templates").joinpath("check_report.html.j2").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    functions: dict[tuple[str, str], list[Site]] = {}
    for site in report.sites:
        functions.setdefault((site.finding.function, site.finding.diff), []).append(site)
    edits = [(function, sites, side_by_side(diff)) for (function, diff), sites in functions.items()]
    return environment.from_string(source).render(report=report, edits=edits, wording=wording)


def side_by_side(diff: str) -> list[DiffRow]:
    rows = []
    hunks = itertools.dropwhile(lambda line: not line.startswith("@@"), diff.splitlines())
    for changed, group in itertools.groupby(hunks, key=lambda line: line.startswith(("-", "+"))):
        lines = list(group)
        if changed:
            removed, added = ([line[1:] for line in lines if line[0] == sign] for sign in "-+")
            rows += [DiffRow(before, after, True) for before, after in itertools.zip_longest(removed, added)]
        else:
            texts = ("…" if line.startswith("@@") else line[1:] for line in lines)
            rows += [DiffRow(text, text, False) for text in texts]
    return rows[1:]
