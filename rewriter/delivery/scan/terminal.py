"""Diagnostics for a person to read."""

from __future__ import annotations

import collections
import os
import unicodedata
from collections.abc import Sequence

from rewriter.delivery.scan.diagnostic import FIXES, Diagnostic
from rewriter.reporting import counted

MAX_WIDTH = 160
_HELP = {"fixable": "`rewriter rewrite` or `rewriter diff` fixes this."}


def shown_path(path: str) -> str:
    """Return the path relative to the working folder, if it lies below that."""
    here = os.path.join(os.getcwd(), "")
    return path.removeprefix(here)


def concise(diagnostics: Sequence[Diagnostic]) -> str:
    return "".join(f"{_place(d)}: {d.rule} [{d.fix}] {_printable(d.message)} ({_blocks(d)})\n" for d in diagnostics)


def full(diagnostics: Sequence[Diagnostic]) -> str:
    return "".join(map(_block, diagnostics))


def statistics(diagnostics: Sequence[Diagnostic]) -> str:
    counts = collections.Counter((d.rule, d.fix) for d in diagnostics)
    width = max((len(rule) for rule, _ in counts), default=0)
    rows = sorted(counts.items(), key=lambda row: (-row[1], row[0]))
    return "".join(f"{count:6}  {rule:{width}}  {fix}\n" for (rule, fix), count in rows)


def summary(diagnostics: Sequence[Diagnostic], files: int) -> str:
    diagnostics = [d for d in diagnostics if d.blocks]  # The others are only hints.
    if not diagnostics:
        return f"No blockers in {counted(files, 'file')}."
    counts = collections.Counter(d.fix for d in diagnostics)
    kinds = ", ".join(f"{counts[fix]} {fix}" for fix in FIXES.values() if counts[fix])
    return f"Found {counted(len(diagnostics), 'blocker')} in {counted(files, 'file')}: {kinds}."


def _block(d: Diagnostic) -> str:
    gutter = " " * len(str(d.line + 1))
    text = d.excerpt[1]
    skipped = max(d.column - MAX_WIDTH // 2, 0) if len(text) > MAX_WIDTH else 0
    start, end = (_width(text[skipped : min(c - 1, skipped + MAX_WIDTH)]) for c in (d.column, d.end_column))
    lines = [f"{d.rule} [{d.fix}]: {_printable(d.message)}", f"{gutter}--> {_place(d)} in {d.function}", f"{gutter} |"]
    for number, line in enumerate(d.excerpt, d.line - 1):
        if line.strip():
            lines.append(f"{number:{len(gutter)}} | {_printable(line[skipped : skipped + MAX_WIDTH])}".rstrip())
        if number == d.line:
            lines.append(f"{gutter} | {' ' * start}{'^' * max(end - start, 1)}")
    advice = " ".join(filter(None, [_HELP.get(d.fix), d.help]))
    lines += [f"{gutter} |", f"{gutter} = {_blocks(d)}", *([f"{gutter} = help: {advice}"] if advice else [])]
    return "\n".join(lines) + "\n\n"


def _place(d: Diagnostic) -> str:
    return f"{_printable(shown_path(d.path))}:{d.line}:{d.column}"


def _blocks(d: Diagnostic) -> str:
    return f"blocks: {', '.join(d.blocks) or 'nothing'}"


def _printable(text: str) -> str:
    """Replace control characters, so that source text cannot steer the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    shown = _printable(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in shown)
