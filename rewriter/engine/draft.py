"""The text of one function between two edits, and the line of the file that each of its lines came from."""

from __future__ import annotations

import ast
import dataclasses
import difflib
import functools
from collections.abc import Sequence
from typing import Any

from rewriter.sources.module import SourceFunction, blocks_of, parents_in

Position = tuple[int, int]


@dataclasses.dataclass(frozen=True, order=True)
class Splice:
    """Positions are a line, as `ast` counts them, and a column in characters."""

    start: Position
    end: Position
    text: str
    origin: int = 0
    """The line of the file to which new lines belong."""


@dataclasses.dataclass(frozen=True)
class Draft:
    node: ast.FunctionDef
    lines: Sequence[str]
    """`lines[n - 1]` is line `n` of `node`'s positions. Only `first` to `last` are the function's own."""
    origins: list[int] | None = None
    """Indexed by line. `None` while the positions are still those of the file."""

    @classmethod
    def of(cls, source: SourceFunction) -> Draft:
        return cls(source.node, source.module.lines)

    @classmethod
    def parse(cls, lines: list[str], origins: list[int]) -> Draft:
        is_indented = lines[0][:1].isspace()
        lines = ["if True:" if is_indented else "", *lines]
        node = ast.parse("\n".join(lines)).body[0]
        function = node.body[0] if isinstance(node, ast.If) else node
        assert isinstance(function, ast.FunctionDef)
        return cls(function, lines, [origins[0], origins[0], *origins])

    @property
    def first(self) -> int:
        return min([self.node.lineno, *(decorator.lineno for decorator in self.node.decorator_list)])

    @property
    def last(self) -> int:
        return self.node.end_lineno or self.node.lineno

    @property
    def own_lines(self) -> list[str]:
        return list(self.lines[self.first - 1 : self.last])

    def origin(self, line: int) -> int:
        return line if self.origins is None else self.origins[line]

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return parents_in(self.node)

    @functools.cached_property
    def indent_unit(self) -> str:
        outer, inner = self.indent_at(self.node.lineno), self.indent_at(self.node.body[0].lineno)
        return inner[len(outer) :] or "    "

    def indent_at(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip())]

    def start_of(self, node: Any) -> Position:
        if decorators := getattr(node, "decorator_list", None):
            return decorators[0].lineno, len(self.indent_at(decorators[0].lineno))
        return node.lineno, self._column(node.lineno, node.col_offset)

    def end_of(self, node: Any) -> Position:
        return node.end_lineno, self._column(node.end_lineno, node.end_col_offset)

    def _column(self, line: int, offset: int) -> int:
        text = self.lines[line - 1]
        return offset if text.isascii() else len(text.encode()[:offset].decode())

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        return next(block for block in blocks_of(self.parents[statement]) if statement in block)

    def is_elif(self, node: ast.AST) -> bool:
        return isinstance(node, ast.If) and self.lines[node.lineno - 1].lstrip().startswith("elif")

    def text_between(self, start: Position, end: Position, splices: Sequence[Splice] = ()) -> str:
        pieces = []
        for splice in (*sorted(splices), Splice(end, end, "")):
            lines = list(self.lines[start[0] - 1 : splice.start[0]])
            lines[-1] = lines[-1][: splice.start[1]]
            lines[0] = lines[0][start[1] :]
            pieces += ["\n".join(lines), splice.text]
            start = splice.end
        return "".join(pieces)

    def spliced(self, splices: Sequence[Splice]) -> Draft:
        """Return the draft with the splices made. They must not overlap."""
        lines = self.own_lines
        origins = [self.origin(line) for line in range(self.first, self.last + 1)]
        for splice in sorted(splices, reverse=True):
            (start_line, start_column), (end_line, end_column) = splice.start, splice.end
            first, last = start_line - self.first, end_line - self.first
            new = (lines[first][:start_column] + splice.text + lines[last][end_column:]).split("\n")
            old = slice(first, last + 1)
            origins[old] = _origins_of(lines[old], new, origins[old], splice.origin or origins[first])
            lines[old] = new
        return self.parse(lines, origins)


def _origins_of(old: list[str], new: list[str], origins: list[int], default: int) -> list[int]:
    """Return the origin of each new line. One that was only moved keeps its own, as does an `if` from an `elif`."""
    if len(old) == len(new) == 1:
        return origins
    before, after = ([line.strip().removeprefix("el") for line in lines] for lines in (old, new))
    traced = [default] * len(new)
    for old_start, new_start, size in difflib.SequenceMatcher(None, before, after, False).get_matching_blocks():
        traced[new_start : new_start + size] = origins[old_start : old_start + size]
    return traced
