"""Look-ups in Python containers by a key that tensor values decide: tables, lists of tensors, choices of modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.compaction import true_places
from rewriter.runtime.emulation.constructors import stacked_numbers
from rewriter.runtime.emulation.control import run_if
from rewriter.runtime.emulation.dispatch import Operand, holds_proxy, require
from rewriter.runtime.emulation.indexing import as_size, checked_index, slice_bound
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.known import KnownTensor
from rewriter.runtime.emulation.lists import RaggedList, are_numbers, listed
from rewriter.runtime.emulation.number import Number, in_doubles, is_fractional, one_of, scalar_tensor
from rewriter.runtime.emulation.padded import Padded, is_tensor_like
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.structure import Proxy

_NO_DEFAULT: Any = object()


class Picked:
    """`options[index]`, for objects that no tensor can hold. A call runs only the one that is picked."""

    def __init__(self, options: list[Any], index: torch.Tensor) -> None:
        self._options = options
        self._index = index

    def each(self, function: Callable[[Any], Any]) -> Any:
        return picked([function(option) for option in self._options], self._index)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = [self._run(place, option, args, kwargs) for place, option in enumerate(self._options)]
        return _selected(results, self._index)

    def _run(self, place: int, option: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_if(self._index == place, lambda *args: option(*args, **kwargs), args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.each(lambda option: getattr(option, name))

    def __getitem__(self, key: Any) -> Any:
        return self.each(lambda option: looked_up(option, key))

    def __eq__(self, other: Any) -> Any:
        return self.each(lambda option: option == other)

    def __ne__(self, other: Any) -> Any:
        return self.each(lambda option: option != other)

    def __bool__(self) -> bool:
        raise Untraceable("the truth of an object that tensor values choose is needed in Python")


class NumberedName(Proxy):
    """The string `f"{prefix}{number}{suffix}"`, which serves as a key."""

    def __init__(self, prefix: str, number: Number, suffix: str) -> None:
        self.prefix = prefix
        self.number = number
        self.suffix = suffix

    def parts(self) -> tuple[Any, ...]:
        return (self.prefix, self.number, self.suffix)

    def plain(self) -> str:
        return f"{self.prefix}{self.number.real()}{self.suffix}"

    def number_in(self, name: Any) -> int | None:
        if not isinstance(name, str) or not name.startswith(self.prefix) or not name.endswith(self.suffix):
            return None
        digits = name[len(self.prefix) : len(name) - len(self.suffix)]
        return int(digits) if digits.removeprefix("-").isdecimal() and str(int(digits)) == digits else None


def formatted(template: str, *values: Any) -> Any:
    """Compute `template.format(*values)`."""
    values = tuple([as_size(v) if isinstance(v, (KnownTensor, torch.Tensor)) and v.dim() == 0 else v for v in values])
    pieces = template.split("{}")
    if len(values) == 1 and len(pieces) == 2 and isinstance(values[0], Number):
        if values[0].types() == (int,):
            return NumberedName(pieces[0].format(), values[0], pieces[1].format())
    return template.format(*values)


def _selected(options: list[Any], index: torch.Tensor) -> Any:
    result = options[-1]
    for place, option in enumerate(options[:-1]):
        result = select(index == place, option, result)
    return result


def picked(options: list[Any], index: torch.Tensor) -> Any:
    """Compute `options[index]`, for an index that is in range."""
    first = options[0]
    if are_numbers(options):

        def choose(*values: torch.Tensor) -> torch.Tensor:
            return torch.stack(values)[index.reshape(1)].reshape(())

        if any([is_fractional(option) for option in options]):
            return one_of(in_doubles(choose, options, index.device), options, choose)
        table = stacked_numbers(options, index.device)
        bound = max(options) if all([type(option) is int and option >= 0 for option in options]) else None
        return one_of(table.index_select(0, index.reshape(1)).reshape(()), options, choose, bound)
    if all([isinstance(option, (tuple, list)) and len(option) == len(first) for option in options]):
        items = [picked([option[place] for option in options], index) for place in range(len(first))]
        return type(first)(*items) if hasattr(type(first), "_fields") else type(first)(items)
    if any([option is None or is_tensor_like(option) or isinstance(option, Proxy) for option in options]):
        return _selected(options, index)
    return Picked(options, index)


def _by_key(keys: list[Any], fetch: Callable[[Any], Any], key: Any, default: Any) -> Any:
    if isinstance(key, NumberedName):
        numbers: list[Any] = [key.number_in(name) for name in keys]
        key = key.number
    else:
        numbers = [name if isinstance(name, (bool, int, float)) else None for name in keys]
    options = [fetch(name) for name, number in zip(keys, numbers, strict=True) if number is not None]
    flags = [(key == number).tensor for number in numbers if number is not None]
    if default is not _NO_DEFAULT:
        options, flags = [*options, default], [*flags, scalar_tensor(True, key.tensor.device)]
    found = torch.stack(flags)
    require(found.any(), "the key is missing")
    return picked(options, true_places(found).data[0].clone())


def by_key(mapping: Any, key: Any, default: Any = _NO_DEFAULT) -> Any:
    """Compute `mapping[key]`, or `mapping.get(key, default)`."""
    if isinstance(key, Picked):
        return key.each(lambda option: by_key(mapping, option, default))
    if not isinstance(key, (Number, NumberedName)):
        return mapping[key] if default is _NO_DEFAULT else mapping.get(key, default)
    return _by_key(list(mapping.keys()), lambda name: mapping[name], key, default)


def attribute_of(owner: Any, name: Any, default: Any = _NO_DEFAULT) -> Any:
    """Compute `getattr(owner, name, default)`."""
    if isinstance(name, Picked):
        return name.each(lambda option: attribute_of(owner, option, default))
    if isinstance(name, NumberedName) and isinstance(owner, torch.nn.Module):
        names = [*owner._modules, *owner._parameters, *owner._buffers]
        return _by_key(names, lambda name: getattr(owner, name), name, default)
    name = name.plain() if isinstance(name, NumberedName) else name
    if isinstance(owner, Operand) and name in ("data", "real"):
        return owner.tensor_attribute(name) if isinstance(owner, Padded) else getattr(owner.real(), name)
    return getattr(owner, name) if default is _NO_DEFAULT else getattr(owner, name, default)


def _sublist(items: list[Any], part: slice, device: Any) -> RaggedList:
    size = scalar_tensor(len(items), device)
    start, stop = slice_bound(part.start, torch.zeros_like(size), size), slice_bound(part.stop, size, size)
    places = torch.arange(len(items), device=device)
    inside = (places >= start) & (places < stop) & ((places - start) % (part.step or 1) == 0)
    return RaggedList([Entry(flag, item) for flag, item in zip(inside.unbind(0), items, strict=True)])


def _in_ragged_list(items: RaggedList, key: Any) -> Any:
    if not items.ordered:
        raise TypeError("a set is not subscriptable")
    if items.holds_numbers():
        if isinstance(key, slice) and key.step == -1 and key.start is None and key.stop is None:
            return listed(items.packed().flip(0))
        return listed(items.packed()[key])
    if isinstance(key, slice):
        return items.plain()[key]
    entries = items.slots()
    places = true_places(torch.stack([entry.present for entry in entries]))
    return picked([entry.value for entry in entries], places[key])


def looked_up(container: Any, key: Any) -> Any:
    """Compute `container[key]`, for a Python container."""
    if isinstance(container, Picked):
        return container[key]
    if hasattr(container, "keys"):
        return by_key(
            container, key.operand() if isinstance(key, Operand) and not isinstance(key, KnownTensor) else key
        )
    if isinstance(key, slice):
        key = slice(as_size(key.start), as_size(key.stop), as_size(key.step))
    elif isinstance(key, (Operand, torch.Tensor)):
        key = as_size(key)
    if isinstance(container, RaggedList):
        return _in_ragged_list(container, key)
    if not holds_proxy(key):
        return container[key]
    if not isinstance(key, slice):
        options = list(container)
        return picked(options, checked_index(key.tensor.to(torch.int64), len(options)))
    if (
        isinstance(key.step, Number)
        or (key.step or 1) < 0
        or not isinstance(container, (list, tuple, torch.nn.ModuleList))
    ):
        return container[key]
    bound = key.start if isinstance(key.start, Number) else key.stop
    return _sublist(list(container), key, bound.tensor.device)


def store_in_list(items: list[Any], key: Any, value: Any) -> None:
    """Set `items[key] = value`."""
    key = as_size(key)
    if not isinstance(key, Number):
        items[key] = value
        return
    index = checked_index(key.tensor, len(items))
    for place in range(len(items)):
        items[place] = select(index == place, value, items[place])
