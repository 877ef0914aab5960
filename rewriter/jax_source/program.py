"""Analyses a whole JAX file, its top level included.

It takes two passes. The first finds the transforms and resolves the calls. From those follows which parameters are
traced, and the second pass starts from that.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.text_resolver import TextClass
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Value, join
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Definition, Signature, Site, Transformed, body_of
from rewriter.jax_source.entries import traced_parameters
from rewriter.jax_source.interpreter import ARRAY, JaxInterpreter, is_class
from rewriter.jax_source.parameters import Roles
from rewriter.jax_source.resolver import JaxResolver, is_helper
from rewriter.sources.library import Library
from rewriter.sources.module import SourceFunction, SourceModule

TOP_LEVEL = "<module>"


class JaxProgram(Program):
    resolver: JaxResolver

    def __init__(self, module: SourceModule, resolver: JaxResolver, first_pass: JaxProgram | None = None) -> None:
        super().__init__(resolver)
        self.module = module
        self.top: SourceFunction = top_level(module)
        self.transformed: dict[Site, dict[Any, None]] = collections.defaultdict(dict)
        """What each transform is applied to. `None` stands for something unknown."""
        self.decorators: set[Site] = set()
        self.uses: dict[ast.Call, set[Signature]] = {}
        """What each call runs."""
        self.handed: dict[ast.Call, set[Signature]] = {}
        """The functions that each call of `lax.cond`, a callback or the like is given."""
        self.roles = Roles(first_pass) if first_pass else None
        self.traced = traced_parameters(first_pass, self.roles) if first_pass and self.roles else set()
        self._globals: dict[str, Value] = {}
        for function in self._roots():
            unit = self.units.get(function.layers[-1].source)
            if unit is None or (function.receiver is not None and function.receiver not in unit.receivers()):
                self.add_root(function, takes_inputs=False)
                self.settle()

    def _roots(self) -> Iterator[Any]:
        """Yield the functions to analyse, last first: callers tend to come last, and say more than a signature."""
        sources = [s for s in self.module.functions.values() if not is_helper(s.node) and (s.owner or not s.is_nested)]
        yield self.resolver.function(self.top)
        for source in sorted(sources, key=lambda s: (s.node.name not in contracts.SETTING_UP, -s.node.lineno)):
            yield self.resolver.function(source, self.instance_of(source))

    def instance_of(self, source: SourceFunction) -> Any:
        return source.owner and self.resolver.instance(TextClass(source.module, source.owner))

    def _interpret(self, unit: Unit, node: ast.FunctionDef, origins: list[int] | None, plain: bool = False) -> Facts:
        facts = JaxInterpreter(self, unit, Facts(node), origins).run(dict(unit.arguments))
        if unit.source is self.top:
            last = next((facts.after[s] for s in node.body[::-1] if s in facts.after), {})
            found = {name: value for name, value in last.items() if value.references or value.may_be(ARRAYS)}
            if found != self._globals:
                self._globals = found
                self._queue = {other: None for other in self.units.values() if other is not unit} | self._queue
        return facts

    # What the interpreter asks for

    def free_variable(self, unit: Unit, name: str) -> Value | None:
        if unit.source.module is self.module and name in self._globals:
            return self._globals[name].but(kind=self._globals[name].kind & ~Kind.UNBOUND, storage=frozenset())
        return super().free_variable(unit, name) or self._imported_nearby(unit, name)

    def _imported_nearby(self, unit: Unit, name: str) -> Value | None:
        """Look a name up in all of the file's imports, since a class inside a function sees that function's."""
        imports = unit.source.module.all_imports if unit.source.is_nested else {}
        return self.resolver.imported(imports[name]) if name in imports else None

    def seeded(self, function: Definition, name: str, value: Value) -> Value:
        """Return `value`, which callers pass for a parameter, with what transforms and its own use say of it."""
        parameter = next((p for p in parameters_of(function.args) if p.arg == name), None)
        if self.roles is None or parameter is None:
            return value
        is_unsure = value.may_be(UNSURE) and not value.references
        if parameter in self.traced or (is_unsure and (parameter in self.roles.arrays or value.may_be(ARRAYS))):
            return join(value.but(kind=value.kind & ~(UNSURE | Kind.STATIC | Kind.SHAPE)), ARRAY)
        if is_unsure and parameter in self.roles.flags:
            return value.but(kind=value.kind & ~UNSURE | Kind.STATIC)
        return value

    def apply_transform(self, site: Site, target: Any, is_decorator: bool) -> None:
        self.transformed[site][target] = None
        if is_decorator:
            self.decorators.add(site)

    def note_call(self, site: CallSite, callee: Value) -> None:
        """Record which functions a call runs, and which it hands to one of jax's branches, loops or callbacks."""
        method = _method_name(site.node)
        found = {s for t in callee.references if not is_class(t) for s in self.resolver.signatures(t, method)}
        if found:
            self.uses.setdefault(site.node, set()).update(found)
        if site.name in contracts.CONTROL_FLOW or site.name in contracts.CALLBACKS:
            given = [t for value in site.inputs for part in (value, *value.parts()) for t in part.references]
            functions = [t for t in given if not self.resolver.family(t)]
            self.handed.setdefault(site.node, set()).update(s for t in functions for s in self.resolver.signatures(t))

    # Answers, once it has settled

    def family_at(self, node: ast.AST) -> str:
        """Return the family of the module in one of whose methods `node` stands, else empty."""
        scope: Any = node
        while (scope := self.scopes.get(scope)) is not None:
            if (source := self._sources.get(scope)) is not None and source.owner is not None:
                return self.resolver.family(self.instance_of(source))
        return ""

    @functools.cached_property
    def _sources(self) -> dict[Any, SourceFunction]:
        return {source.node: source for source in self.units}

    def targets_of(self, site: Site) -> list[Signature]:
        found = [s for target in self.transformed[site] for s in self.resolver.signatures(Transformed(site, target))]
        return sorted(set(found), key=lambda signature: (signature.node.lineno, signature.positional))

    def calls_through(self, site: Site, target: Signature) -> list[tuple[ast.Call, Signature]]:
        """Return the calls that reach `target` by way of the transform at `site`."""
        found = [(call, s) for call, signatures in self.uses.items() for s in signatures if s.node is target.node]
        return [(call, s) for call, s in found if site in s.sites or site in self.decorators]

    def facts_of(self, modules: Any = None) -> Facts:
        """Return the tables of all functions, or of those in `modules`, as one."""
        merged = Facts(self.top.node)
        for unit, facts in self.analysed():
            if modules is not None and unit.source.module not in modules:
                continue
            for field in dataclasses.fields(Facts):
                if isinstance(table := getattr(facts, field.name), (dict, set)):
                    getattr(merged, field.name).update(table)
        return merged

    @functools.cached_property
    def all_facts(self) -> Facts:
        return self.facts_of()

    @functools.cached_property
    def scopes(self) -> dict[ast.AST, Definition]:
        """Return the function that holds each node. Decorators and defaults belong to the function around."""
        found: dict[ast.AST, Definition] = {}
        pending: list[tuple[ast.AST, Any]] = [(node, self.top.node) for node in self.top.node.body]
        pending += [(source.node, None) for source in self.units if source.module is not self.module]
        while pending:
            node, scope = pending.pop()
            if scope:
                found[node] = scope
            if isinstance(node, Definition):
                decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
                pending += [(child, node) for child in (*parameters_of(node.args), *body_of(node))]
                pending += [(child, scope) for child in (*node.args.defaults, *decorators)]
            else:
                pending += [(child, scope) for child in ast.iter_child_nodes(node)]
        return found


def _method_name(call: ast.Call) -> str:
    """Return what the `method=` of Flax's `apply` names. A lookup such as `methods[key]` matches no method."""
    match next((keyword.value for keyword in call.keywords if keyword.arg == "method"), None):
        case ast.Attribute(attr=name) | ast.Constant(value=name):
            return str(name)
        case ast.Subscript() as lookup:
            return ast.unparse(lookup)
    return ""


@functools.lru_cache(maxsize=8)
def top_level(module: SourceModule) -> SourceFunction:
    """Return the file, as the body of a function."""
    node = ast.parse("def top_level(): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    node.body, node.end_lineno = module.tree.body, len(module.lines)
    return SourceFunction(module, node, TOP_LEVEL, None)


def analyse_file(module: SourceModule, library: Library | None = None) -> JaxProgram:
    resolver = JaxResolver(library or Library([module]))
    return JaxProgram(module, resolver, JaxProgram(module, resolver))
