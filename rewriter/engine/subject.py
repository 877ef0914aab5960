"""The function that a rule looks at, with all that the analysis knows of it."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

from rewriter.analysis import contracts
from rewriter.analysis.effects import Effects, effects_of
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import Liveness
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import is_module
from rewriter.analysis.syntax import ancestors
from rewriter.analysis.traits import Traits
from rewriter.analysis.values import Place, Value
from rewriter.engine.code import Template, expression
from rewriter.engine.draft import Draft
from rewriter.engine.options import Options

A = TypeVar("A", bound=ast.AST)
B = TypeVar("B", bound=ast.AST)


class Subject:
    def __init__(self, program: Program, unit: Unit, draft: Draft, facts: Facts, options: Options, stuck: set[Unit]):
        self.program, self.unit, self.draft, self.facts, self.options = program, unit, draft, facts, options
        self.node = draft.node
        self.stuck = stuck
        """The functions handled so far that still hold a blocker. Callees are handled before their callers."""
        self._liveness: dict[ast.AST, Liveness] = {}
        self._effects: dict[tuple[ast.AST, ...], Effects] = {}

    @property
    def is_plain(self) -> bool:
        """Return whether this is the attempt without the emulator."""
        return not self.program.emulates

    @property
    def is_torch_only(self) -> bool:
        """Return whether edits may use `torch.cond`, `torch._check` and unbacked sizes, and leave `.item()` as is."""
        return self.is_plain and self.options.is_torch_only

    @property
    def tracing(self) -> Template:
        """Return the test that is true under each wanted tracer, and false in eager mode."""
        return expression("torch.compiler.is_compiling()" if self.is_torch_only else "{rt}.is_tracing()")

    @functools.cached_property
    def _by_type(self) -> dict[type, list[Any]]:
        found = collections.defaultdict(list)
        for node in sorted(self.facts.excluded, key=lambda node: (node.lineno, node.col_offset)):
            found[type(node)].append(node)
        return found

    @overload
    def find(self, first: type[A], /, *, guarded: bool = False, under: str = "compile") -> list[A]: ...

    @overload
    def find(
        self, first: type[A], second: type[B], /, *, guarded: bool = False, under: str = "compile"
    ) -> list[A | B]: ...

    @overload
    def find(self, *types: type[ast.AST], guarded: bool = False, under: str = "compile") -> list[Any]: ...

    def find(self, *types: type[ast.AST], guarded: bool = False, under: str = "compile") -> list[Any]:
        """Return the nodes that run `under` a tracer, in source order. With `guarded`, those of any wanted tracer."""
        wanted = self.options.tracers if guarded or self.options.target == "fx" else {under}
        nodes = [node for kind in types for node in self._by_type.get(kind, ())]
        nodes = nodes if len(types) == 1 else sorted(nodes, key=lambda node: (node.lineno, node.col_offset))
        return [node for node in nodes if not wanted <= self.facts.excluded[node]]

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(self.facts, self.draft.parents)

    def value(self, node: ast.AST) -> Value:
        return self.facts.value(node)

    def decides(self, test: ast.expr) -> bool:
        """Return whether tensor values decide the truth of `test`, which Python asks for."""
        return test in self.facts.tests

    def helper(self, node: ast.AST) -> str:
        """Return the name of the runtime helper that `node` calls, else empty."""
        if not isinstance(node, ast.Call):
            return ""
        package, _, name = self.facts.external(node.func).rpartition(".")
        return name if package == contracts.RUNTIME else ""

    def effects(self, nodes: Iterable[ast.AST]) -> Effects:
        if (key := tuple(nodes)) not in self._effects:
            self._effects[key] = effects_of(self.program, self.facts, key)
        return dataclasses.replace(self._effects[key])

    def place(self, node: Any) -> Place:
        return self.unit.source.module.path, self.draft.origin(node.lineno)

    def parent(self, node: ast.AST) -> Any:
        return self.draft.parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        return ancestors(self.draft.parents, node)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def scope_of(self, node: ast.AST) -> ast.FunctionDef:
        """Return the `def`, nested or not, whose body holds `node`."""
        return next(outer for outer in self.ancestors(node) if isinstance(outer, ast.FunctionDef))

    def liveness(self, node: ast.AST) -> Liveness:
        """Return the liveness of the scope that holds `node`."""
        scope = self.scope_of(node)
        if scope not in self._liveness:
            self._liveness[scope] = Liveness(scope.body)
        return self._liveness[scope]

    def live_after(self, statement: ast.stmt) -> frozenset[str]:
        return self.liveness(statement).after[statement]

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", "\n".join(self.draft.own_lines)))

    def fresh(self, name: str) -> str:
        """Return `name`, or a numbered form of it, that the function does not use yet."""
        options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        found = next(option for option in options if option not in self._words)
        self._words.add(found)
        return found

    def fresh_at(self, node: ast.AST, name: str) -> str:
        """Return a name that is free at `node`. It differs from `fresh` only where the subject is a whole file."""
        return self.fresh(name)

    def receiver_name(self, node: ast.AST) -> str | None:
        """Return the name of the module instance that code at `node` can see, as a rule `self`."""
        scopes = [outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.FunctionDef)]
        for scope in (scope for scope in scopes if scope.args.args and scope.body[0] in self.facts.before):
            name = scope.args.args[0].arg
            if any(map(is_module, self.facts.before[scope.body[0]][name].references)):
                return name
        return None
