"""Looks names up in a built model. It reads attributes, and runs none of the model's code."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import inspect
import itertools
import logging
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rewriter.analysis import contracts
from rewriter.analysis.layers import entry_method
from rewriter.analysis.program import Evidence, Program
from rewriter.analysis.references import External, Function, Instance, Layer
from rewriter.analysis.values import (
    NOTHING,
    STATIC,
    TENSOR,
    UNKNOWN,
    Kind,
    Mark,
    Value,
    constant,
    container_of,
    join_all,
    reference,
    tuple_of,
)
from rewriter.sources.live import source_of

MAX_ITEMS = 64
_MISSING = object()
_HOMES = ("torch", "torch.nn.functional", "torch.nn", "torch.compiler", "torch.jit", "torch.linalg", "math", "numpy")
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential, torch.nn.ParameterList)


@dataclasses.dataclass(frozen=True)
class LiveObject:
    """A class, a Python module, a configuration or a table, compared by identity."""

    identity: int
    target: Any = dataclasses.field(compare=False)


def wrapped_chain(function: Any) -> Iterator[types.FunctionType]:
    """Yield a function, and each function that it wraps."""
    while isinstance(function, types.FunctionType):
        yield function
        function = wrapped_function(function)


def _is_memoized_table(thing: Any) -> bool:
    if not isinstance(thing, functools._lru_cache_wrapper) or not hasattr(thing.__wrapped__, "__code__"):
        return False
    names = {name.rstrip("_") for name in thing.__wrapped__.__code__.co_names}
    makes_tensor = not names.isdisjoint(contracts.FACTORIES | contracts.CONTIGUOUS_RESULTS)
    return makes_tensor and names.isdisjoint(contracts.SAMPLERS)


def wrapped_function(function: types.FunctionType) -> Any:
    """Return what a decorator's wrapper calls. `__wrapped__` counts only if it is in the wrapper's closure."""
    inner = vars(function).get("__wrapped__")
    return inner if any(value is inner for value in closure_of(function).values()) else None


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            found[name] = cell.cell_contents
    return found


def _is_opaque(thing: Any) -> bool:
    home = thing.__globals__.get("__name__") if isinstance(thing, types.FunctionType) else thing.__module__
    return contracts.is_opaque(home or "")


def _is_config(thing: Any) -> bool:
    lineage = {cls.__module__ for cls in type(thing).__mro__}
    return isinstance(thing, types.SimpleNamespace) or "transformers.configuration_utils" in lineage


def switches_of(model: torch.nn.Module) -> frozenset[str]:
    """Name the training switches that the analysis takes for both on and off.

    In training mode those are the ones that are on, and the ones that no method of the model would turn on.
    """
    modules, switches = list(model.modules()), contracts.TRAINING_SWITCHES
    on = {name for name in switches if any(vars(module).get(name) is True for module in modules)}
    unnoticed = {name for name, method in switches.items() if not hasattr(type(model), method)}
    return frozenset(on | unnoticed if "training" in on else ())


class LiveResolver:
    is_live = True

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules: dict[type, list[Any]] = collections.defaultdict(list)
        for module in model.modules():
            self.modules[type(module)].append(module)
        self.switches = switches_of(model)
        self.is_provisional = False
        """Whether the analysis took a training switch for off."""
        self.unreadable: dict[types.FunctionType, None] = {}
        """Functions that a forward pass reaches, and that have no source."""
        self._plain_objects: dict[type, dict[int, Any]] = collections.defaultdict(dict)
        self._attributes: dict[tuple[Any, str], Value | None] = {}
        self._layers: dict[types.FunctionType, tuple[Layer, ...]] = {}

    def value_of(self, thing: Any, depth: int = 0) -> Value:
        """Return what the analysis knows of a Python object."""
        if thing is None or type(thing) in (bool, int, float, str):
            return constant(thing)
        if isinstance(thing, torch.Tensor):
            return TENSOR.but(marks=Mark.MASK) if thing.dtype == torch.bool else TENSOR
        if isinstance(thing, (Mapping, *_CONTAINERS)) or hasattr(type(thing), "_global_mapping"):
            return self._table(thing)
        if isinstance(thing, torch.nn.Module):
            return self._module(thing)
        if isinstance(thing, (tuple, list, set, frozenset)):
            items = [self.value_of(item, depth + 1) for item in list(thing)[:MAX_ITEMS]] if depth < 3 else [UNKNOWN]
            is_short = isinstance(thing, tuple) and len(items) == len(thing) <= 8
            return tuple_of(items) if is_short else container_of(join_all(items) if items else STATIC)
        if isinstance(thing, logging.Logger):
            return reference(External(contracts.LOGGER))
        if isinstance(thing, types.ModuleType):
            return self.imported(thing.__name__)
        if isinstance(thing, types.MethodType):
            owner = next(iter(self.value_of(thing.__self__).references), None)
            return self._function(thing.__func__, owner) if isinstance(owner, Instance) else UNKNOWN
        if isinstance(thing, types.FunctionType):
            return self._function(thing)
        if _is_memoized_table(thing):
            return reference(External(contracts.MEMOIZED_FUNCTION))
        if isinstance(thing, functools.partial) and thing.keywords.get("inplace"):
            return reference(External("torch.nn.Module", built=True, in_place=True))
        if isinstance(thing, (types.BuiltinFunctionType, type)) and _is_opaque(thing):
            return reference(External(_public_name(thing)))
        if isinstance(thing, type) or _is_config(thing):
            return reference(LiveObject(id(thing), thing))
        if _is_opaque(type(thing)):
            return UNKNOWN if callable(thing) or "cache" in type(thing).__module__ else STATIC
        self._plain_objects[type(thing)][id(thing)] = thing
        return reference(Instance(type(thing), is_module=False))

    def _table(self, thing: Any) -> Value:
        references: set[Any] = {LiveObject(id(thing), thing)}
        if isinstance(thing, torch.nn.Module):
            references |= self._module(thing).references
        return Value(Kind.STATIC | Kind.CONTAINER, frozenset(references))

    def _module(self, module: torch.nn.Module) -> Value:
        return reference(Instance(type(module), is_module=True))

    def _function(self, function: Any, receiver: Any = None, is_property: bool = False) -> Value:
        if not isinstance(function, types.FunctionType):
            return UNKNOWN
        if function not in self._layers:
            read = [(layer, source_of(layer)) for layer in wrapped_chain(function) if not _is_opaque(layer)]
            self.unreadable |= {f: None for f, source in read if source is None and f.__name__ != "<lambda>"}
            self._layers[function] = tuple(Layer(source, layer) for layer, source in read if source is not None)
        if not self._layers[function] and _is_opaque(function):
            if isinstance(receiver, Instance) and function.__name__ == "forward":
                return reference(External(_public_name(_defining_class(receiver.cls)), built=True))
            return UNKNOWN if receiver is not None else reference(External(_public_name(function)))
        dispatched = isinstance(receiver, Instance) and receiver.cls in self.modules
        return reference(Function(self._layers[function], receiver, function, dispatched, is_property))

    def free_variable(self, layer: Layer, name: str) -> Value | None:
        assert layer.live is not None
        thing = closure_of(layer.live).get(name, layer.live.__globals__.get(name, _MISSING))
        if thing is not None and thing is wrapped_function(layer.live):
            return UNKNOWN  # A call of the decorated function enters each of its layers itself.
        return None if thing is _MISSING else self.value_of(thing)

    def imported(self, name: str) -> Value:
        if contracts.is_opaque(name):
            return reference(External(name))
        if name in sys.modules:
            return reference(LiveObject(id(sys.modules[name]), sys.modules[name]))
        parent, _, last = name.rpartition(".")
        thing = vars(sys.modules[parent]).get(last, _MISSING) if parent in sys.modules else _MISSING
        return UNKNOWN if thing is _MISSING else self.value_of(thing)

    def instances(self, target: Instance) -> list[Any]:
        return self.modules.get(target.cls) or list(self._plain_objects[target.cls].values())

    def attribute(self, target: Any, name: str) -> Value | None:
        if (target, name) not in self._attributes:
            self._attributes[target, name] = self._look_up(target, name)
        return self._attributes[target, name]

    def _look_up(self, target: Any, name: str) -> Value | None:
        if isinstance(target, Instance):
            if name in contracts.STATIC_MEMBERS and name not in contracts.TRAINING_SWITCHES:
                return STATIC
            value = self._of_instances(target, name)
            if name in contracts.TRAINING_SWITCHES and value is not None and value.constants:
                self.is_provisional |= name not in self.switches
                return constant(False, True) if name in self.switches else value
            return value
        if not isinstance(target, LiveObject):
            return UNKNOWN
        thing = target.target
        if _is_config(thing):
            return self._of_config(thing, name)
        if isinstance(thing, type):
            return self._member(inspect.getattr_static(thing, name, _MISSING), target)
        if isinstance(thing, types.ModuleType) and name in vars(thing):
            return self.value_of(vars(thing)[name])
        return None if isinstance(thing, torch.nn.Module) else UNKNOWN

    def _of_config(self, config: Any, name: str) -> Value | None:
        try:
            thing = getattr(config, name)
        except Exception:  # Some configurations raise errors of their own for a field that they lack.
            return STATIC if name in contracts.MUTABLE_CONFIG or "*" in name else None
        value = STATIC if isinstance(thing, types.MethodType) else self.value_of(thing)
        return value.but(constants=None) if name in contracts.MUTABLE_CONFIG else value

    def _of_instances(self, target: Instance, name: str) -> Value | None:
        member = inspect.getattr_static(target.cls, name, _MISSING)
        if isinstance(member, (types.FunctionType, property, functools.cached_property, staticmethod, classmethod)):
            return self._member(member, target)
        if _is_memoized_table(member):
            return reference(External(contracts.MEMOIZED_METHOD))
        found = []
        for instance in self.instances(target):
            own = vars(instance) if hasattr(instance, "__dict__") else {}
            tables = [own, *(own.get(key, {}) for key in ("_parameters", "_buffers", "_modules"))]
            if "*" in name:
                things = [table[key] for table in tables for key in fnmatch.filter(table, name)] + [member]
            else:
                things = [next((table[name] for table in tables if name in table), member)]
            found += [Value(Kind.UNBOUND) if thing is _MISSING else self.value_of(thing) for thing in things]
        value = join_all(found) if found else UNKNOWN
        return None if value.only(Kind.UNBOUND) else value

    def _member(self, member: Any, owner: Any) -> Value | None:
        """Return the value of a class attribute, as looked up on `owner`, which is an instance or a class."""
        receiver = owner if isinstance(owner, Instance) else None
        if isinstance(member, staticmethod):
            return self._function(member.__func__)
        if isinstance(member, classmethod):
            return self._function(member.__func__, owner if receiver is None else LiveObject(id(owner.cls), owner.cls))
        if isinstance(member, (property, functools.cached_property)):
            getter = member.fget if isinstance(member, property) else member.func
            if receiver is None:
                return UNKNOWN
            found = self._function(getter, receiver, True)
            setters = self._function(getattr(member, "fset", None), receiver).references
            for setter, own in itertools.product(setters, found.references):
                if isinstance(setter, Function) and isinstance(own, Function):
                    return reference(dataclasses.replace(own, setter=setter))
            return found
        if isinstance(member, types.FunctionType):
            return self._function(member, receiver)
        return None if member is _MISSING else self.value_of(member)

    def inherited(self, layer: Layer, receiver: Any, name: str) -> Value:
        assert layer.live is not None
        lineage, home = receiver.cls.__mro__, closure_of(layer.live).get("__class__")
        if home not in lineage:
            return UNKNOWN
        for cls in lineage[lineage.index(home) + 1 :]:
            if name in vars(cls):
                found = self._member(vars(cls)[name], receiver) or UNKNOWN
                parts = [
                    dataclasses.replace(r, dispatched=False) if isinstance(r, Function) else r
                    for r in found.references
                ]
                return found.but(references=frozenset(parts))
        return UNKNOWN

    def item(self, target: Any, key: Value | None) -> Value | None:
        if isinstance(target, Instance) and issubclass(target.cls, _CONTAINERS):
            return NOTHING  # The table that comes with it answers.
        if not isinstance(target, LiveObject) or not self.value_of(target.target).may_be(Kind.CONTAINER):
            return None
        thing = target.target
        if isinstance(thing, torch.nn.Module):
            return join_all(self.value_of(part) for part in (*thing._modules.values(), *thing._parameters.values()))
        if key is None:
            return STATIC
        entries = dict.items(thing) if isinstance(thing, dict) else [(name, thing[name]) for name in thing]
        values = [value for name, value in entries if key.constants is None or name in key.constants][:MAX_ITEMS]
        if not values:
            return STATIC
        value = join_all(self.value_of(value) for value in values)
        is_settled = all(callable(entry) or isinstance(entry, str) for entry in values)
        return value if is_settled else value.but(constants=None)

    def any_config(self) -> Value:
        found = [self.attribute(Instance(cls, is_module=True), contracts.CONFIG) for cls in self.modules]
        return join_all(value.but(kind=Kind.STATIC) for value in found if value is not None) if any(found) else UNKNOWN

    def fields(self, target: Any) -> tuple[str, ...]:
        cls = target.target if isinstance(target, LiveObject) else None
        return tuple(getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ()))

    def construct(self, target: Any) -> Value | None:
        if not isinstance(target, LiveObject) or not isinstance(target.target, type):
            return None
        if issubclass(target.target, (Mapping, tuple)):
            is_record = issubclass(target.target, tuple) and self.fields(target)
            return UNKNOWN.but(fed=True, references=frozenset([Instance(target.target, False)] if is_record else []))
        return reference(Instance(target.target, issubclass(target.target, torch.nn.Module)))


def _defining_class(cls: type) -> type:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def _public_name(thing: Any) -> str:
    name = getattr(thing, "__name__", "")
    if (owner := getattr(thing, "__self__", None)) is not None and "random" in type(owner).__module__:
        return f"random.{name}"
    homes = [home for home in _HOMES if home in sys.modules and vars(sys.modules[home]).get(name) is thing]
    module = getattr(thing, "__module__", None) or ""
    if module.startswith(f"{contracts.RUNTIME}."):
        module = contracts.RUNTIME
    return f"{homes[0] if homes else module.removeprefix('_')}.{name}"


def analyse_model(model: torch.nn.Module, evidence: Evidence | None = None) -> tuple[Program, LiveResolver]:
    """Analyse all that the forward pass of any module in `model` can reach."""
    resolver = LiveResolver(model)
    program = Program(resolver, evidence)
    takes_inputs = True
    for cls in list(resolver.modules):
        instance = Instance(cls, is_module=True)
        methods = [
            resolver.attribute(instance, name) or UNKNOWN for name in (entry_method(resolver, instance), "forward")
        ]
        for function in dict.fromkeys(target for method in methods for target in method.references):
            if isinstance(function, Function) and function.layers:
                unit = program.units.get(function.layers[-1].source)
                if unit is None or instance not in unit.receivers():
                    program.add_root(function, takes_inputs)
                    program.settle()
                takes_inputs = False
    return program, resolver
