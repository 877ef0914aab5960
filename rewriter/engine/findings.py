"""Turns the answers of rules into findings, and an edited function into its diff."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Sequence

from rewriter.analysis.program import Unit
from rewriter.engine.draft import Draft
from rewriter.engine.rule import Edit, Refusal, Rule
from rewriter.engine.subject import Subject
from rewriter.findings import Finding, Status
from rewriter.tracers import EVERY_TRACER


def status_of(answer: Edit | Refusal, allows_unsafe: bool) -> Status:
    if isinstance(answer, Refusal):
        return "refused"
    return "unsafe" if answer.assumes and not allows_unsafe else "fixed"


def finding_for(subject: Subject, rule: Rule, answer: Edit | Refusal) -> Finding:
    """Describe a rule's answer, at its place in the original file."""
    (path, line), source = subject.place(answer.at), subject.unit.source
    text = source.module.lines[line - 1]
    is_unchanged = subject.draft.lines[answer.at.lineno - 1] == text  # type: ignore[attr-defined]
    column = subject.draft.start_of(answer.at)[1] if is_unchanged else len(text) - len(text.lstrip())
    blocks = rule.blocks if answer.blocks is None else answer.blocks
    is_stated = isinstance(answer, Refusal) and answer.blocks is not None
    blocks = tuple(t for t in blocks if is_stated or t not in subject.facts.excluded.get(answer.at, ()))
    status, reason, advice, note = status_of(answer, subject.options.unsafe), answer.reason, "", ""
    if isinstance(answer, Refusal):
        advice = answer.advice
        tested = answer.at.test if isinstance(answer.at, (ast.If, ast.While, ast.Assert, ast.IfExp)) else answer.at
        # Where only a guess said that this is a tensor, the refusal still takes edits back, but is not reported.
        if tested in subject.facts.guesses:
            reason = ""
    else:
        assumption = f"The rewrite assumes that {answer.assumes}." if answer.assumes else ""
        if status == "unsafe":
            advice = f"{assumption} If that holds, ask for unsafe rewrites."
        else:
            note = f"{assumption} {answer.note}".strip()
    return Finding(rule.name, path, line, column, source.qualname, status, reason, advice, note, blocks)


def internal_failure(unit: Unit, reason: str, advice: str) -> Finding:
    source = unit.source
    place = (source.module.path, source.node.lineno, source.node.col_offset, source.qualname)
    return Finding("internal", *place, "refused", reason, advice, blocks=EVERY_TRACER)


def distinct(fixed: list[Finding], left: list[Finding]) -> list[Finding]:
    """Return each edit once, and one reason for each line that is left."""
    edits = {(finding.rule, finding.line): finding for finding in fixed[::-1]}
    reasons = {finding.line: finding for finding in sorted(left, key=lambda finding: not finding.blocks)[::-1]}
    return sorted([*list(edits.values())[::-1], *reasons.values()], key=lambda finding: finding.line)


def diff_between(unit: Unit, draft: Draft, setup: Sequence[str]) -> str:
    """Return a unified diff from the function's original text to `draft`, and what `__init__` gains."""
    original = Draft.of(unit.source)
    path, shift = unit.source.module.path, original.first - 1
    lines = difflib.unified_diff(original.own_lines, draft.own_lines, path, path, lineterm="")
    shifted = [re.sub(r"(?<= [-+])\d+", lambda m: str(int(m[0]) + shift), x) if x[:2] == "@@" else x for x in lines]
    added = ["@@ at the end of __init__ @@", *(f"+{line}" for text in setup for line in text.split("\n"))]
    return "\n".join([*(shifted or [f"--- {path}", f"+++ {path}"]), *(added if setup else [])]) + "\n"
