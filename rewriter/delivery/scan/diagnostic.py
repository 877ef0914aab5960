"""One blocker, as a scan shows it."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Iterable

from rewriter.engine.draft import Draft
from rewriter.findings import Finding
from rewriter.sources.module import SourceFunction
from rewriter.tracers import EVERY_TRACER

FIXES = {"fixed": "fixable", "unsafe": "unsafe", "refused": "manual"}
_EFFORT = list(FIXES.values())


@dataclasses.dataclass(frozen=True, order=True)
class Diagnostic:
    """`line` and the columns count from 1, in characters. `end_column` is the first one past the mark."""

    path: str
    line: int
    column: int
    end_column: int
    rule: str
    function: str
    fix: str
    """`fixable`, `unsafe` or `manual`."""
    blocks: tuple[str, ...]
    message: str
    help: str
    excerpt: tuple[str, ...]
    """The line, between the one before and the one after."""

    @classmethod
    def of(cls, finding: Finding, source: SourceFunction) -> Diagnostic:
        lines = ["", *source.module.lines[max(finding.line - 2, 0) : finding.line + 1], ""]
        excerpt = tuple(lines[:3] if finding.line == 1 else lines[1:4])
        end = _end_of_mark(finding, Draft.of(source))
        place = (os.path.abspath(finding.path), finding.line, finding.column + 1, end + 1)
        details = (finding.blocks, finding.reason, finding.advice or finding.note, excerpt)
        return cls(*place, finding.rule, finding.function, FIXES[finding.status], *details)


def _end_of_mark(finding: Finding, draft: Draft) -> int:
    """Return the end of the test or the expression that starts at the finding, within its first line."""
    place, text = (finding.line, finding.column), draft.lines[finding.line - 1]
    pending: list[ast.AST] = [draft.node]
    quoted, found = finding.reason.partition("`")[2].partition("`")[0], []
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.stmt, ast.expr)) and node.lineno == finding.line and draft.start_of(node) == place:
            if isinstance(node, (ast.If, ast.While, ast.Assert, ast.For)):
                found.append(node.iter if isinstance(node, ast.For) else node.test)
            elif isinstance(node, ast.expr):
                found.append(node)
        pending += [child for child in ast.iter_child_nodes(node) if _may_cover(child, finding.line)]
    # `x.nonzero()` and `x.nonzero().sum()` start alike. The message quotes the one that is meant.
    marked = next((node for node in found if ast.unparse(node) == quoted), found[0] if found else None)
    line, column = draft.end_of(marked) if marked is not None else (0, 0)
    return column if line == finding.line else len(text.rstrip())


def _may_cover(node: ast.AST, line: int) -> bool:
    """Return whether a node spans the line. Some nodes, such as a comprehension's `for`, have no position."""
    return getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line)


def each_place_once(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Merge the diagnostics of each line. It gets the hardest verdict, and all the tracers that it blocks."""
    kept: dict[tuple[str, int], Diagnostic] = {}
    for new in sorted(set(diagnostics), key=lambda d: (d.path, d.line, -_EFFORT.index(d.fix), d)):
        old = kept.setdefault((new.path, new.line), new)
        if not set(new.blocks) <= set(old.blocks):
            blocks = tuple(tracer for tracer in EVERY_TRACER if tracer in old.blocks or tracer in new.blocks)
            kept[new.path, new.line] = dataclasses.replace(old, blocks=blocks)
    return list(kept.values())
