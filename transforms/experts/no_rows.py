"""Shows that code changes nothing, and does not fail, when what it selects is empty."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from rewriter.analysis import contracts
from rewriter.analysis.effects import Draws
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import ARRAYS
from rewriter.transforms.experts.calls import Calls
from rewriter.transforms.experts.known import EMPTY, FALSE, SPECIAL, STATISTIC, ZEROS, Known, MayMatter


class NoRows(Calls):
    """Runs statements on what is known of their values."""

    variables: dict[str, Known]
    assumed: list[tuple[ast.expr, Known]]

    def prove(self, body: Sequence[ast.stmt]) -> None:
        """Raise `MayMatter` unless running `body` is as good as skipping it."""
        for statement in body:
            effects = self.subject.effects([statement])
            if effects.stores or effects.called_stores or effects.obstacles or effects.draws is Draws.ALWAYS:
                raise MayMatter(statement)
        self.block(body)

    def block(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if statement in self.facts.excluded:  # Else the settings of a live model rule it out.
                self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case (
                ast.Assign(targets=[ast.Subscript() as target], value=value)
                | ast.AugAssign(target=ast.Subscript() as target, value=value)
            ):
                if not self._fits(value, self.value(value)) or self.value(target) is not EMPTY:
                    raise MayMatter(node)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                self.bind(target, self.value(value))
            case ast.AugAssign(target=target, op=op, value=value):
                before = self.value(target)
                if self._arithmetic(node, op, target, value) is not before or before in (FALSE, ZEROS, STATISTIC):
                    raise MayMatter(node)
            case ast.Expr(value=value):
                self.value(value)
            case ast.If():
                self._branch(node)
            case ast.With(items=items, body=body) if all(map(self._sets_mode, items)):
                self.block(body)
            case ast.For(target=target, iter=items, body=body, orelse=[]) if self.value(items) not in SPECIAL:
                for _ in range(2):
                    self.bind(target, Known())
                    self._either([body, []], node)
            case ast.Return(value=ast.expr() as value) if self.depth:
                self.results.append(self.value(value))
            case ast.Assert(test=test) if self._is_setting(test):
                pass
            case ast.Pass() | ast.Continue():
                pass
            case _:
                raise MayMatter(node)

    def _sets_mode(self, item: ast.withitem) -> bool:
        site = self.facts.calls.get(item.context_expr) if isinstance(item.context_expr, ast.Call) else None
        return site is not None and site.operation in contracts.STATIC_FUNCTIONS and item.optional_vars is None

    def _branch(self, node: ast.If) -> None:
        arms = [node.body, node.orelse]
        is_pruned = any(arm and arm[0] not in self.facts.excluded for arm in arms)
        if is_pruned and "training" in ast.unparse(node.test):
            raise MayMatter(node)  # The model may be switched to the mode that was not analysed.
        if self._is_setting(node.test):
            arms = [arm for arm in arms if not (arm and isinstance(arm[-1], ast.Raise))]
        self._either(arms, node)

    def _either(self, arms: Sequence[Sequence[ast.stmt]], node: ast.stmt) -> None:
        """Run each arm from the present variables, and merge what they leave."""
        start, merged = self.variables, dict[str, Known]()
        for arm in arms:
            self.variables = dict(start)
            self.block(arm)
            for name, known in self.variables.items():
                merged[name] = self._joined([known, merged.get(name, known)], node)
        self.variables = merged

    def bind(self, target: ast.expr, known: Known) -> None:
        if isinstance(target, ast.Tuple):
            for part in target.elts:
                self.bind(part, known if known in SPECIAL else Known())
        elif not isinstance(target, ast.Name):
            raise MayMatter(target)
        elif target.id in self.live and (known in SPECIAL or self.variables.get(target.id) is not known):
            raise MayMatter(target)
        elif target.id in self.live and self._is_changed_in_place(target):
            raise MayMatter(target)  # It would now be a copy, where it was the original.
        else:
            self.variables[target.id] = known
            self.assumed = [(node, value) for node, value in self.assumed if target.id not in read_names([node])]

    def _is_changed_in_place(self, variable: ast.Name) -> bool:
        changed = self.subject.effects(self.subject.node.body).mutated
        names = {node.id for target in changed for node in ast.walk(target) if isinstance(node, ast.Name)}
        return variable.id in names and self.facts.value(variable).may_be(ARRAYS) and not self.adds_zero

    def run_callee(self, facts: Facts, arguments: dict[str, Known]) -> list[Known]:
        """Run a function on `arguments`, and return the value of each of its `return` statements."""
        inner = NoRows(self.subject, facts, depth=self.depth + 1)
        inner.variables = arguments
        inner.block(facts.function.body)
        return inner.results or [Known()]
