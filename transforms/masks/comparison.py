"""Compares two runs of one branch: that of eager mode, which took a shortcut, and that of a tracer, which did not."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

from rewriter.transforms.masks.dropped import Difference, Dropped
from rewriter.transforms.masks.execution import UNREADABLE, Differs, Execution, Raises, Undecided
from rewriter.transforms.masks.terms import NONE, Term

MAX_PATHS = 256
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Together:
    """Both runs take the same arm."""

    truth: bool


@dataclasses.dataclass(frozen=True)
class Rejoined:
    """The runs took different arms, and go on after the branch."""

    variables: dict[str, Difference]
    """How each variable that either run has bound differs now."""


@dataclasses.dataclass(frozen=True)
class Answered:
    """The runs took different arms, and each came to a result."""

    result: Difference


@dataclasses.dataclass
class Runs:
    eager: Execution
    traced: Execution

    def on_each_path(self, compare: Callable[[Runs], T]) -> Iterator[T]:
        """Yield the result of `compare` for each combination of answers to the tests that the runs meet."""
        pending: list[dict[Term, bool]] = [{}]
        for _ in range(MAX_PATHS):
            if not pending:
                return
            decisions = pending.pop()
            eager, traced = (
                dataclasses.replace(run, decisions=decisions, variables=dict(run.variables), calls=[])
                for run in (self.eager, self.traced)
            )
            try:
                yield compare(Runs(eager, traced))
            except Undecided as undecided:
                pending += [decisions | {undecided.condition: truth} for truth in (True, False)]
            except Raises as error:
                # A check of the mask's shape is one that every padded batch has to pass as well.
                parts = error.condition.walk() if error.condition else ()
                if not any(map(traced.algebra.fill, parts)):
                    raise Differs from None
        raise Differs

    def branch(self, node: ast.If | ast.IfExp) -> Together | Rejoined | Answered:
        """Run both through a branch, and return how they come out. Raise `Differs` if they may disagree."""
        eager, traced = self.eager, self.traced
        truth = eager.truth(node.test)
        if traced.truth(node.test) == truth:
            self._check_calls()
            return Together(truth)
        if isinstance(node, ast.IfExp):
            eager_value, traced_value = (node.body, node.orelse) if truth else (node.orelse, node.body)
            return self._answered(eager.evaluate(eager_value), traced.evaluate(traced_value))
        eager_arm, traced_arm = (node.body, node.orelse) if truth else (node.orelse, node.body)
        first, second = _without_raising(eager, eager_arm), traced.run(traced_arm)
        if first is None and second is None:
            return self._rejoined(node)
        if (rest := eager.scope.later(node)) is None:
            raise Differs
        return self._answered(first or _without_raising(eager, rest) or NONE, second or traced.run(rest) or NONE)

    def expression(self, node: ast.expr) -> Answered:
        return self._answered(self.eager.evaluate(node), self.traced.evaluate(node))

    def check(self, node: ast.Assert) -> None:
        _without_raising(self.eager, [node])
        self.traced.run([node])

    def _check_calls(self) -> None:
        if self.eager.calls != self.traced.calls:
            raise Differs

    def _answered(self, eager: Term, traced: Term) -> Answered:
        self._check_calls()
        return Answered(self._difference(eager, traced))

    def _rejoined(self, node: ast.If) -> Rejoined:
        self._check_calls()
        eager, traced = self.eager, self.traced
        bound = (eager.variables.keys() | traced.variables.keys()) & eager.scope.liveness.after[node]
        differences = {}
        for name in bound:
            if eager.variables.get(name) == traced.variables.get(name) == UNREADABLE:
                continue
            first, second = eager.lookup(name), traced.lookup(name)
            is_same = self._is_reshaped_back(name, first, second)
            differences[name] = None if is_same else self._difference(first, second)
        return Rejoined(differences)

    def _difference(self, eager: Term, traced: Term) -> Difference:
        if eager == traced:
            return None
        if eager == NONE and (fill := self.traced.algebra.fill(traced)) is not None:
            return Dropped(fill)
        if eager.operation == traced.operation == "tuple" and len(eager.args) == len(traced.args):
            return tuple(map(self._difference, eager.args, traced.args))
        raise Differs

    def _is_reshaped_back(self, name: str, eager: Term, traced: Term) -> bool:
        """Return whether the traced run only viewed the variable with the shape that it had."""
        run = self.eager
        if traced.operation not in ("view", "reshape") or not traced.args[0] == eager == run.initial(name):
            return False
        shapes = run.scope.stated_shapes(name, list(run.scope.earlier(run.start)))
        return shapes is not None and all(self._sizes(sizes) == traced.args[1:] for sizes in shapes)

    def _sizes(self, sizes: list[ast.expr]) -> tuple[Term, ...]:
        scope = self.eager.scope
        return tuple(Execution(scope, scope.statement_of(size), self.eager.algebra).evaluate(size) for size in sizes)


def _without_raising(eager: Execution, body: list[ast.stmt]) -> Term | None:
    """Run `body` in eager mode, where an error is a rejection that the traced model would lose."""
    try:
        return eager.run(body)
    except Raises:
        raise Differs from None
