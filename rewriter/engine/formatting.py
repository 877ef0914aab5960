"""Formats the lines that an edit wrote, and no others."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.engine.draft import Draft, Splice
from rewriter.sources.module import blocks_of


def formatted(draft: Draft, original: Draft, line_length: int) -> Draft:
    known = set(original.own_lines)
    splices = [s for node in ast.walk(draft.node) for s in _wrapped(draft, node, known, line_length)]
    draft = draft.spliced(splices) if splices else draft
    spaces = {splice for node in ast.walk(draft.node) for splice in _spaced(draft, node, known)}
    return draft.spliced(list(spaces)) if spaces else draft


def _wrapped(draft: Draft, node: ast.AST, known: set[str], line_length: int) -> Iterator[Splice]:
    """Yield a splice that wraps a simple statement, or the header of a compound one, as black would."""
    if not isinstance(node, ast.stmt) or isinstance(node, (ast.Try, ast.Match)):
        return
    blocks = blocks_of(node)
    last = node.end_lineno or node.lineno
    if blocks:
        first_inside, *_ = blocks[0]
        last = draft.start_of(first_inside)[0] - 1
    while last > node.lineno and draft.lines[last - 1].strip()[:1] in ("", "#"):
        last -= 1
    lines, indent = list(draft.lines[node.lineno - 1 : last]), draft.indent_at(node.lineno)
    fits = len(lines) == 1 and len(lines[0].expandtabs(4)) <= line_length
    if (
        (fits and (blocks or not _has_computed_slice(node)))
        or set(lines) <= known
        or node.col_offset != len(indent)
        or _has_long_string(node, last)
    ):
        return
    import black  # Slow to import, and most edits fit their lines.

    # Black takes only whole statements, so an `elif` gets an `if` and a header gets a body.
    before = ["if True:", "    pass"] if draft.is_elif(node) else []
    after = ["    pass"] if blocks else []
    text = "\n".join([*before, "\n".join(lines)[len(indent) :], *after])
    mode = black.Mode(line_length=line_length - len(indent.expandtabs(4)), string_normalization=False)
    result = black.format_str(text, mode=mode).rstrip("\n").split("\n")
    result = result[len(before) : len(result) - len(after)]
    yield Splice((node.lineno, 0), (last, len(lines[-1])), "\n".join(indent + line if line else "" for line in result))


def _has_computed_slice(node: ast.AST) -> bool:
    """Return whether a bound of a slice is a call. Black puts spaces around the colon of such a slice."""
    slices = [inner for inner in ast.walk(node) if isinstance(inner, ast.Slice)]
    return any(isinstance(bound, ast.Call) for part in slices for bound in (part.lower, part.upper))


def _has_long_string(node: ast.AST, last: int) -> bool:
    """Return whether a string of several lines starts by line `last`. Indenting its lines would change it."""
    strings = [n for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, (str, bytes))]
    return any(n.lineno <= last and n.lineno != n.end_lineno and "\\n" in repr(n.value) for n in strings)


def _spaced(draft: Draft, node: ast.AST, known: set[str]) -> Iterator[Splice]:
    """Yield splices for the blank lines that black and ruff keep around a nested function."""
    if not isinstance(node, ast.FunctionDef) or node is draft.node or draft.lines[node.lineno - 1] in known:
        return
    above = draft.start_of(node)[0]
    while draft.lines[above - 2].lstrip().startswith("#"):
        above -= 1
    parent, end = draft.parents[node], node.end_lineno or node.lineno
    opens_function = isinstance(parent, ast.FunctionDef) and parent.body[0] is node
    for line, wanted in ((above, not opens_function), (end + 1, end < draft.last)):
        if wanted and draft.lines[line - 1].strip() and draft.lines[line - 2].strip():
            yield Splice((line, 0), (line, 0), "\n")
