"""Repeats the edit of one function in a copy of it, which may differ in its names, comments and docstring."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Collection, Sequence

_WORD = re.compile(r"\w+")


@dataclasses.dataclass(frozen=True)
class Hunk:
    """`lines` take the place of the old lines from `start` up to `stop`."""

    start: int
    stop: int
    lines: tuple[str, ...]


def hunks_between(old: Sequence[str], new: Sequence[str]) -> list[Hunk]:
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [Hunk(a, b, tuple(new[c:d])) for kind, a, b, c, d in changes if kind != "equal"]


def apply_hunks(
    old: Sequence[str], hunks: Sequence[Hunk], target: Sequence[str], models: Collection[str]
) -> tuple[list[str], list[Hunk]]:
    """Return `target` with each hunk that fits, and the hunks that do not. A copy renames `models`."""
    ours, theirs = ([masked(line, models) for line in lines] for lines in (old, target))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    paired = {a + offset: b + offset for a, b, size in blocks for offset in range(size)}
    result = list(target)
    left: list[Hunk] = []
    for hunk in reversed(hunks):
        code = [index for index in range(hunk.start, hunk.stop) if _is_code(old[index])]
        if (span := _span(hunk, code, paired, old, target)) is None:
            left.insert(0, hunk)
            continue
        pairs = (zip(_WORD.findall(old[i]), _WORD.findall(target[paired[i]]), strict=False) for i in (*paired, *code))
        names = {word: other for pair in pairs for word, other in pair}
        result[span[0] : span[1]] = [_WORD.sub(lambda m, names=names: names.get(m[0], m[0]), x) for x in hunk.lines]  # type: ignore[misc]
    return result, left


def _span(
    hunk: Hunk, code: list[int], paired: dict[int, int], old: Sequence[str], target: Sequence[str]
) -> tuple[int, int] | None:
    """Return the lines of `target` that a hunk replaces, or `None` if its code is not there."""
    if hunk.start == len(old):
        return len(target), len(target)
    if not all(index in paired for index in code):
        return None
    if known := [paired[index] for index in range(hunk.start, hunk.stop) if index in paired]:
        is_same = sum(map(_is_code, target[known[0] : known[-1] + 1])) == len(code)
        return (known[0], known[-1] + 1) if is_same else None
    if hunk.start in paired and _is_code(old[hunk.start]):
        return paired[hunk.start], paired[hunk.start]
    above = hunk.start - 1
    return (paired[above] + 1, paired[above] + 1) if above in paired and _is_code(old[above]) else None


def _is_code(line: str) -> bool:
    return line.strip()[:1] not in ("", "#")


def masked(line: str, models: Collection[str]) -> str:
    """Replace each word that a copy may rename by `*`."""

    def mask(word: re.Match[str]) -> str:
        is_renamed = word[0][0].isupper() and word[0] not in ("True", "False", "None")
        return "*" if is_renamed or any(model in word[0] for model in models) else word[0]

    return _WORD.sub(mask, line)
