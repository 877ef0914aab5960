"""`torch.vmap` over indices as broadcasting: `torch.export.save` rejects the nodes that vmap leaves in a program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import pytrees

_ON_INDICES = """eq ne lt le gt ge and or xor rand ror rxor invert logical_and logical_or logical_not bitwise_and
    bitwise_or add radd sub rsub mul rmul neg abs floordiv mod minimum maximum clamp where to""".split()


class _NotElementwise(Exception):
    """The mapped function does something that broadcasting would do otherwise."""


class _OnlyElementwise(torch.overrides.TorchFunctionMode):
    """Lets a function treat each of `mapped`, and what it computes from them, only as it would a 0-d tensor."""

    def __init__(self, mapped: list[torch.Tensor]) -> None:
        super().__init__()
        self.mapped = mapped

    def holds(self, value: Any) -> bool:
        return any(value is tensor for tensor in self.mapped)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_") if func.__name__.startswith("__") else func.__name__, kwargs or {}
        tensors = [leaf for leaf in pytrees().tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        name = func.__self__.__name__ if name == "get" else name
        if name in ("device", "dtype", "new_ones", "new_zeros") or not any(map(self.holds, tensors)):
            return func(*args, **kwargs)
        if name == "getitem":
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_elementwise = not self.holds(args[0]) and len(key) == args[0].dim()
            is_elementwise &= all(self.holds(part) and part.dtype == torch.int64 for part in key)
            # An outer mode may turn a subscript into an operator that cannot be saved either.
            func, args = torch.ops.aten.index.Tensor, (args[0], list(key))
        else:  # Other dtypes promote otherwise once they have dimensions.
            are_indices = [t.dtype in (torch.bool, torch.int64) and (self.holds(t) or not t.dim()) for t in tensors]
            is_elementwise = name in _ON_INDICES and all(are_indices) and not (name == "where" and len(args) == 1)
        if not is_elementwise:
            raise _NotElementwise
        self.mapped.append(func(*args, **kwargs))
        return self.mapped[-1]


class BroadcastVmap:
    """Replaces `torch.vmap`, which it calls unless the function works on single items of vectors."""

    def __init__(self, func: Callable[..., Any], in_dims: Any = 0, out_dims: Any = 0, *rest: Any, **options: Any):
        inner = func if isinstance(func, BroadcastVmap) else None
        self.original: Any = torch.vmap(inner.original if inner else func, in_dims, out_dims, *rest, **options)
        self.function: Any = inner.function if inner else func
        self.levels: list[Any] = [in_dims if out_dims == 0 else None, *(inner.levels if inner else [])]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_NotElementwise):
            return self._broadcast(list(args), kwargs)
        return self.original(*args, **kwargs)

    def _broadcast(self, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        mode, sizes = _OnlyElementwise([]), []
        for level, dims in enumerate(self.levels):
            dims = dims if isinstance(dims, tuple) else (dims,) * len(args)
            places = [place for place, dim in enumerate(dims) if dim is not None]
            vector = args[places[0]] if len(places) == 1 and dims[places[0]] == 0 else None
            if not isinstance(vector, torch.Tensor) or vector.dim() != 1 or mode.holds(vector):
                raise _NotElementwise
            sizes.append(vector.shape[0])
            args[places[0]] = vector[(slice(None), *[None] * (len(self.levels) - level - 1))].clone()
            mode.mapped.append(args[places[0]])
        with mode:
            result = self.function(*args, **kwargs)
        if not mode.holds(result):
            raise _NotElementwise
        return result.expand(sizes)
