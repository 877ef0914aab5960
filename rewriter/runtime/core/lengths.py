"""Operations on a dynamic length, in forms on which torch.export adds no guard.

A slice is a view, and export guards on whether that view is contiguous; a piece of padding is guarded on having no
row or one. Both pin the length. Only a non-strict export, which ONNX export is too, sees symbolic sizes here.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from rewriter.runtime.core.internals import is_nonstrict_export, pytrees

_TRUE_SHAPE = "_true_shape"
_FACTORIES = ("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full", "expand", "repeat")
_CONCATENATIONS = ("cat", "concat", "concatenate")
_ARITHMETIC = ("add", "sub", "mul")


def is_dynamic(number: Any) -> bool:
    """Return whether `number` is a size, or a test of sizes, that an exported program learns only when it runs."""
    return is_nonstrict_export() and isinstance(number, (torch.SymInt, torch.SymBool)) and not has_static_value(number)


def one_if_positive(number: Any) -> Any:
    """Return `number > 0` as the size 1 or 0: export cannot reason about `torch.sym_ite` inside a further test."""
    if statically_known_true(number <= 0):
        return 0
    return _smaller(_larger(number, 0), 1)


def size_if(flag: Any, if_one: Any, if_zero: Any) -> Any:
    if statically_known_true(flag == 1) or statically_known_true(if_one == if_zero):
        return if_one
    return if_zero if statically_known_true(flag == 0) else if_zero + (if_one - if_zero) * flag


def _larger(a: Any, b: Any) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(a <= b) else torch.sym_max(a, b)


def _smaller(a: Any, b: Any) -> Any:
    return a if statically_known_true(a <= b) else b if statically_known_true(a >= b) else torch.sym_min(a, b)


def rows_of(tensor: torch.Tensor, axis: int, count: Any, start: Any = 0, step: int = 1) -> torch.Tensor:
    """Copy `count` rows along `axis`. The last row is repeated for those beyond the end."""
    index = torch.arange(count, device=tensor.device) * step + start
    return tensor.index_select(axis, index.clamp(max=tensor.shape[axis] - 1))


def true_shape(tensor: torch.Tensor) -> list[Any]:
    """Return the shape in terms of the inputs' sizes, also for a tensor whose own sizes were hidden from export."""
    shape = getattr(tensor, _TRUE_SHAPE, tensor.shape)
    return [_backed_sizes(size).get(size.node.expr, size) if is_dynamic(size) else size for size in shape]


def _backed_sizes(size: torch.SymInt) -> dict[Any, Any]:
    """Return the size that each symbol from `_as_unbacked` stands for, in the export that `size` belongs to."""
    return vars(size.node.shape_env).setdefault("hidden_sizes", {})


def resized_to(tensor: torch.Tensor, shape: list[Any]) -> torch.Tensor:
    for axis, size in enumerate(shape):
        if not statically_known_true(tensor.shape[axis] == size):
            tensor = rows_of(tensor, axis, size)
    return tensor


class AnyLength(torch.overrides.TorchFunctionMode):
    """Replaces the operations that would specialize a dynamic length.

    Where `taken` is 0, their results are not used, and they only must not fail. With `views`, slices are
    left as they are.
    """

    def __init__(self, taken: Any = 1, views: bool = False) -> None:
        super().__init__()
        self.taken, self.views = taken, views

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__getitem__" and not self.views:
            return self._indexed(*args)
        if name == "narrow" and not self.views and not kwargs and statically_known_true(args[2] >= 0):
            tensor, axis, start, count = args
            self._require(start + count <= tensor.shape[axis])
            return self._sliced(tensor, axis, slice(start, start + count))
        if name == "chunk":
            return _chunks(*args, **kwargs)
        if name in _FACTORIES:
            return self._filled(func, args, kwargs)
        if name in _CONCATENATIONS and args:
            return self._joined(func, args, kwargs)
        if name == "pad" and len(args) > 1:
            amounts = [size_if(self.taken, amount, 0) if is_dynamic(amount) else amount for amount in args[1]]
            return func(args[0], amounts, *args[2:], **kwargs)
        if name == "arange" and len(args) == 2 and is_dynamic(self.taken) and is_dynamic(args[1] - args[0]):
            return func(args[0], args[0] + _as_unbacked(_larger(args[1] - args[0], 0)), **kwargs)
        has_two_tensors = len(args) == 2 and all(isinstance(arg, torch.Tensor) for arg in args)
        if name in _ARITHMETIC and is_dynamic(self.taken) and has_two_tensors:
            args = self._broadcast(*args)
        return func(*args, **kwargs)

    def _require(self, condition: Any) -> None:
        torch._check((self.taken == 0) | condition)

    def _indexed(self, tensor: torch.Tensor, key: Any) -> torch.Tensor:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(item is None or item is ... or type(item) in (slice, int, torch.SymInt) for item in items):
            return tensor[key]
        source, axis, named = tensor, 0, sum(item is not None and item is not ... for item in items)
        for position, item in enumerate(items):
            if isinstance(item, slice) and axis < tensor.dim():
                tensor, items[position] = self._sliced(tensor, axis, item), slice(None)
            axis += tensor.dim() - named if item is ... else item is not None
        is_whole = all(item is ... or isinstance(item, slice) for item in items)
        return tensor if is_whole and tensor is not source else tensor[tuple(items)]

    def _sliced(self, tensor: torch.Tensor, axis: int, part: slice) -> torch.Tensor:
        size, step, ends = tensor.shape[axis], 1 if part.step is None else part.step, (part.start, part.stop)
        is_plain = type(step) is int and step > 0 and not any(isinstance(end, torch.Tensor) for end in ends)
        if part.step is None and all(end is None for end in ends):
            return tensor
        if not is_plain or not any(is_dynamic(number) for number in (size, *ends)):
            return tensor[(*[slice(None)] * (axis % tensor.dim()), part)]
        start, stop = (
            default if end is None else size_if(one_if_positive(-end), _larger(end + size, 0), _smaller(end, size))
            for end, default in zip(ends, (0, size), strict=True)
        )
        count = (_larger(stop - start, 0) + step - 1) // step
        # Export takes every size for two or more, and would reject an input for which an unused one is less.
        result = rows_of(tensor, axis, self._at_least_two(count), start, step)
        if is_dynamic(self.taken):  # Export's time grows with the length of the expression for a size.
            shape = true_shape(tensor)
            shape[axis] = count
            setattr(result, _TRUE_SHAPE, shape)
        return result

    def _at_least_two(self, count: Any) -> Any:
        return _larger(count, 2 - 2 * self.taken) if is_dynamic(count) else count

    def _filled(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Call a factory function with each computed size made unbacked, so that export cannot guard on it."""

        def hide(size: Any) -> Any:
            if not is_dynamic(size) or size.node.expr.is_Symbol or statically_known_true(size >= 2):
                return size
            size = _larger(size, 0) if is_dynamic(self.taken) else size
            hidden = _as_unbacked(size)
            _backed_sizes(hidden)[hidden.node.expr] = size
            return hidden

        count = {"full": 1, "new_full": 2}.get(func.__name__, len(args))
        return func(*pytrees().tree_map_only(torch.SymInt, hide, args[:count]), *args[count:], **kwargs)

    def _joined(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        result, axis = func(*args, **kwargs), args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if all(str(true_shape(piece)) == str(list(piece.shape)) for piece in args[0]):
            return result
        count = sum(true_shape(piece)[axis] for piece in args[0] if piece.dim() == result.dim())
        return rows_of(result, axis, count)

    def _broadcast(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Give two tensors the same sizes, which need to agree only where `taken` holds."""
        for axis in range(-min(a.dim(), b.dim()), 0):
            m, n = a.shape[axis], b.shape[axis]
            if not any(statically_known_true(test) for test in (m == n, m == 1, n == 1)):
                self._require((m == n) | (m == 1) | (n == 1))
                a, b = rows_of(a, axis, _larger(m, n)), rows_of(b, axis, _larger(m, n))
        return a, b


def _chunks(input: torch.Tensor, chunks: int, dim: int = 0) -> Any:
    """Compute `torch.chunk` with `narrow`: ONNX's optimizer fails on a split whose size is dynamic."""
    size = input.shape[dim]
    step = (size + chunks - 1) // chunks
    if not is_dynamic(size) or (chunks - 1) * step >= size:
        return input.chunk(chunks, dim)
    ends = [*(step * index for index in range(chunks)), size]
    return tuple(input.narrow(dim, start, end - start) for start, end in itertools.pairwise(ends))


def real_size(count: torch.Tensor) -> Any:
    """Read a one-element tensor as a size, which the tracer then knows not to be negative."""
    size = count.item()
    torch._check(size >= 0)
    return size


def _as_unbacked(size: Any) -> Any:
    return real_size(torch.scalar_tensor(size, dtype=torch.int64))


class _AnySlice:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, key: Any) -> torch.Tensor:
        with AnyLength():
            return self.tensor[key]


def _symbolic(function: Any) -> Any:
    """Return a form of `function` that keeps sizes symbolic. Python's own would use the example's values."""
    replacements = {
        int: torch.sym_int,
        float: torch.sym_float,
        math.sqrt: lambda size: size**0.5,  # ONNX cannot convert `torch.sym_sqrt`.
        math.isqrt: lambda size: torch.sym_int(size**0.5),
        divmod: lambda a, b: (a // b, a % b),
        len: lambda items: items.shape[0] if isinstance(items, torch.Tensor) else len(items),
        max: lambda *sizes: functools.reduce(torch.sym_max, sizes),
        min: lambda *sizes: functools.reduce(torch.sym_min, sizes),
    }
    return replacements.get(function, function)


def any_length(target: Any) -> Any:
    """Return a tensor or function as it is. Under export, wrap it so that a slice or call keeps lengths dynamic."""
    if not is_nonstrict_export():
        return target
    if not isinstance(target, (types.FunctionType, types.BuiltinFunctionType, functools.partial, type)):
        return _AnySlice(target) if isinstance(target, torch.Tensor) else target

    def run(*args: Any, **kwargs: Any) -> Any:
        with AnyLength():
            return _symbolic(target)(*args, **kwargs)

    return run


def initial_capacity(capacity: Any, needed: Any) -> Any:
    """Return `capacity`, ahead of a loop that doubles it. If export has made `needed` dynamic, return the larger."""
    return torch.sym_max(capacity, needed) if is_dynamic(needed) else capacity


def capacity_for(needed: Any, capacity: Callable[[], Any]) -> Any:
    """Return `capacity()`, which rounds `needed` up, or just `needed` if export has made it dynamic."""
    return needed if is_dynamic(needed) else capacity()
