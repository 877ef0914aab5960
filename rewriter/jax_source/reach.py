"""Which functions of a JAX file run under a tracer, and which are host code such as a training loop."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts as common
from rewriter.analysis.effects import is_log_call
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.values import DATA
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Definition, Site, Transformed
from rewriter.jax_source.program import JaxProgram
from rewriter.jax_source.resolver import is_helper, is_setup


class Reach:
    def __init__(self, program: JaxProgram) -> None:
        self._program, self._facts = program, program.all_facts
        self._decorated: dict[Definition, list[Site]] = collections.defaultdict(list)
        for site in program.decorators:
            for target in program.targets_of(site):
                self._decorated[target.node].append(site)
        self._calls: dict[Definition, list[ast.Call]] = collections.defaultdict(list)
        for call in self._facts.calls:
            if call in program.scopes and "jax" not in self._facts.excluded.get(call, ()):
                self._calls[program.scopes[call]].append(call)
        self._nested: dict[Definition, list[Definition]] = collections.defaultdict(list)
        for node, scope in program.scopes.items():
            if isinstance(node, Definition):
                self._nested[scope].append(node)
        self._on_host = self._handed_to(contracts.CALLBACKS)

        self.entries = {target.node for site in program.transformed for target in program.targets_of(site)}
        """The functions that are given to a transform, or to one of jax's branches and loops."""
        self.entries |= self._handed_to(contracts.CONTROL_FLOW)
        self.transformed = self.below(self.entries)
        """What those run."""
        self.traced = self.transformed | self.below(self._module_methods())
        """That, and what modules run."""
        others = [f for f in program.scopes if isinstance(f, Definition) and f not in self.traced]
        hosts = self._hosts(others)
        self.traceable = self.traced | {f for f in others if f not in hosts and self._is_library(f, hosts)}
        """That, and the functions of arrays that another file may trace."""

    def below(self, functions: Iterable[Definition]) -> set[Definition]:
        """Return the functions, and all that they call or hold."""
        found: set[Definition] = set()
        pending = list(functions)
        while pending:
            if (function := pending.pop()) not in found and function not in self._on_host:
                found.add(function)
                pending += [*self.callees(self._calls[function]), *self._nested[function]]
        return found

    def calls_in(self, functions: Iterable[Definition]) -> list[ast.Call]:
        return [call for function in functions for call in self._calls[function]]

    def callees(self, calls: Iterable[ast.Call]) -> list[Definition]:
        tables = (self._program.uses, self._program.handed)
        return [signature.node for call in calls for table in tables for signature in table.get(call, ())]

    def transforms_at(self, call: ast.Call) -> Iterator[contracts.Transform]:
        """Yield the transforms around the function that `call` calls."""
        for target in self._facts.value(call.func).references:
            while isinstance(target, Transformed):
                yield target.site.transform
                target = target.target
        yield from (site.transform for function in self.callees([call]) for site in self._decorated[function])

    def _handed_to(self, names: Any) -> set[Definition]:
        calls = [call for call in self._program.handed if self._facts.external(call.func) in names]
        return {signature.node for call in calls for signature in self._program.handed[call]}

    def _module_methods(self) -> Iterator[Definition]:
        for node, source in self._program.module.functions.items():
            family = self._program.resolver.family(self._program.instance_of(source))
            is_compact = any(ast.unparse(decorator).endswith("compact") for decorator in node.decorator_list)
            if family and (is_compact or node.name == contracts.ENTRIES[family]):
                yield node

    def _hosts(self, functions: list[Definition]) -> set[Definition]:
        """Return the functions that look like host code, and those that call them."""
        found = {self._program.top.node, *self._on_host, *filter(self._looks_like_host, functions)}
        while more := [f for f in functions if f not in found and found.intersection(self.callees(self._calls[f]))]:
            found.update(more)
        return found

    def _looks_like_host(self, function: Definition) -> bool:
        if is_setup(function) or is_helper(function):
            return True
        inside = list(ast.walk(function))
        looped = {n for loop in inside if isinstance(loop, (ast.For, ast.While)) for n in ast.walk(loop)}
        headers = [node.test for node in inside if isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert))]
        headers += [node.iter for node in inside if isinstance(node, (ast.For, ast.AsyncFor, ast.comprehension))]
        tested = {node for header in headers for node in ast.walk(header)}
        for call in self._calls[function]:
            site = self._facts.calls[call]
            reads = site.name in contracts.CONVERSIONS or site.operation in common.READERS
            if (
                (reads and call not in tested and any(value.holds(DATA) for value in site.inputs))
                or (call in looped and any(t.compiles or t.differentiates for t in self.transforms_at(call)))
                or site.name in contracts.TRANSFERS
                or site.name.startswith((*common.OUTSIDE_WORLD, *common.HOST_RANDOM))
                or is_log_call(self._facts, call)
            ):
                return True
        return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in inside)

    def _is_library(self, function: Definition, hosts: set[Definition]) -> bool:
        """Return whether another file may trace the function.

        A function that takes nothing is a script's step. One inside host code is traced only if seen to be.
        """
        if (scope := self._program.scopes.get(function)) is None:  # It is in another file.
            return False
        if scope is not self._program.top.node:
            return scope not in hosts and self._is_library(scope, hosts)
        source = self._program.module.functions.get(function)  # type: ignore[arg-type]
        if source is not None and source.may_be_torch:
            return False
        return bool(parameters_of(function.args) or function.args.vararg)
