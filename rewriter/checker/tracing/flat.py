"""One signature for every tracer: tensors in, a tuple of tensors out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rewriter.checker.calls import Call


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where the tensor of this number goes."""

    number: int


class Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        slots = iter(range(len(call.tensors)))
        template = call.fresh().map(lambda _: _Slot(next(slots)))
        self.template = (template.args, template.kwargs)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _filled(self.template, tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.arguments(tensors)
        return tuple(tensors_in(self.model(*args, **kwargs)))


def _filled(value: Any, tensors: Any) -> Any:
    if isinstance(value, _Slot):
        return tensors[value.number]
    if type(value) is dict:
        return {key: _filled(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_filled(item, tensors) for item in value])
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (torch.Tensor, torch.fx.Proxy)):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def signature(call: Call) -> str:
    """Return a key that calls share if they differ only in the sizes and values of their tensors."""
    return repr(call.map(lambda tensor: (tensor.dtype, tensor.dim())))
