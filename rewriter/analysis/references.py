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


Route = Literal["dispatch", "name", "indirect"]


class Resolver(Protocol):
    """What lies outside the function under analysis: text alone, or a live model."""

    is_live: bool

    def free_variable(self, layer: Layer, name: str) -> Value | None: ...

    def imported(self, name: str) -> Value: ...

    def attribute(self, target: Any, name: str) -> Value | None:
        """`None` where the attribute is missing."""

    def inherited(self, layer: Layer, receiver: Any, name: str) -> Value:
        """`super().name`."""

    def item(self, target: Any, key: Value | None) -> Value | None:
        """`target[key]`, or any of its items. `None` where it is no container."""

    def any_config(self) -> Value:
        """A configuration of the model, where it is not known which."""

    def fields(self, target: Any) -> tuple[str, ...]:
        """Return the fields of a dataclass or a named tuple, in order."""

    def construct(self, target: Any) -> Value | None:
        """The result of calling a class. `None` where `target` is no class."""
