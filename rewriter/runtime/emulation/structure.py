"""Take nested values apart into tensors and a constant layout: only tensors can cross `torch.cond`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    guard_scalar,
    has_static_value,
    statically_known_true,
)

from rewriter.runtime.core.internals import example_size, has_unbacked_size, is_exporting
from rewriter.runtime.core.untraceable import UNBOUND, Untraceable


class Proxy:
    """Holds, inside a graph, what eager code holds as a Python object. It exists only while tracing."""

    def parts(self) -> tuple[Any, ...]:
        """Return the constructor's arguments: tensors, constants, and containers or proxies of those."""
        raise NotImplementedError

    def plain(self) -> Any:
        """Return the nearest value that code which knows nothing of proxies can take."""
        raise NotImplementedError

    def is_on_accelerator(self) -> bool:
        """Return whether this holds a host value on a device from which it would not mix with every tensor."""
        return False

    def on_device(self, device: Any) -> Any:
        """Return this value, ready to be combined with a tensor on `device`."""
        return self

    def as_test(self) -> Any:
        """Return a value with the same truth."""
        return self.plain()


class MutableProxy(Proxy):
    """A proxy for an object that code changes in place. A branch works on a copy of it."""

    def become(self, other: Any) -> None:
        raise NotImplementedError


class Flagged(Proxy):
    """A value that counts only where the 0-d tensor `present` holds."""

    def __init__(self, present: torch.Tensor, value: Any) -> None:
        self.present = present
        self.value = value

    def parts(self) -> tuple[Any, ...]:
        return (self.present, self.value)


class Constant:
    """Any object, as part of a layout. Two with equal keys do the same."""

    def __init__(self, key: Any, value: Any = None) -> None:
        self.key = key
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def is_unbacked_dim(tensor: torch.Tensor, axis: int) -> bool:
    """Return whether tensor values decide this size of a real tensor."""
    if not torch.compiler.is_compiling() or has_static_value(tensor.shape[axis]):
        return False
    return has_unbacked_size(torch.empty(tensor.shape[axis], device="meta"))  # Dynamo takes no size.


def describe_size(size: Any, known: Sequence[Any], is_decided: bool = False) -> Any:
    """Return a constant from which `resolve_size` finds `size` again.

    A symbol that `known` cannot express is pinned, or gives `None` if tensor values decide it.
    """
    if has_static_value(size):
        return guard_scalar(size)
    places = [
        (i, axis) for i, item in enumerate(known) if isinstance(item, torch.Tensor) for axis in range(item.dim())
    ]
    for place in places:
        if statically_known_true(resolve_size((place,), known) == size):
            return (place,)
    for first in places:
        for second in places:
            if statically_known_true(resolve_size((first, second), known) == size):
                return (first, second)
    if is_decided:
        return None
    if not is_exporting():
        return guard_scalar(size)
    # A guard on the equality pins less than one on the number.
    for place in places:
        other = resolve_size((place,), known)
        if not has_static_value(other) and not is_unbacked_dim(known[place[0]], place[1]):
            if example_size(other) == example_size(size):
                torch._check(size == other)
                return (place,)
    return guard_scalar(size)


def resolve_size(description: Any, known: Sequence[Any]) -> Any:
    if isinstance(description, int):
        return description
    size = 1
    for index, axis in description:
        size = size * known[index].shape[axis]
    return size


def take_apart(value: Any, tensors: list[torch.Tensor], known: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Append the tensors in `value` to `tensors`, and return its layout. Other objects must be among `known`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if value is UNBOUND:
        return ("unbound",)
    if isinstance(value, (bool, float)):
        return ("constant", guard_scalar(value))
    if value is None or isinstance(value, (str, torch.dtype, torch.device, Constant)):
        return ("constant", value)
    if isinstance(value, (int, torch.SymInt)):
        return ("size", describe_size(value, known))
    if isinstance(value, Proxy):
        return ("spread", type(value), tuple([take_apart(part, tensors, known) for part in value.parts()]))
    if isinstance(value, (tuple, list)):
        style = "spread" if hasattr(type(value), "_fields") else "sequence"
        return (style, type(value), tuple([take_apart(item, tensors, known) for item in value]))
    if isinstance(value, dict):
        return ("mapping", type(value), tuple([take_apart(v, tensors, known) for v in value.values()]), tuple(value))
    if hasattr(type(value), "__dataclass_fields__") and not any([item is value for item in known]):
        names = tuple(type(value).__dataclass_fields__)
        return ("mapping", type(value), tuple([take_apart(getattr(value, n), tensors, known) for n in names]), names)
    for index, item in enumerate(known):
        if type(item) is type(value) and item is value:
            return ("known", index)
    raise Untraceable(f"a {type(value).__name__} cannot leave a branch or a loop that depends on tensor values")


def put_together(layout: tuple[Any, ...], tensors: list[torch.Tensor], known: Sequence[Any] = ()) -> Any:
    """Undo `take_apart`, consuming `tensors` from the front."""
    style = layout[0]
    if style == "tensor":
        return tensors.pop(0)
    if style == "unbound":
        return UNBOUND
    if style == "constant":
        return layout[1]
    if style == "size":
        return resolve_size(layout[1], known)
    if style == "known":
        return known[layout[1]]
    children = [put_together(child, tensors, known) for child in layout[2]]
    if style == "mapping":
        items = dict(zip(layout[3], children, strict=True))
        return items if layout[1] is dict else layout[1](**items)
    return layout[1](*children) if style == "spread" else layout[1](children)
