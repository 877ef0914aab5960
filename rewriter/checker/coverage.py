"""Which sides of each edited branch the original model took."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from rewriter.checker.results import Site
from rewriter.findings import Finding

LINE, TRUE, FALSE = "line", "true side", "false side"
Hit = tuple[int, str]
"""The index of a finding, and what ran there."""
Span = tuple[tuple[int, int], tuple[int, int]]
_Branch = ast.If | ast.IfExp | ast.While | ast.Assert


@dataclasses.dataclass(frozen=True)
class _Watch:
    index: int
    line: int
    branch: _Branch | None


class Coverage:
    def __init__(self, findings: Sequence[Finding]) -> None:
        self.findings = [finding for finding in findings if finding.status == "fixed"]
        self._missing: set[Hit] = set()
        self._by_file: dict[str, list[_Watch]] = {}
        # Code objects of two files can be equal.
        self._by_code: dict[tuple[str, CodeType], list[tuple[_Watch, dict[int, str]]]] = {}
        trees = {path: _parse(path) for path in {finding.path for finding in self.findings}}
        for index, finding in enumerate(self.findings):
            # An edit that only tidies, such as a hoisted look-up, leaves the branch around it as it was.
            branch = _branch_at(trees[finding.path], finding) if finding.blocks else None
            self._by_file.setdefault(_real(finding.path), []).append(_Watch(index, finding.line, branch))
            self._missing |= {(index, side) for side in ((LINE, TRUE, FALSE) if branch else (LINE,))}

    @property
    def complete(self) -> bool:
        return not self._missing

    def count(self, hits: Sequence[Hit]) -> None:
        self._missing -= set(hits)

    def sites(self) -> tuple[Site, ...]:
        return tuple(
            Site(finding, tuple(side for side in (LINE, TRUE, FALSE) if (index, side) in self._missing))
            for index, finding in enumerate(self.findings)
        )

    @contextlib.contextmanager
    def watching(self, everything: bool = False) -> Iterator[list[Hit]]:
        """Yield a list that fills with what runs. Sites that are already covered are left out, for speed."""
        hits: list[Hit] = []
        wanted = set(range(len(self.findings))) if everything else {index for index, _ in self._missing}
        if not wanted:
            yield hits
            return

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            key = (frame.f_code.co_filename, frame.f_code)
            watches = self._by_code.get(key)
            if watches is None:
                watches = self._by_code[key] = self._watches_in(frame.f_code)
            if not watches or not (active := [pair for pair in watches if pair[0].index in wanted]):
                return None
            frame.f_trace_opcodes = True
            return _follower(active, hits)

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield hits
        finally:
            sys.settrace(previous)

    def _watches_in(self, code: CodeType) -> list[tuple[_Watch, dict[int, str]]]:
        watches = self._by_file.get(_real(code.co_filename), [])
        return [(watch, roles) for watch in watches if (roles := _roles(code, watch))]


def _follower(watches: list[tuple[_Watch, dict[int, str]]], hits: list[Hit]) -> Callable[..., Any]:
    """Follow one frame instruction by instruction, since a conditional expression has both sides on one line."""
    testing: set[int] = set()

    def follow(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            return follow
        for watch, roles in watches:
            role = roles.get(frame.f_lasti, FALSE) if event == "opcode" else event
            is_assert = isinstance(watch.branch, ast.Assert)
            if role in (LINE, "test") and watch.index not in testing:
                hits.append((watch.index, LINE))
                testing.add(watch.index)
            elif watch.branch and watch.index in testing and role in (TRUE, FALSE, "return", "exception"):
                testing.discard(watch.index)
                if is_assert:
                    hits.append((watch.index, FALSE if role == "exception" else TRUE))
                elif role != "exception":
                    hits.append((watch.index, TRUE if role == TRUE else FALSE))
        return follow

    return follow


def _roles(code: CodeType, watch: _Watch) -> dict[int, str]:
    """Say which instructions test the condition, which are its true side, and which only pass control on."""
    roles = {}
    branch = watch.branch
    for index, (line, end_line, column, end_column) in enumerate(code.co_positions()):
        if line is None or end_line is None or column is None or end_column is None:
            roles[2 * index] = "passing"
            continue
        span = ((line, column), (end_line, end_column))
        if branch is None:
            if line <= watch.line <= end_line and (line == watch.line or end_line - line < 3):
                roles[2 * index] = LINE
        elif _within(span, _span(branch.test, branch.test)):
            roles[2 * index] = "test"
        elif isinstance(branch, ast.Assert):
            if _within(span, _span(branch, branch)):
                roles[2 * index] = "passing"
        elif _within(span, _body(branch)):
            roles[2 * index] = TRUE
        elif span == _span(branch, branch):
            roles[2 * index] = "passing"
    # A generator inside the condition is code of its own, which tests nothing.
    inner = branch is not None and code.co_name.startswith("<") and set(roles.values()) <= {"test", "passing"}
    return roles if {LINE, "test"} & set(roles.values()) and not inner else {}


def _span(first: Any, last: Any) -> Span:
    return (first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset)


def _body(branch: ast.If | ast.IfExp | ast.While) -> Span:
    return _span(branch.body, branch.body) if isinstance(branch, ast.IfExp) else _span(branch.body[0], branch.body[-1])


def _within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _parse(path: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # the file has changed since it was imported
        return ast.Module([], [])


def _branch_at(tree: ast.AST, finding: Finding) -> _Branch | None:
    """Return the branch whose head is on the finding's line. Of several, prefer the innermost around its column."""
    heads = [
        node
        for node in ast.walk(tree)
        if isinstance(node, _Branch) and node.lineno <= finding.line <= (node.test.end_lineno or 0)
    ]
    place = (finding.line, finding.column)
    around = [node for node in heads if _within((place, place), _span(node, node))]
    branch = around[-1] if around else next(iter(heads), None)
    return None if branch is None or isinstance(branch.test, ast.Constant) else branch


@functools.cache
def _real(path: str) -> str:
    return path if path.startswith("<") else os.path.realpath(path)
