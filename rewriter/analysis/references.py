"""The objects that a value may refer to, and the interface through which the analysis looks them up."""

from __future__ import annotations

import ast
import dataclasses
import types
from typing import Any, Literal, Protocol

from rewriter.analysis.values import Value
from rewriter.sources.module import SourceFunction


@dataclasses.dataclass(frozen=True)
class External:
    """Something in a library that the analysis knows by its contracts, such as `torch.nn.functional.linear`."""

    name: str
    built: bool = False
    """An instance of the class `name`."""
    in_place: bool = False
    """Whether it was built with `inplace`, or is a container that begins with such a layer."""


@dataclasses.dataclass(frozen=True)
class Config:
    """A configuration whose fields are not known."""


@dataclasses.dataclass(frozen=True)
class Instance:
    """Any instance of a class whose source is read."""

    cls: Any
    is_module: bool


@dataclasses.dataclass(frozen=True)
class Nested:
    """A function or lambda defined inside the function under analysis."""

    node: ast.FunctionDef | ast.Lambda


@dataclasses.dataclass(frozen=True)
class Layer:
    """A function's source, or that of a decorator's wrapper around it."""

    source: SourceFunction
    live: Any = None
    """The function object, at load time."""


@dataclasses.dataclass(frozen=True)
class Function:
    layers: tuple[Layer, ...]
    """Outermost first."""
    receiver: Any = None
    """The reference that it is bound to."""
    live: types.FunctionType | None = None
    dispatched: bool = False
    """Looked up on a module of the model, so that swapping the module's class replaces it."""
    is_property: bool = False
    setter: Function | None = None


def is_module(target: object) -> bool:
    """Return whether a reference is an instance of a subclass of `nn.Module`."""
    return isinstance(target, Instance) and target.is_module


def is_built(target: object) -> bool:
    """Return whether a reference is an instance of a library's class, known by the name of that class."""
    return isinstance(target, External) and target.built


def classes_of(value: Value) -> list[type]:
    """Return the classes of a built model that `value` may be an instance of."""
    return [r.cls for r in value.references if isinstance(r, Instance) and isinstance(r.cls, type)]


def runs_torch_code(cls: object) -> bool:
    """Return whether the `forward` of a class is one of torch's own."""
    return str(getattr(getattr(cls, "forward", None), "__module__", "")).startswith("torch.")


Route = Literal["dispatch", "name", "indirect"]


class Resolver(Protocol):
    """What lies outside the function under analysis: text alone, or a live model."""

    is_live: bool

    def free_variable(self, layer: Layer, name: str) -> Value | None: ...

    def imported(self, name: str) -> Value: ...

    def attribute(self, target: Any, name: str) -> Value | None:
        """Return `target.name`, or `None` where the attribute is missing."""

    def inherited(self, layer: Layer, receiver: Any, name: str) -> Value:
        """Return `super().name`."""

    def item(self, target: Any, key: Value | None) -> Value | None:
        """Return `target[key]`, or with no key any of its items. Return `None` where it is no container."""

    def any_config(self) -> Value:
        """Return a configuration of the model, where it is not known which."""

    def fields(self, target: Any) -> tuple[str, ...]:
        """Return the fields of a dataclass or a named tuple, in order."""

    def construct(self, target: Any) -> Value | None:
        """Return the result of calling a class, or `None` where `target` is no class."""
