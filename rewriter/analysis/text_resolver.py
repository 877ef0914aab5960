"""Looks names up in source text alone."""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts, libraries
from rewriter.analysis.facts import CallSite
from rewriter.analysis.program import Evidence, Program, Unit
from rewriter.analysis.references import Config, External, Function, Instance, Layer
from rewriter.analysis.syntax import attribute_of, callee_of, is_name, name_of
from rewriter.analysis.text_program import TextProgram
from rewriter.analysis.values import STATIC, UNKNOWN, Kind, Value, constant, container_of, join_all, reference
from rewriter.runtime.aliases import current_name
from rewriter.sources.library import Library
from rewriter.sources.module import SourceFunction, SourceModule, definitions_in, flat_statements, mangled


@dataclasses.dataclass(frozen=True)
class TextClass:
    module: SourceModule
    node: ast.ClassDef


class TextResolver:
    is_live = False

    def __init__(self, library: Library) -> None:
        self.library = library
        self._globals: dict[tuple[SourceModule, str], Value | None] = {}
        self._lineages: dict[TextClass, list[Any]] = {}
        self._members: dict[TextClass, dict[str, ast.AST]] = {}
        self._instances: dict[TextClass, Instance] = {}
        self._initial: dict[TextClass, dict[str, Value]] = {}

    def free_variable(self, layer: Layer, name: str) -> Value | None:
        return self.global_value(layer.source.module, name)

    def global_value(self, module: SourceModule, name: str) -> Value | None:
        if (module, name) not in self._globals:
            self._globals[module, name] = None  # Imports may be circular.
            self._globals[module, name] = self._look_up_global(module, name)
        return self._globals[module, name]

    def _look_up_global(self, module: SourceModule, name: str) -> Value | None:
        node = module.definitions.get(name)
        if name in module.imports and not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            return self.imported(module.imports[name])
        if node is None:
            return None
        if module.is_carried(node):
            return reference(External(f"{contracts.RUNTIME}.{current_name(name.lstrip('_'))}"))
        return self.definition(module, node)

    def imported(self, name: str) -> Value:
        parent, _, last = name.rpartition(".")
        if not contracts.is_opaque(name) and not f"{name}.".startswith(contracts.UNREAD_IN_TEXT):
            if (module := self.library.find(name)) is not None:
                return reference(External(contracts.RUNTIME) if module.is_runtime_copy else module)
            if parent and (module := self.library.find(parent)) is not None:
                return self.global_value(module, last) or UNKNOWN
        return reference(External(name))

    def definition(self, module: SourceModule, node: ast.AST, receiver: Any = None) -> Value:
        """Return the value of a definition, or of an expression at module or class level."""
        if isinstance(node, ast.FunctionDef):
            return reference(self.function(module.functions[node], receiver))
        if isinstance(node, ast.ClassDef):
            return reference(TextClass(module, node))
        if isinstance(node, ast.Name):
            return self.global_value(module, node.id) or UNKNOWN
        if isinstance(node, ast.Attribute):
            owners = self.definition(module, node.value).references
            return join_all([self.attribute(owner, node.attr) or UNKNOWN for owner in owners] or [UNKNOWN])
        if isinstance(node, (ast.Dict, ast.List, ast.Tuple, ast.Set)):
            items = node.values if isinstance(node, ast.Dict) else node.elts
            return container_of(join_all(self.definition(module, item) for item in items))
        if isinstance(node, ast.Call):
            return self._called(module, node)
        return constant(node.value) if isinstance(node, ast.Constant) else STATIC

    def _called(self, module: SourceModule, node: ast.Call) -> Value:
        """Return the result of a call at module or class level."""
        if (attribute_of(node.func) or name_of(node.func)) in contracts.LOGGER_FACTORIES:
            return reference(External(contracts.LOGGER))
        for target in self.definition(module, node.func).references:
            package, _, name = target.name.partition(".") if isinstance(target, External) else ("", "", "")
            if package == "torch" and name in contracts.CHEAP_AND_SAFE:
                return Value(Kind.TENSOR)
            if isinstance(target, TextClass):  # A registry keeps its functions in a class-level dictionary.
                tables = [m for m in self.members(target).values() if isinstance(m, ast.Dict)]
                if tables:
                    return self.definition(target.module, tables[0])
        return STATIC

    def function(self, source: SourceFunction, receiver: Any = None) -> Function:
        """Return the function with its decorators. `receiver` is the instance or class on which it is looked up."""
        marks = {ast.unparse(decorator).rpartition(".")[2] for decorator in source.node.decorator_list}
        if "staticmethod" in marks or (not isinstance(receiver, Instance) and "classmethod" not in marks):
            receiver = None
        wrappers = [
            target.layers[-1]
            for decorator in source.node.decorator_list
            for target in self.definition(source.module, callee_of(decorator)).references
            if isinstance(target, Function)
        ]
        is_property = receiver is not None and bool(marks & {"property", "cached_property"})
        siblings = source.owner.body if is_property and source.owner else []
        setters = [
            self.function(source.module.functions[node], receiver)
            for node in siblings
            if isinstance(node, ast.FunctionDef) and node.name == source.node.name and _is_accessor(node, "setter")
        ]
        return Function(
            (*wrappers, Layer(source)), receiver, is_property=is_property, setter=next(iter(setters), None)
        )

    def attribute(self, target: Any, name: str) -> Value | None:
        if isinstance(target, External):
            return reference(External(f"{target.name}.{name}"))
        if isinstance(target, SourceModule):
            return self.global_value(target, name) or self.imported(f"{target.name}.{name}")
        cls = target.cls if isinstance(target, Instance) else target
        if isinstance(target, Instance) and name == "config":
            return reference(Config())
        if name in contracts.STATIC_MEMBERS:
            return STATIC
        if not isinstance(cls, TextClass):
            return UNKNOWN
        found = self._member(self.lineage(cls), target, name)
        is_method = found is not None and any(isinstance(part, Function) for part in found.references)
        if isinstance(target, Instance) and not is_method and name in self.initial_attributes(cls):
            return self.initial_attributes(cls)[name]
        if isinstance(target, Instance) and not is_method and not target.is_module:
            return self._field(cls, name) or found or UNKNOWN
        return found or UNKNOWN

    def _field(self, cls: TextClass, name: str) -> Value | None:
        """Return what a field of a dataclass holds: what it is annotated with, whatever its default."""
        for node in (node for base in self.lineage(cls) if isinstance(base, TextClass) for node in base.node.body):
            if isinstance(node, ast.AnnAssign) and is_name(node.target, name) and not name.startswith("_"):
                declared = libraries.declared(node.annotation)
                return declared if declared.holds(Kind.TENSOR) else UNKNOWN
        return None

    def _member(self, lineage: Iterable[Any], receiver: Any, name: str) -> Value | None:
        for cls in lineage:
            if isinstance(cls, TextClass) and name in self.members(cls):
                return self.definition(cls.module, self.members(cls)[name], receiver)
        return None

    def members(self, cls: TextClass) -> dict[str, ast.AST]:
        if cls not in self._members:
            body = [node for node in flat_statements(cls.node.body) if not _is_accessor(node, "setter", "deleter")]
            self._members[cls] = {mangled(name, cls.node): node for name, node in definitions_in(body).items()}
        return self._members[cls]

    def lineage(self, cls: TextClass) -> list[Any]:
        """Return the class and its bases, nearest first."""
        if cls not in self._lineages:
            found = self._lineages[cls] = [cls]
            for base in (part for node in cls.node.bases for part in self.definition(cls.module, node).references):
                ancestors = list(self.lineage(base)) if isinstance(base, TextClass) else [base]
                found[:] = [known for known in found if known == cls or known not in ancestors] + ancestors
        return self._lineages[cls]

    def initial_attributes(self, cls: TextClass) -> dict[str, Value]:
        """Return the attributes that `__init__` sets."""
        if cls not in self._initial:
            self._initial[cls] = {}
            instance, program = self.instance(cls), _Construction(self, is_constructing=True)
            for function in self.method(instance, "__init__").references:
                if isinstance(function, Function) and not _is_bookkeeping(function):
                    program.add_root(dataclasses.replace(function, layers=function.layers[-1:]), takes_inputs=False)
            program.settle()
            self._initial[cls] = {name: _as_built(value) for name, value in program.stored[instance].items()}
        return self._initial[cls]

    def instance(self, cls: TextClass) -> Instance:
        if cls not in self._instances:
            self._instances[cls] = Instance(cls, self._is_module(cls))
        return self._instances[cls]

    def _is_module(self, cls: TextClass) -> bool:
        """Return whether the class derives from `nn.Module`.

        Where a base cannot be read, a `forward` decides. A pipeline has one too, but all its bases are known.
        """
        lineage = self.lineage(cls)
        names = [base.name for base in lineage if isinstance(base, External)]
        if any(name.startswith("torch.nn.") for name in names):
            return True
        classes = [base for base in lineage if isinstance(base, TextClass)]
        bases = [self.definition(c.module, node) for c in classes for node in c.node.bases]
        is_open = any(not base.references for base in bases) or any(not _is_standard(name) for name in names)
        return is_open and any("forward" in self.members(c) for c in classes)

    def method(self, instance: Instance, name: str) -> Value:
        return self._member(self.lineage(instance.cls), instance, name) or UNKNOWN

    def inherited(self, layer: Layer, receiver: Any, name: str) -> Value:
        if layer.source.owner is None:
            return UNKNOWN
        bases = self.lineage(TextClass(layer.source.module, layer.source.owner))[1:]
        return self._member(bases, receiver, name) or UNKNOWN

    def item(self, target: Any, key: Value | None) -> Value | None:
        if isinstance(target, Instance):  # An output class, or a container of layers.
            return UNKNOWN.but(fed=not target.is_module)
        return reference(target) if isinstance(target, Config) else None

    def any_config(self) -> Value:
        return reference(Config())

    def fields(self, target: Any) -> tuple[str, ...]:
        body = target.node.body if isinstance(target, TextClass) and "__init__" not in self.members(target) else ()
        return tuple(ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign))

    def construct(self, target: Any) -> Value | None:
        return reference(self.instance(target)) if isinstance(target, TextClass) else None


class _Construction(Program):
    def call(self, caller: Unit, function: Function, site: CallSite | None, excluded: frozenset[str]) -> Value:
        bare = dataclasses.replace(function, layers=function.layers[-1:])
        return UNKNOWN if _is_bookkeeping(function) else super().call(caller, bare, site, excluded)


def _is_accessor(node: ast.stmt, *kinds: str) -> bool:
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return any(isinstance(decorator, ast.Attribute) and decorator.attr in kinds for decorator in decorators)


def _is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def _is_bookkeeping(function: Function) -> bool:
    return any(layer.source.module.name in contracts.BOOKKEEPING for layer in function.layers[-1:])


def _as_built(value: Value) -> Value:
    """Return what `__init__` computes from its own arguments as a setting, unless it is seen to be a tensor."""
    kind = value.kind & ~(Kind.HOST | Kind.RAGGED | Kind.UNBOUND | Kind.SHAPE)
    if value.may_be(Kind.RAGGED):
        kind |= Kind.TENSOR
    elif value.may_be(Kind.HOST | Kind.SHAPE):
        kind |= Kind.STATIC
    return value.but(kind=kind or Kind.UNKNOWN, fed=False, constants=None, optional=frozenset())


def analyse_text(
    modules: list[SourceModule], everything: bool = False, editable: Any = None, evidence: Evidence | None = None
) -> TextProgram:
    """Analyse all that the models in `modules` can reach.

    With `everything`, a module that defines no model, such as a file of helpers, counts as reached in full.
    """
    resolver = TextResolver(Library(modules))
    program = TextProgram(resolver, editable or (lambda source: source.module in modules), _shared_resolver)
    program.evidence = evidence or Evidence()
    for module in modules:
        entries = _entries(resolver, module)
        if module.uses_jax:
            program.jax_modules.append(module)
        if not entries and everything:
            entries = [_unbound(resolver, s) for s in module.functions.values() if not s.is_nested and s.may_be_torch]
        # Outer models come last in a file. What they pass on says more about their layers than a signature does.
        for function in reversed(entries):
            source = function.layers[-1].source
            unit = program.units.get(source)
            if unit is None or (function.receiver is not None and function.receiver not in unit.receivers()):
                program.add_root(function, takes_inputs=source.node.name == "forward")
                program.settle()
    return program


def holds_models(module: SourceModule) -> bool:
    return bool(_entries(TextResolver(Library([module])), module))


@functools.lru_cache(maxsize=256)
def _shared_resolver(module: SourceModule) -> TextResolver:
    return TextResolver(Library([module]))


def _entries(resolver: TextResolver, module: SourceModule) -> list[Function]:
    """Return the `forward` of each model that the module defines."""
    found = []
    for cls in (TextClass(module, node) for node in _classes_in(module.statements) if module.dialect != "jax"):
        if (instance := resolver.instance(cls)).is_module:
            forward = resolver.method(instance, "forward")
            found += [target for target in forward.references if isinstance(target, Function) and target.receiver]
    return found


def _classes_in(statements: Iterable[ast.stmt]) -> Iterator[ast.ClassDef]:
    for node in (node for node in statements if isinstance(node, (ast.ClassDef, ast.FunctionDef))):
        if isinstance(node, ast.ClassDef):
            yield node
        yield from _classes_in(flat_statements(node.body))


def _unbound(resolver: TextResolver, source: SourceFunction) -> Function:
    owner = None if source.owner is None else resolver.instance(TextClass(source.module, source.owner))
    return resolver.function(source, owner)
