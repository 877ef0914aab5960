"""Leaves a patch's lines as `ruff format` would."""

from __future__ import annotations

import subprocess

from ruff.__main__ import find_ruff_bin

from rewriter.engine.draft import Draft
from rewriter.engine.formatting import formatted
from rewriter.sources.module import SourceModule


def ruff_formatted(text: str, line_length: int) -> str | None:
    """Return the formatted text, or `None` if ruff rejects the text or the length."""
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--line-length", str(line_length), "-"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    return None if done.returncode else done.stdout.decode()


def as_new_code(text: str, line_length: int) -> str:
    return ruff_formatted(text, line_length) or text


def kept_formatted(old: str, new: str, line_length: int) -> str:
    """Format the new text if the old one was formatted, so that only the edited lines change."""
    return as_new_code(new, line_length) if ruff_formatted(old, line_length) == old else new


def rewrapped(old: SourceModule, new: SourceModule, line_length: int) -> list[str]:
    """Return the lines of `new`, with those that `old` lacks wrapped afresh, for files that ruff has not seen."""
    lines, originals = list(new.lines), {source.qualname: source for source in old.functions.values()}
    known = set(old.lines)
    for edited in reversed([f for f in new.functions.values() if not f.is_nested and f.qualname in originals]):
        draft = Draft.of(edited)
        if not known.issuperset(draft.own_lines):
            original = Draft.of(originals[edited.qualname])
            lines[draft.first - 1 : draft.last] = formatted(draft, original, line_length).own_lines
    return lines
