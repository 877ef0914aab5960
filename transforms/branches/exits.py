"""Restructures code so that `return`, `break` or `continue` no longer jump out of a branch."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rewriter.analysis.liveness import always_leaves, assigned_names
from rewriter.analysis.syntax import is_constant
from rewriter.engine.code import Moved, Replace, expression, statements
from rewriter.engine.subject import Subject
from rewriter.sources.module import blocks_of
from rewriter.transforms.traced_forms import if_chain, if_else

MAX_NESTED = 6
"""A longer chain of exits or arms is lowered in sequence. The rewrite's time, and a tracer's, grow fast with depth."""
GROUP = 3
"""How many links of such a chain stand under one test of the flag."""


def exits_in(body: Iterable[ast.stmt], *kinds: type) -> list[Any]:
    """Return the statements of `kinds` that leave `body`. A `break` or `continue` of a loop inside it does not."""
    found: list[Any] = []
    for statement in body:
        if isinstance(statement, kinds):
            found.append(statement)
        elif isinstance(statement, (ast.For, ast.While)):
            found += exits_in(statement.body, *(kind for kind in kinds if kind is ast.Return))
            found += exits_in(statement.orelse, *kinds)
        elif not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            found += [found for block in blocks_of(statement) for found in exits_in(block, *kinds)]
    return found


def ends_function(subject: Subject, statement: ast.stmt) -> bool:
    """Return whether nothing runs after `statement`."""
    parent = subject.parent(statement)
    if subject.draft.block_of(statement)[-1] is not statement:
        return False
    return isinstance(parent, ast.FunctionDef) or (
        isinstance(parent, (ast.If, ast.With)) and ends_function(subject, parent)
    )


def statements_after(subject: Subject, statement: ast.stmt) -> list[ast.stmt]:
    block = subject.draft.block_of(statement)
    return block[block.index(statement) + 1 :]


def is_in_loop(subject: Subject, node: ast.AST) -> bool:
    return any(isinstance(outer, (ast.For, ast.While)) for outer in subject.ancestors(node))


def deciding_branch(subject: Subject, jump: ast.stmt, within: ast.AST) -> ast.If | ast.While | None:
    """Return the innermost statement, inside `within`, by which tensor values decide that `jump` runs."""
    for outer in subject.ancestors(jump):
        if outer is within:
            break
        if isinstance(outer, (ast.If, ast.While)) and subject.decides(outer.test):
            return outer
    return None


@dataclasses.dataclass
class Flattening:
    """Replaces each exit of one kind by assignments, and keeps what follows it from running."""

    kind: type
    flag: str
    """The variable that is true until an exit is taken."""
    result: str = ""
    """The variable that takes the value of a `return`."""
    needs_flag: bool = False

    def block(self, body: Sequence[ast.stmt], flagged: bool) -> list[Any]:
        """Return `body` without its exits. `flagged` says that code after it has to know whether it was left."""
        for index, statement in enumerate(body):
            if exits_in([statement], self.kind):
                return [*_moved(body[:index]), *self._from(statement, list(body[index + 1 :]), flagged)]
        return _moved(body)

    def in_sequence(self, body: Sequence[ast.stmt]) -> list[Any]:
        """Flatten as `block` does, with one `if` on the flag for every few exits, so that the depth does not grow."""
        ends = [index + 1 for index, statement in enumerate(body) if exits_in([statement], self.kind)]
        ends = ends[GROUP - 1 :: GROUP]
        first, *others = [self.block(body[a:b], True) for a, b in itertools.pairwise([0, *ends, len(body)]) if a < b]
        return [*first, *(if_chain([(self.flag, part)]) for part in others)]

    def _exit(self, jump: Any, flagged: bool) -> list[Any]:
        """Return the assignments that take the place of `jump`."""
        self.needs_flag |= flagged
        code = [statements("{name} = {value}", name=self.result, value=jump.value or "None")] if self.result else []
        return [*code, statements("{flag} = False", flag=self.flag)] if flagged else code

    def _unless_left(self, rest: list[ast.stmt], flagged: bool) -> list[Any]:
        after = self.block(rest, flagged)
        return [if_chain([(self.flag, after)])] if after else []

    def _from(self, statement: ast.stmt, rest: list[ast.stmt], flagged: bool) -> list[Any]:
        """Flatten `statement`, which holds an exit, and the statements that follow it."""
        if isinstance(statement, self.kind):
            return self._exit(statement, flagged)
        if isinstance(statement, ast.If):
            leaves = [always_leaves(arm, (self.kind, ast.Raise)) for arm in (statement.body, statement.orelse)]
            if any(leaves) or not rest:
                body, orelse = (
                    self._arm(arm, [] if left else rest, flagged)
                    for arm, left in zip((statement.body, statement.orelse), leaves, strict=True)
                )
                return [if_else(statement.test, body or [statements("pass")], orelse)]
        inner = flagged or bool(rest)
        if isinstance(statement, (ast.For, ast.While)) and self.kind is ast.Return:
            replacing = self._leaving_loop(statement)
        else:
            blocks = [block for block in blocks_of(statement) if exits_in(block, self.kind)]
            replacing = {tuple(block): self.block(block, inner) or [statements("pass")] for block in blocks}
        return [Moved([statement], replacing), *self._unless_left(rest, flagged)]

    def _arm(self, arm: list[ast.stmt], rest: list[ast.stmt], flagged: bool) -> list[Any]:
        if not exits_in(arm, self.kind):
            return [*_moved(arm), *self.block(rest, flagged)]
        after = self._unless_left(rest, flagged)
        return [*self.block(arm, flagged or bool(after)), *after]

    def _leaving_loop(self, loop: ast.For | ast.While) -> dict[Any, Any]:
        """Replace each `return` inside a loop by a `break`, which the loop's own rule takes on."""
        self.needs_flag = True
        replacing: dict[Any, Any] = {}
        pending = list(loop.body)
        while pending:
            statement = pending.pop()
            if isinstance(statement, ast.Return):
                replacing[statement] = [*self._exit(statement, True), statements("break")]
            elif isinstance(statement, (ast.For, ast.While)) and exits_in([statement], ast.Return):
                leave = statements("if not {test}:\n    break", test=self.flag)
                replacing[statement] = [Moved([statement], self._leaving_loop(statement)), leave]
            elif exits_in([statement], ast.Return):
                pending += [inner for block in blocks_of(statement) for inner in block]
        if exits_in(loop.orelse, ast.Return):
            replacing[tuple(loop.orelse)] = self.block(loop.orelse, True)
        return replacing


def with_rest_folded_in(branch: ast.If | ast.While, rest: Sequence[ast.stmt]) -> Replace:
    """Move the statements that follow `branch` to the end of each arm that does not return or raise."""
    body, orelse = (
        [Moved(arm, {}), Moved([] if always_leaves(arm, (ast.Return, ast.Raise)) else rest, {})]
        for arm in (branch.body, branch.orelse)
    )
    return Replace([branch, *rest], if_else(branch.test, body, orelse))


def without_continue(subject: Subject, loop: ast.For | ast.While) -> Replace:
    """Put what a `continue` skips under a branch."""
    flag = subject.fresh_at(loop, "in_step")
    flattening = Flattening(ast.Continue, flag)
    body = flattening.block(loop.body, flagged=False)
    start = [statements("{flag} = True", flag=flag)] if flattening.needs_flag else []
    return Replace(loop.body, [*start, *body])


def without_break(subject: Subject, loop: ast.For | ast.While, leaves_when_eager: bool) -> list[Any]:
    """Return the loop with a flag in the place of `break`.

    With `leaves_when_eager`, a `for` loop still ends early where the flag is a Python bool.
    """
    flag = subject.fresh_at(loop, "running")
    body = Flattening(ast.Break, flag).block(loop.body, True)
    item = ""
    if isinstance(loop, ast.For) and set(assigned_names([loop.target])) & subject.live_after(loop):
        item = subject.fresh_at(loop, "item")  # The loop's own variable must keep the last iteration's item.
        body.insert(0, statements("{own} = {item}", own=loop.target, item=item))
    return loop_under_flag(loop, flag, body, item, leaves_when_eager)


def loop_under_flag(
    loop: ast.For | ast.While, flag: str, body: list[Any], target: str = "", leaves_when_eager: bool = False
) -> list[Any]:
    """Return the loop with a new `body`, which runs, as does the loop's `else`, only while `flag` is true."""
    if isinstance(loop, ast.While):
        test = flag if is_while_true(loop) else expression("{flag} and {test}", flag=flag, test=loop.test)
        new = statements("while {test}:\n    {body}", test=test, body=body)
    else:
        template = "for {target} in {items}:\n    if {flag}:\n        {body}"
        if leaves_when_eager:
            template += "\n    if {flag} is False:\n        break"
        new = statements(template, target=target or loop.target, items=loop.iter, flag=flag, body=body)
    otherwise = [if_chain([(flag, Moved(loop.orelse, {}))])] if loop.orelse else []
    return [statements("{flag} = True", flag=flag), new, *otherwise]


def is_while_true(loop: ast.stmt) -> bool:
    return isinstance(loop, ast.While) and is_constant(loop.test, True)


def _moved(body: Sequence[ast.stmt]) -> list[Any]:
    return [Moved(list(body), {})] if body else []
