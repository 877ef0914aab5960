"""A one-element tensor whose value is known while tracing: a candidate of an unrolled loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.emulation.dispatch import Operand, perform, perform_method


class KnownTensor(Operand):
    """Indexes a `ModuleList` or fills a format string as an `int` does, and otherwise acts as the tensor."""

    precedence = 1

    def __init__(self, value: Any, rank: int, device: Any) -> None:
        self.value = value
        self.rank = rank
        self.device = device

    def parts(self) -> tuple[Any, ...]:
        return (self.value, self.rank, self.device)

    def plain(self) -> torch.Tensor:
        dtype = torch.bool if isinstance(self.value, bool) else torch.int64
        return torch.full([1] * self.rank, self.value, dtype=dtype, device=self.device)

    def operand(self) -> torch.Tensor:
        return self.plain()

    def as_test(self) -> Any:
        return self.value

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        whole = all([item is self or type(item) is int for item in operands])
        if not whole or name in ("truediv", "pow", "invert") or isinstance(self.value, bool):
            return perform(name, function, operands, {})
        return KnownTensor(
            function(*[self.value if item is self else item for item in operands]), self.rank, self.device
        )

    def item(self) -> Any:
        return self.value

    def tolist(self) -> Any:
        return self.value if self.rank == 0 else [self[0].tolist()]

    def squeeze(self, dim: int | None = None) -> KnownTensor:
        return KnownTensor(self.value, 0 if dim is None else max(self.rank - 1, 0), self.device)

    def cpu(self) -> KnownTensor:
        return self

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and self.rank > 0 and key in (0, -1):
            return self.squeeze(0)
        return perform("getitem", lambda own, key: own[key], (self.plain(), key), {})

    def __iter__(self) -> Any:
        return iter([self[0]])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "dtype", "ndim"):
            return getattr(self.plain(), name)
        return lambda *args, **kwargs: perform_method(name, self.plain(), *args, **kwargs)

    def __index__(self) -> int:
        return int(self.value)

    __int__ = __index__

    def __bool__(self) -> bool:
        return bool(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if self.rank == 0 else format(self.plain(), specification)
