"""A tensor whose size depends on data, held at a static capacity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.lengths import real_size
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import (
    InPlaceOperators,
    Operand,
    allows_real_sizes,
    perform,
    perform_method,
    require,
)
from rewriter.runtime.emulation.number import Number, scalar_tensor

_SHARED_ATTRIBUTES = "dtype device ndim requires_grad layout itemsize is_cpu is_cuda is_meta is_nested".split()
_SHARED_METHODS = ("dim", "ndimension", "is_floating_point", "is_complex", "element_size")
_PROPERTIES = frozenset(name for name in dir(torch.Tensor) if not callable(getattr(torch.Tensor, name)))
_KEEP_MEMBERS = ("flatten", "ravel", "view", "reshape", "squeeze", "cpu", "long", "detach", "clone", "getitem")


class SliceLength(Number):
    """The length of a slice. Equal `cut`s prove two lengths equal; a `window` is full unless it meets the end."""

    def __init__(self, tensor: torch.Tensor, bound: Any = None, cut: Any = None, window: bool = False) -> None:
        super().__init__(tensor, bound)
        self.cut = cut
        self.window = window

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        result = super().combine(name, function, operands)
        scales = name == "mul" and all([item is self or isinstance(item, (int, torch.SymInt)) for item in operands])
        return SliceLength(result.tensor, result.bound, None, True) if self.window and scales else result


class Padded(Operand, InPlaceOperators):
    """A tensor of data-dependent size. `data` holds the values, then zeros: the *pads*.

    `counts` has each axis's real size, or `None` if that is static. `origin` is `(base, key)` where eager code holds
    the view `base[key]`, `(base,)` where it holds `base.view(...)`, and `()` for any other view of such a value.
    `members` is set on ascending, distinct integers: the mask of those present if it is known, else `True`.
    """

    precedence = 1
    is_tensor = True

    def __init__(self, data: torch.Tensor, counts: Sequence[Any], origin: Any = None, members: Any = None) -> None:
        self.data = data
        self.counts = tuple([_as_count(n, size, data.device) for n, size in zip(counts, data.shape, strict=True)])
        self.origin = origin
        self.members = members

    def parts(self) -> tuple[Any, ...]:
        return (self.data, tuple([None if count is None else count.tensor for count in self.counts]))

    def plain(self) -> torch.Tensor:
        has_only_windows = all([n is None or isinstance(n, SliceLength) and n.window for n in self.counts])
        if not allows_real_sizes() and has_only_windows:
            return self._full_windows()
        if under_jax():
            raise Untraceable("the size of a tensor depends on data")
        data = self.data
        for axis in ragged_axes(self):
            size = real_size(self.counts[axis].tensor)
            torch._check(size <= data.shape[axis])
            data = data.narrow(axis, 0, size)
        return data

    def _full_windows(self) -> torch.Tensor:
        data = self.data
        for axis in ragged_axes(self):
            full = self.counts[axis].tensor == data.shape[axis]
            require(full, "a slice of fixed length runs past the end of the tensor")
            if under_jax() and data.dtype.is_floating_point:
                data = torch.where(full, data, torch.full_like(data, float("nan")))
        return data

    def as_test(self) -> Any:
        return perform_method("item", self).plain()

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple([size if n is None else n for n, size in zip(self.counts, self.data.shape, strict=True)])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return size_product(self.shape)

    nelement = numel

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED_ATTRIBUTES or name in _SHARED_METHODS:
            return getattr(self.data, name)
        if name == "T":
            return perform_method("permute", self, list(range(self.data.dim()))[::-1])
        if name == "imag":
            return self.tensor_attribute(name)
        if name == "mT":
            return perform_method("transpose", self, -1, -2)
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name in _PROPERTIES:
            return getattr(self.plain(), name)
        return lambda *args, **kwargs: self._with_members(name, perform_method(name, self, *args, **kwargs))

    def tensor_attribute(self, name: str) -> Any:
        """Return the tensor's `data`, `real` or `imag`."""
        return view_of(self, self.data.detach() if name == "data" else getattr(self.data, name), self.counts)

    def _with_members(self, name: str, result: Any) -> Any:
        if self.members is None or name not in _KEEP_MEMBERS or not isinstance(result, Padded):
            return result
        if result.counts[0] is self.counts[0] and all([is_one(size) for size in result.data.shape[1:]]):
            return Padded(result.data, result.counts, result.origin, self.members)
        return result

    def __getitem__(self, key: Any) -> Any:
        return self._with_members("getitem", perform("getitem", lambda own, key: own[key], (self, key), {}))

    def __setitem__(self, key: Any, value: Any) -> None:
        perform("setitem", assign_item, (self, key, value), {})

    def __iter__(self) -> Any:
        if self.counts[0] is None:
            return iter([self[index] for index in range(self.data.shape[0])])
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.data if self.counts[0] is None else self.plain())

    def __bool__(self) -> bool:
        return bool(self.as_test())

    def __hash__(self) -> int:
        return id(self)

    def _updated(self, name: str, other: Any) -> Any:
        return perform_method("div_" if name == "truediv" else f"{name}_", self, other)

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        def on_padded(gradient: torch.Tensor) -> Any:
            changed = hook(padded(gradient, self.counts))
            return None if changed is None else conformed(changed, self)

        return self.data.register_hook(on_padded)

    def requires_grad_(self, requires_grad: bool = True) -> Padded:
        self.data.requires_grad_(requires_grad)
        return self

    def detach_(self) -> Padded:
        self.data = self.data.detach()
        return self

    def overwrite(self, value: Any) -> Padded:
        """Finish an in-place operation, whose result is `value`."""
        self.data.copy_(conformed(value, self))
        self.write_back()
        return self

    def write_back(self) -> None:
        if self.origin is None:
            return
        if len(self.origin) == 0:
            raise Untraceable("an in-place operation changes a view of a tensor whose size depends on data")
        if len(self.origin) == 1:
            self.origin[0].overwrite(perform_method("reshape_as", Padded(self.data, self.counts), self.origin[0]))
        else:
            perform("setitem", assign_item, (*self.origin, self), {})


def assign_item(target: Any, key: Any, value: Any) -> None:
    target[key] = value


def _as_count(count: Any, capacity: Any, device: Any) -> Any:
    if count is None:
        return None
    if isinstance(count, torch.Tensor) or count.bound is None:
        count = Number(count if isinstance(count, torch.Tensor) else count.tensor, capacity)
    return count.on_device(device)


def is_one(size: Any) -> bool:
    return not isinstance(size, Number) and statically_known_true(size == 1)


def is_tensor_like(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, Padded))


def size_product(sizes: Sequence[Any]) -> Any:
    product = 1
    for size in sizes:
        if is_one(product):
            product = size
        elif not is_one(size):
            product = product * size
    return product


def same_count(first: Any, second: Any) -> bool:
    """Return whether two counts are known, without their values, to be equal."""
    if first.tensor is second.tensor:
        return True
    if not isinstance(first, SliceLength) or not isinstance(second, SliceLength):
        return False
    if first.cut is None or second.cut is None:
        return False
    return first.cut[0] is second.cut[0] and statically_known_true(first.cut[1] == second.cut[1])


def data_of(value: Any) -> Any:
    return value.data if isinstance(value, Padded) else value


def counts_of(value: Any) -> list[Any]:
    return list(value.counts) if isinstance(value, Padded) else [None] * value.dim()


def ragged_axes(value: Any) -> list[int]:
    return [axis for axis, count in enumerate(counts_of(value)) if count is not None]


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """Reshape `vector` to broadcast along `axis` of a tensor of `rank` dimensions."""
    return vector if axis == rank - 1 else vector.reshape([-1] + [1] * (rank - axis - 1))


def validity(data: torch.Tensor, counts: Sequence[Any]) -> Any:
    """Return a mask, broadcastable to `data`, of the elements that are not pads, or `None` if there are no pads."""
    mask = None
    for axis, count in enumerate(counts):
        if count is not None:
            places = torch.arange(data.shape[axis], device=data.device)
            inside = along(places < scalar_tensor(count, data.device), axis, data.dim())
            mask = inside if mask is None else mask & inside
    return mask


def with_pads(data: torch.Tensor, counts: Sequence[Any], fill: Any = 0) -> torch.Tensor:
    """Put `fill` into the pads of `data`. No gradient, not even NaN, flows back into the pads that it replaces."""
    mask = validity(data, counts)
    if mask is None:
        return data
    if data.dtype == torch.bool:
        return data | ~mask if fill else data & mask
    return torch.where(mask, data, torch.full((), fill, dtype=data.dtype, device=data.device))


def rewrapped(data: torch.Tensor, counts: Sequence[Any], origin: Any = None) -> Any:
    """Wrap data whose pads are zero already in a `Padded`, or return it as it is if no axis is ragged."""
    return data if all([count is None for count in counts]) else Padded(data, counts, origin)


def view_of(source: Any, data: torch.Tensor, counts: Sequence[Any]) -> Any:
    """Wrap a view of the data of `source`. Writes reach `source` through it, but not what `source` was cut from."""
    return rewrapped(data, counts, () if isinstance(source, Padded) and source.origin is not None else None)


def padded(data: torch.Tensor, counts: Sequence[Any], origin: Any = None) -> Any:
    return rewrapped(with_pads(data, counts), counts, origin)


def stretched(data: torch.Tensor, axis: int, count: Number, capacity: Any) -> torch.Tensor:
    """Resize `data` to another capacity. The last value repeats, which also broadcasts a count of one."""
    index = torch.minimum(torch.arange(capacity, device=data.device), (count.tensor - 1).clamp(min=0))
    return data.index_select(axis, index)


def conformed(value: Any, target: Any) -> torch.Tensor:
    """Return the data of `value`, broadcast to the sizes of `target`, with zeros in the pads."""
    like, wanted = data_of(target), counts_of(target)
    data, counts = data_of(value), counts_of(value)
    while data.dim() > like.dim():
        require(counts[0].tensor == 1 if counts[0] is not None else data.shape[0] == 1, "sizes do not match")
        data, counts = data[0], counts[1:]
    extra = like.dim() - data.dim()
    for axis, count in enumerate(counts):
        goal, capacity = wanted[axis + extra], like.shape[axis + extra]
        if count is None and (goal is None or is_one(data.shape[axis])):
            continue
        if count is None:
            count = Number(torch.full((), data.shape[axis], dtype=torch.int64, device=data.device))
        if goal is None or not same_count(count, goal):
            size = capacity if goal is None else goal.tensor
            require((count.tensor == size) | (count.tensor == 1), "sizes do not match")
        elif statically_known_true(data.shape[axis] == capacity):
            continue
        data = stretched(data, axis, count, capacity)
    return with_pads(data.expand(like.shape), wanted)


def unified(values: Sequence[Any], labels: Sequence[Sequence[Any]]) -> tuple[list[Any], dict[Any, Any]]:
    """Give axes that share a label the same capacity. Return each value's data, and each label's count."""
    datas = [data_of(value) for value in values]
    found: dict[Any, Any] = {}
    for value, names in zip(values, labels, strict=True):
        for axis in ragged_axes(value):
            if names[axis] not in found:
                places = [(i, list(own).index(names[axis])) for i, own in enumerate(labels) if names[axis] in own]
                found[names[axis]] = _unify_axis(values, datas, places)
    return datas, found


def _unify_axis(values: Sequence[Any], datas: list[Any], places: list[tuple[int, int]]) -> Any:
    ragged = [(i, axis, counts_of(values[i])[axis]) for i, axis in places if counts_of(values[i])[axis] is not None]
    static = [datas[i].shape[axis] for i, axis in places if counts_of(values[i])[axis] is None]
    static = [size for size in static if not is_one(size)]
    if static:
        for i, axis, count in ragged:
            require((count.tensor == static[0]) | (count.tensor == 1), "sizes do not match")
            datas[i] = stretched(datas[i], axis, count, static[0])
        return None
    common, capacity = ragged[0][2], datas[ragged[0][0]].shape[ragged[0][1]]
    for i, axis, count in ragged[1:]:
        capacity = torch.sym_max(capacity, datas[i].shape[axis])
        if not same_count(common, count):
            ours, theirs = common.tensor, count.tensor
            require((ours == theirs) | (ours == 1) | (theirs == 1), "sizes do not match")
            window = all([isinstance(side, SliceLength) and side.window for side in (common, count)])
            common = SliceLength(torch.where(ours == 1, theirs, ours), capacity, None, window)
    for i, axis, count in ragged:
        if not same_count(count, common) or not statically_known_true(datas[i].shape[axis] == capacity):
            only = [common if other == axis else None for other in range(datas[i].dim())]
            datas[i] = with_pads(stretched(datas[i], axis, count, capacity), only)
    return common


def broadcast_labels(rank: int) -> list[Any]:
    return list(range(-rank, 0))


def broadcast_data(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return data that broadcasts as `values` do, and the counts of the result."""
    datas, found = unified(values, [broadcast_labels(value.dim()) for value in values])
    return datas, [found.get(label) for label in broadcast_labels(max([value.dim() for value in values]))]
