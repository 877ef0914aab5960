"""Rewrites source files: splices the edited functions, and what `__init__` gains, into each module's text."""

from __future__ import annotations

import dataclasses
import difflib
import re
import shlex
from typing import NamedTuple

from rewriter.analysis.text_resolver import analyse_text
from rewriter.delivery.imports import with_needed_imports
from rewriter.delivery.module_text import CHANGE_NOTICE, edited_text
from rewriter.engine.driver import rewrite_program, survey
from rewriter.engine.options import Options
from rewriter.findings import Finding
from rewriter.jax_source.driver import jax_outcomes
from rewriter.sources.module import SourceModule

_MAX_PASSES = 5


class Rewritten(NamedTuple):
    text: str
    findings: tuple[Finding, ...]
    """Those whose `path` is another file's are blockers in code that this one calls."""


def rewrite_module(module: SourceModule, options: Options, look_elsewhere: bool = True) -> Rewritten:
    """Rewrite in passes until one changes nothing: an edit can change what is known of other functions."""
    text, findings = one_pass(module, options, look_elsewhere)
    before = module.text
    for _ in range(_MAX_PASSES):
        if text == before:
            return Rewritten(text, findings)
        before = text
        text, later = one_pass(SourceModule(before, module.path, module.name), options, look_elsewhere=False)
        findings = findings if text == before else _merged(findings, later, module, before)
    reason, advice = "The edits do not settle.", "Please report this."
    unsettled = Finding("internal", module.path, 1, 0, "<module>", "refused", reason, advice)
    return Rewritten(text, findings if text == before else (*findings, unsettled))


def _merged(
    findings: tuple[Finding, ...], later: tuple[Finding, ...], module: SourceModule, text: str
) -> tuple[Finding, ...]:
    """Add the edits of a later pass over `text`, and drop the refusals of functions that have none left."""
    origins = []
    for _, start, end, first, last in difflib.SequenceMatcher(None, module.lines, text.split("\n")).get_opcodes():
        origins += [max(min(start + step + 1, end), 1) for step in range(last - first)]
    edits = [dataclasses.replace(f, line=origins[f.line - 1]) for f in later if f.status == "fixed"]
    fixed_functions = {f.function for f in edits} - {f.function for f in later if f.status == "refused"}
    kept = [f for f in findings if f.status != "refused" or f.path != module.path or f.function not in fixed_functions]
    return tuple(
        sorted([*kept, *edits], key=lambda f: (f.path != module.path, f.line if f.path == module.path else 0))
    )


def one_pass(module: SourceModule, options: Options, look_elsewhere: bool) -> Rewritten:
    program = analyse_text([module], everything=True)
    outcomes = [*rewrite_program(program, options), *jax_outcomes(program, options)]
    findings = sorted((finding for outcome in outcomes for finding in outcome.findings), key=lambda f: f.line)
    if look_elsewhere:
        for part in program.with_summaries():
            units = [unit for unit, _ in part.analysed() if unit.source.module is not module]
            findings += [_elsewhere(finding) for unit in units for finding in survey(part, unit, options)]
    findings = list(dict.fromkeys(findings))
    return Rewritten(with_needed_imports(module, edited_text(module, outcomes, options)), tuple(findings))


def _elsewhere(finding: Finding) -> Finding:
    command = f"rewriter rewrite {shlex.quote(finding.path)} --in-place"
    advice = f"It is in another file: run `{command}`, or `rewriter package` on the model."
    return dataclasses.replace(finding, status="refused", advice=advice) if finding.status == "fixed" else finding


def with_notice(text: str) -> str:
    """Add a notice of the change below a licence header, as licences such as Apache's ask."""
    lines = text.split("\n")
    end = next((index for index, line in enumerate(lines) if line.strip() and not line.startswith("#")), len(lines))
    header = [index for index in range(end) if lines[index].startswith("#")]
    if CHANGE_NOTICE in lines[:end] or not re.search("copyright|licen[cs]e", "\n".join(lines[:end]), re.IGNORECASE):
        return text
    return "\n".join([*lines[: header[-1] + 1], CHANGE_NOTICE, *lines[header[-1] + 1 :]])
