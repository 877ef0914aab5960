"""A tensor of unbounded size, such as `torch.arange(n)`. It is built once an operation supplies a capacity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import (
    DECLINED,
    Deferred,
    Operation,
    allows_real_sizes,
    holds_proxy,
    map_proxies,
    perform,
    perform_method,
    proxies_in,
    realize,
    require,
)
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import (
    Padded,
    counts_of,
    data_of,
    is_one,
    is_tensor_like,
    padded,
    ragged_axes,
    size_product,
)
from rewriter.runtime.emulation.pointwise import ELEMENTWISE

# Each place along the axis depends on that place alone, so these can run later, at any capacity.
_LOCAL = """to type float double half bfloat16 long int bool clone detach contiguous type_as unsqueeze transpose
    permute expand getitem embedding linear layer_norm one_hot dropout""".split()
_MAX_COST = 64
_PROBE = 2


class UnboundedTensor(Deferred):
    """A tensor that cannot be computed yet. It has a `shape`, and a `probe`: some tensor of its rank and dtype."""

    precedence = 2

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return size_product(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "ndim", "dim", "is_floating_point"):
            return getattr(self.probe, name)
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name.endswith("_") or name in ("T", "mT", "data"):
            return getattr(self.changeable(f"`{name}` is used on a tensor of unbounded size"), name)
        return lambda *args, **kwargs: perform_method(name, self, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return perform("getitem", lambda own, key: own[key], (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        tensor = self.changeable("a tensor of unbounded size is changed in place")
        tensor[realize(key)] = realize(value)

    def changeable(self, refusal: str) -> Any:
        """Return the real tensor, for a use that may change it."""
        raise Untraceable(refusal)

    def __len__(self) -> int:
        return len(self.plain())

    def __iter__(self) -> Any:
        return iter(self.plain())


class Unsized(UnboundedTensor):
    """`build(capacity)` gives the first `capacity` places as a `Padded`, and `original()` the real tensor.

    Plain torch.compile can go on with the real tensor after a graph break. From then on it alone holds the values.
    `sources` are the `Unsized` that this one is computed from, with which it may share memory.
    """

    def __init__(self, build: Callable[[Any], Padded], original: Callable[[], Any], sources: Any = ()) -> None:
        self.build = build
        self.original = original
        self.sources = tuple(sources)
        self.cost: int = 1 + sum([source.cost for source in sources])
        self.realized: Any = None
        self.is_changed = False
        self.probe = build(_PROBE)
        self.axis = ragged_axes(self.probe)[0]
        self.count = Number(self.probe.counts[self.axis].tensor)

    def parts(self) -> tuple[Any, ...]:
        raise Untraceable("a tensor of unbounded size cannot leave a branch")

    def plain(self) -> Any:
        if under_jax():
            raise Untraceable("the size of a tensor depends on data, and has no known bound")
        if self.realized is None:
            self._require_current()
            self.realized = self.original()
        return self.realized

    def _with_sources(self) -> list[Unsized]:
        return [self, *[item for source in self.sources for item in source._with_sources()]]

    def _require_current(self) -> None:
        if any([item.is_changed for item in self._with_sources()]):
            raise Untraceable("a tensor of unbounded size is used after its source was changed in place")

    def changeable(self, refusal: str) -> Any:
        if under_jax():
            return super().changeable(refusal)
        tensor = self.plain()
        for item in self._with_sources():
            item.is_changed = True
        return tensor

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple([self.count if axis == self.axis else size for axis, size in enumerate(self.probe.shape)])

    def within(self, capacity: Any) -> Padded:
        require(self.count.tensor <= capacity, "sizes do not match")
        return self.build(capacity)

    def intercept(self, operation: Operation) -> Any:
        for item in proxies_in((operation.args, operation.kwargs), Unsized):
            if item.realized is not None:
                return DECLINED
            item._require_current()
        if operation.name == "getitem" and operation.args[0] is self:
            key = operation.args[1] if isinstance(operation.args[1], tuple) else (operation.args[1],)
            cut: Any = key[self.axis] if self.axis < len(key) and all([isinstance(p, slice) for p in key]) else None
            is_prefix = cut is not None and cut.start is None and cut.step is None
            if is_prefix and isinstance(cut.stop, int) and cut.stop > 0:
                first = self.build(cut.stop)
                shown = Number(self.count.tensor.clamp(max=cut.stop))
                return padded(first.data, [shown if n is not None else None for n in first.counts])[key]
            if not all([part is None or part is Ellipsis or isinstance(part, slice) for part in key]):
                return DECLINED
        capacity = self._capacity_in(operation)
        if capacity is not None:
            return _performed(operation, lambda item: item.within(capacity))
        if operation.name not in ELEMENTWISE and operation.name not in _LOCAL or operation.kwargs.get("inplace"):
            return DECLINED
        return self._postponed(operation)

    def _capacity_in(self, operation: Operation) -> Any:
        """Return a size that `count` cannot exceed if the operation is to succeed."""
        name, from_end = operation.name, self.axis - self.probe.dim()
        others = [data_of(item) for item in (*operation.args, *operation.kwargs.values()) if is_tensor_like(item)]
        if name in ELEMENTWISE or name[:-1] in ELEMENTWISE or name == "copy_":
            sizes = [other.shape[from_end] for other in others if other.dim() >= -from_end]
            sizes = [size for size in sizes if not is_one(size)]
            return sizes[0] if sizes else None
        if name == "setitem" and operation.args[2] is self:
            return max(others[0].shape) if not _has_wide_index(operation.args[1]) else others[0].numel()
        if name in ("view", "reshape", "view_as", "reshape_as") and operation.args[0] is self:
            sizes = list(others[0].shape) if others else operation.sizes(1)
            if not holds_proxy(sizes) and all([size > 0 for size in sizes]):
                return size_product(sizes) // size_product([n for n in self.shape if not isinstance(n, Number)])
        if name == "pad" and operation.args[0] is self:
            lines = [n.line for n in operation.argument(1, "pad") if isinstance(n, Number)]
            if len(lines) == 1:
                anchor, scale, offset = lines[0]
                return offset if anchor is self.count.tensor and scale == -1 else None
        return None

    def _postponed(self, operation: Operation) -> Any:
        waiting = proxies_in(operation.args, Unsized)
        if sum([item.cost for item in waiting]) >= _MAX_COST or holds_proxy(operation.kwargs, Unsized):
            return DECLINED
        if any([item.count.tensor is not self.count.tensor for item in waiting]):
            return DECLINED
        if operation.name == "dropout" and operation.argument(2, "training", True):
            return DECLINED
        probe = _performed(operation, lambda item: item.probe)
        counts = [count for count in counts_of(probe) if count is not None] if is_tensor_like(probe) else []
        if len(counts) != 1 or counts[0].tensor is not self.count.tensor:
            return DECLINED
        frozen = Operation(
            operation.name, operation.function, tuple([frozen_copy(a) for a in operation.args]), operation.kwargs
        )
        return Unsized(lambda size: _performed(frozen, lambda item: item.build(size)), frozen.run_for_real, waiting)


def _has_wide_index(key: Any) -> bool:
    return any([is_tensor_like(part) and part.dim() > 1 for part in (key if isinstance(key, tuple) else (key,))])


def frozen_copy(value: Any) -> Any:
    """Copy `value`, for an operation that runs after the code may have changed it in place."""
    return value.clone() if is_tensor_like(value) and not isinstance(value, torch.nn.Parameter) else value


def _performed(operation: Operation, sized: Callable[[Unsized], Padded]) -> Any:
    args, kwargs = map_proxies(lambda v: sized(v) if isinstance(v, Unsized) else v, (operation.args, operation.kwargs))
    return perform(operation.name, operation.function, args, kwargs)


def unsized(count: Number, axis: int, data_at: Callable[[Any], torch.Tensor], original: Callable[[], Any]) -> Any:
    """Return the tensor of size `count` along `axis`, whose first `capacity` rows `data_at(capacity)` computes."""

    def build(capacity: Any) -> Any:
        data = data_at(capacity)
        return padded(data, [count if other == axis else None for other in range(data.dim())])

    require(count.tensor >= 0, "a size is negative")
    if count.bound is not None:
        return build(count.bound)
    return DECLINED if allows_real_sizes() else Unsized(build, original)
