"""Works out which definitions a package has to carry, so that its model reaches every function of a plan."""

from __future__ import annotations

import ast
import dataclasses
import functools
import linecache
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.analysis import contracts
from rewriter.analysis.live_resolver import closure_of, wrapped_chain
from rewriter.delivery.plans.cloning import Cloner
from rewriter.delivery.plans.plan import FunctionPlan, Plan, address_of, at_address
from rewriter.delivery.plans.settings import settings_of
from rewriter.errors import UsageError
from rewriter.findings import Finding
from rewriter.sources.files import plain_newlines
from rewriter.sources.live import source_of
from rewriter.sources.module import SourceModule
from rewriter.tracers import EVERY_TRACER

_DECORATOR_DEPTH = 3
Settings = dict[str, tuple[Any, ...]]
"""For the dotted path of an attribute, the values that it may have."""


@dataclasses.dataclass
class ClassExcerpt:
    node: ast.ClassDef
    members: set[str] = dataclasses.field(default_factory=set)
    """The methods and properties that are overridden."""
    setup: tuple[str, ...] = ()
    is_built: bool = False
    """Whether the model has a module of exactly this class."""


@dataclasses.dataclass(eq=False)
class Excerpt:
    """What a package takes from one module."""

    module: types.ModuleType
    source: SourceModule
    plans: dict[int, FunctionPlan] = dataclasses.field(default_factory=dict)
    """By the first line of the function."""
    functions: set[ast.FunctionDef] = dataclasses.field(default_factory=set)
    classes: dict[type, ClassExcerpt] = dataclasses.field(default_factory=dict)
    targets: set[str] = dataclasses.field(default_factory=set)
    """The qualified names of the functions that some call reaches by a route other than their name."""

    def value_of(self, node: ast.expr) -> Any:
        """Return what a dotted name, or the callee of a call, is in the module, and `None` for anything else."""
        if isinstance(node, ast.Call):
            return self.value_of(node.func)
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, types.ModuleType) else None
        return vars(self.module).get(node.id) if isinstance(node, ast.Name) else None


class Contents:
    def __init__(
        self, model: torch.nn.Module, entries: list[type], plan: Plan, extra: dict[type, str], is_torch_only: bool
    ) -> None:
        """Collect the definitions. Each of `entries` gets a class, edited or not, and `extra` adds to the setups."""
        self.model, self.plan, self.is_torch_only = model, plan, is_torch_only
        self.excerpts: dict[str, Excerpt] = {}
        self.homes: dict[Any, tuple[Excerpt, str]] = {}
        """For each module-level function that is carried, where it is and its name."""
        self.gaps: list[Finding] = []
        """What a load-time rewrite reaches, and the package does not."""
        self._replaces = Cloner(plan).replaces
        self._add_planned(plan)
        built = list(dict.fromkeys(type(module) for module in model.modules()))
        for base in {base for cls in built for base in cls.__mro__}:
            for name, member in vars(base).items():
                if self._replaces(function_in(member)) and not self._add_member(base, name):
                    self._add_gap(function_in(member))
        setups = {at_address(address): tuple(text for text, _ in found) for address, found in plan.setups.items()}
        setups |= {cls: (*setups.get(cls, ()), text) for cls, text in extra.items()}
        for cls in built:
            if cls in entries or cls in setups or self.overlays_of(cls):
                if (excerpt := self._class_excerpt(cls)) is not None:
                    excerpt.is_built, excerpt.setup = True, setups.get(cls, ())
                elif cls in entries:
                    raise UsageError(f"{cls.__name__} cannot be packaged: its module has no source for it")
        for definition in [definition for found in self.excerpts.values() for definition in _definitions(found)]:
            self._add_decorators(*definition)

    def overlays_of(self, cls: type) -> list[type]:
        """Return the classes in the method resolution order of `cls` that the package overrides."""
        homes = ((base, self.excerpts.get(base.__module__)) for base in cls.__mro__)
        return [base for base, home in homes if home is not None and base in home.classes]

    def settings_of(self, cls: type) -> Settings:
        """Return the settings that edits rest on in all modules of a class, but for those that `finish_init` reads."""
        modules = [module for module in self.model.modules() if isinstance(module, cls)]
        found = [{".".join(names): values for names, values in settings_of(m, self.plan)} for m in modules]
        setups = " ".join(text for m in modules for text, _ in self.plan.setups.get(address_of(type(m)), ()))
        shared = [entry for entry in found[0].items() if all(entry in own.items() for own in found)] if found else []
        return {path: values for path, values in shared if not re.search(rf"\.{re.escape(path)}\b", setups)}

    def _add_planned(self, plan: Plan) -> None:
        by_path = module_names_by_path()
        for key, planned in plan.functions.items():
            qualname, line, _ = key.rsplit(":", 2)
            excerpt = self._excerpt(by_path.get(planned.path, ""))
            if excerpt is None or not self._add_around(excerpt, int(line)):
                self.gaps.append(_gap(planned.path, int(line), qualname))
                continue
            excerpt.plans[int(line)] = planned
            for callee in (vars(excerpt.module)[name] for name in planned.callees if name in vars(excerpt.module)):
                if self._replaces(callee) and self._add_function(callee) is None:
                    self._add_gap(callee)
            for target in filter(self._replaces, map(at_address, planned.targets)):
                if (home := self._add_function(target)) is None:
                    self._add_gap(target)
                else:
                    home[0].targets.add(home[1])

    def _excerpt(self, name: str) -> Excerpt | None:
        if name not in self.excerpts:
            path = getattr(sys.modules.get(name), "__file__", None)
            if name == "__main__" or not path or not (lines := linecache.getlines(path)):
                return None
            self.excerpts[name] = Excerpt(sys.modules[name], SourceModule(plain_newlines("".join(lines)), path, name))
        return self.excerpts[name]

    def _class_excerpt(self, cls: Any) -> ClassExcerpt | None:
        excerpt = self._excerpt(cls.__module__) if isinstance(cls, type) else None
        if excerpt is None or at_address(f"{cls.__module__}:{cls.__name__}") != cls:
            return None
        if cls not in excerpt.classes:
            nodes = [n for n in excerpt.source.statements if isinstance(n, ast.ClassDef) and n.name == cls.__name__]
            if not nodes:
                return None
            # A module may define a class twice, under `if` and `else`. Its methods tell which one ran.
            sources = [source_of(f) for m in vars(cls).values() for f in wrapped_chain(function_in(m))][:8]
            lines = {source.owner.lineno for source in sources if source is not None and source.owner is not None}
            excerpt.classes[cls] = ClassExcerpt(next((n for n in nodes if n.lineno in lines), nodes[-1]))
        return excerpt.classes[cls]

    def _add_member(self, cls: Any, name: str) -> bool:
        excerpt = self._class_excerpt(cls)
        if excerpt is None or not definitions_of(excerpt.node, {name}):
            return False
        excerpt.members.add(name)
        return True

    def _add_around(self, excerpt: Excerpt, line: int) -> bool:
        """Carry the module-level function or the method that holds the line."""
        for source in excerpt.source.functions.values():
            if source.first_line <= line <= (source.node.end_lineno or 0) and not source.is_nested:
                if source.owner is not None:
                    cls = vars(excerpt.module).get(source.qualname.rpartition(".")[0])
                    return self._add_member(cls, source.node.name)
                excerpt.functions.add(source.node)
                self.homes.setdefault(vars(excerpt.module).get(source.qualname), (excerpt, source.qualname))
                self.homes.pop(None, None)
                return True
        return False

    def _add_function(self, function: types.FunctionType) -> tuple[Excerpt, str] | None:
        """Carry the definition whose result, once decorated, is `function`. Return its module and qualified name."""
        layers = list(wrapped_chain(function))
        held = [value for value in closure_of(layers[-1]).values() if isinstance(value, types.FunctionType)]
        for inner in (*layers[::-1], *held):  # A decorator without `functools.wraps` shows only in the closure.
            home, code = inner.__globals__.get("__name__", ""), inner.__code__
            if at_address(f"{home}:{code.co_qualname}") is function and (excerpt := self._excerpt(home)):
                return (excerpt, code.co_qualname) if self._add_around(excerpt, code.co_firstlineno) else None
        return None

    def _add_decorators(self, excerpt: Excerpt, node: ast.FunctionDef | ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            self._leads_to_plan(excerpt.value_of(decorator), _DECORATOR_DEPTH)

    def _leads_to_plan(self, function: Any, depth: int) -> bool:
        """Return whether a decorator leads to an edit. One that leaves the wrapping to another is carried too."""
        if not isinstance(function, types.FunctionType) or not depth:
            return False
        if contracts.is_opaque(function.__globals__.get("__name__", "")):
            return False
        callees = [function.__globals__.get(name) for name in _global_names(function.__code__)]
        if any([self._leads_to_plan(callee, depth - 1) for callee in callees if callee is not function]):  # noqa: C419
            return self._add_function(function) is not None
        home = self.homes.get(function)
        return home is not None and any(
            source.first_line in home[0].plans and source.qualname.startswith(f"{home[1]}.<locals>.")
            for source in home[0].source.functions.values()
        )

    def _add_gap(self, function: types.FunctionType) -> None:
        code = list(wrapped_chain(function))[-1].__code__
        self.gaps.append(_gap(code.co_filename, code.co_firstlineno, code.co_qualname))


def module_names_by_path() -> dict[str | None, str]:
    return {vars(module).get("__file__"): name for name, module in list(sys.modules.items()) if module}


def function_in(member: Any) -> Any:
    """Return the function behind a static method, a class method or a property."""
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def definitions_of(node: ast.ClassDef, names: set[str]) -> list[ast.FunctionDef]:
    return [method for method in node.body if isinstance(method, ast.FunctionDef) and method.name in names]


def _definitions(excerpt: Excerpt) -> Iterator[tuple[Excerpt, ast.FunctionDef | ast.ClassDef]]:
    yield from ((excerpt, node) for node in excerpt.functions)
    for found in (found for found in excerpt.classes.values() if found.members):
        yield excerpt, found.node
        yield from ((excerpt, node) for node in definitions_of(found.node, found.members))


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _gap(path: str, line: int, qualname: str) -> Finding:
    reason = "The function is not defined at the top of a module or a class, so the package keeps its stock form."
    advice = "Move it there, or call `rewriter.rewrite` on the loaded model."
    return Finding("not-packaged", path, line, 0, qualname, "refused", reason, advice, blocks=EVERY_TRACER)
