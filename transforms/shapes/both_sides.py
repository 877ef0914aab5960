"""Shared by the rules on lengths: a branch on sizes, and its form as a call of `rt.by_size`."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.aliases import Aliased, check_results_may_be_copies
from rewriter.analysis.effects import Effects, effects_of, unit_effects
from rewriter.analysis.facts import Facts, Store
from rewriter.analysis.liveness import always_leaves, assigned_names
from rewriter.analysis.program import Program
from rewriter.analysis.references import Instance
from rewriter.analysis.state import modules_of
from rewriter.analysis.syntax import callee_of
from rewriter.engine.code import Change, Replace, call, literal, statements, tuple_of
from rewriter.engine.subject import Subject
from rewriter.sources.module import blocks_of
from rewriter.tracers import EXPORTERS
from rewriter.transforms.branches.arms import Operands, Unlowerable, assignment, require_traceable
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.shapes.sizes import Sizes, reached

_CHECKS = ("emulated_assert_true", "emulated_assert_false", "traced_check")


@dataclasses.dataclass(frozen=True)
class Branch:
    program: Program
    sizes: Sizes
    node: ast.If | ast.IfExp | ast.While
    before: tuple[ast.stmt, ...] = ()
    """Statements just above it that count as the start of its first side."""

    @functools.cached_property
    def arms(self) -> list[list[Any]]:
        """Return both sides, or none if that fails. Where one returns, the other gets the rest of the block."""
        node, function = self.node, self.sizes.facts.function
        if isinstance(node, ast.IfExp):
            return [[node.body], [node.orelse]]
        arms = [[*self.before, *node.body], node.orelse]
        if any(exits_in(arm, ast.Break, ast.Continue) or always_leaves(arm, (ast.Raise,)) for arm in arms):
            return []
        if not exits_in([node], ast.Return):
            return arms
        blocks = (block for outer in ast.walk(function) if isinstance(outer, ast.stmt) for block in blocks_of(outer))
        block = next((block for block in blocks if node in block), function.body)
        leaves = [always_leaves(arm, (ast.Return,)) for arm in arms]
        rest = block[block.index(node) + 1 :] if node in block else []
        arms = [arm if left else [*arm, *rest] for arm, left in zip(arms, leaves, strict=True)]
        ends = block is function.body or all(always_leaves(arm, (ast.Return,)) for arm in arms)
        return arms if ends and any(leaves) and isinstance(node, ast.If) else []

    @property
    def body(self) -> list[Any]:
        return [part for arm in self.arms for part in arm]

    @functools.cached_property
    def effects(self) -> Effects:
        return effects_of(self.program, self.sizes.facts, self.body)

    @property
    def stores(self) -> list[tuple[Facts, Store]]:
        called = [(u.facts, store) for u in self.effects.units if u.facts for store in u.facts.stores.values()]
        return [*((self.sizes.facts, store) for store in self.effects.stores), *called]

    @property
    def names(self) -> list[str]:
        """Return the names of the attributes that it sets."""
        return sorted({store.name for _, store in self.stores})

    @property
    def modules(self) -> set[Instance]:
        """Return the modules whose attributes it sets."""
        return {module for facts, store in self.stores for module in modules_of(facts, store.owner)}

    @property
    def own_nodes(self) -> list[Any]:
        """Return the nodes of the sides that can run."""
        return reached(self.sizes.facts, self.body)

    @property
    def all_nodes(self) -> set[Any]:
        """Return the nodes of the sides, and of the functions that they call."""
        return {node for _, nodes in self.code() for node in nodes}

    def code(self) -> Iterator[tuple[Sizes, list[Any]]]:
        """Yield the nodes of the sides themselves, and then those of each function that they call."""
        yield self.sizes, self.own_nodes
        for unit in sorted(self.effects.units, key=lambda unit: unit.source.qualname):
            if unit.facts is not None:
                yield Sizes(unit.facts), reached(unit.facts, unit.facts.function.body)

    def changes_views(self) -> bool:
        """Return whether it changes anything in place while a slice may share that memory."""
        called = [(Sizes(u.facts), unit_effects(self.program, u)) for u in self.effects.units if u.facts]
        return any(
            not isinstance(target, ast.Name) or any(sizes.shares(node, target) for node in sizes.facts.excluded)
            for sizes, effects in ((self.sizes, self.effects), *called)
            for target in effects.mutated
        )


def branches_in(program: Program, sizes: Sizes) -> Iterator[Branch]:
    """Yield the branches on sizes that an export runs."""
    facts = sizes.facts
    chains = [node for node in facts.excluded if isinstance(node, ast.If) and node.orelse]
    static = {node.orelse[0] for node in chains if isinstance(node.test, ast.BoolOp) and _asks_for_symbol(node.test)}
    for node, excluded in facts.excluded.items():
        if isinstance(node, (ast.If, ast.IfExp, ast.While)) and not set(EXPORTERS) <= excluded and node not in static:
            if sizes.is_size(node.test) and node.test not in facts.tests and not assigned_names([node.test]):
                yield Branch(program, sizes, node)


def _asks_for_symbol(test: ast.BoolOp) -> bool:
    """Return whether the first arm is for a dynamic length, so that the next one sees only static lengths."""
    return isinstance(test.op, ast.And) and ast.unparse(test.values[-1]).endswith(", torch.SymInt)")


def lowered(subject: Subject, branch: Branch, replacing: dict[ast.AST, Any] | None = None) -> list[Change]:
    """Return the changes that make the branch a call of `rt.by_size`, or none if both sides cannot run.

    With static shapes the branch stops no tracer, so that is no refusal.
    """
    if any(sizes.facts.external(callee_of(n)).endswith(_CHECKS) for sizes, ns in branch.code() for n in ns):
        return []
    try:
        require_traceable(subject, branch.node, branch.body, branch.effects)
        return _changes(subject, branch, replacing or {})
    except (Unlowerable, Aliased):
        return []


def _changes(subject: Subject, branch: Branch, replacing: dict[ast.AST, Any]) -> list[Change]:
    node, body = branch.node, branch.body
    inside = {inner for part in body for inner in ast.walk(part)}
    mutated = subject.effects(subject.scope_of(node).body).mutated
    later = [target for target in mutated if target.lineno > node.lineno and target not in inside]
    returns, results = bool(exits_in(body, ast.Return)), []
    if isinstance(node, ast.IfExp):
        if any(subject.value(target).storage & subject.value(node).storage for target in later):
            raise Aliased("gives a tensor that is then changed in place")
    elif not returns:
        results = [name for name in assigned_names(body) if name in subject.live_after(node)]
        check_results_may_be_copies(subject.facts, node, results, subject.live_after(node), later)
    operands = Operands.of(subject, node, branch.arms, results, branch.effects)
    if operands.mutates:
        raise Aliased("changes a variable in place")
    operands.replacing |= replacing
    sets = tuple_of([subject.receiver_name(node), *map(literal, branch.names)]) if branch.names else None

    def run(functions: list[Any]) -> Any:
        test, views = branch.sizes.as_helper_calls(node.test), "True" if branch.changes_views() else None
        return call("{rt}.by_size", test, *functions, *operands.passed(), sets=sets, views=views)

    if isinstance(node, ast.IfExp):
        return [*operands.preamble, Replace(node, run([operands.lambda_of(arm[0]) for arm in branch.arms]))]
    names = [
        subject.fresh(name) if arm else "" for arm, name in zip(branch.arms, ("if_true", "if_false"), strict=True)
    ]
    code = [
        _function(subject, operands, name, arm, results) for name, arm in zip(names, branch.arms, strict=True) if arm
    ]
    picked = run([name or operands.lambda_of(results or "None") for name in names])
    code.append(statements("return {picked}", picked=picked) if returns else assignment(results, picked))
    if isinstance(node, ast.While):  # For a dynamic length, one step gives all the capacity that is needed.
        loop = "for _ in {rt}.size_steps(lambda: {test}):\n    {code}"
        code = [statements(loop, test=branch.sizes.as_helper_calls(node.test), code=code)]
    block = subject.draft.block_of(node)
    return [*operands.preamble, Replace(block[block.index(node) :] if returns else node, code)]


def _function(subject: Subject, operands: Operands, name: str, arm: list[ast.stmt], results: list[str]) -> Any:
    """Return an arm as a nested function. Its statements may come from two blocks."""
    own = [statement for statement in arm if subject.parent(statement) is subject.parent(arm[0])]
    body = [operands.moved(part) for part in (own, arm[len(own) :]) if part]
    ending = [statements("return {results}", results=results)] if results else []
    return statements("def {name}({names}):\n    {body}", name=name, names=operands.names, body=[*body, *ending])
