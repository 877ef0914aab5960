"""The arguments of one call."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rewriter.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def map(self, change: Callable[[torch.Tensor], Any]) -> Call:
        return Call(map_tensors(self.args, change), map_tensors(self.kwargs, change))

    def fresh(self) -> Call:
        """Return a copy that a model may write to. Caches among the arguments are copied too."""
        memo = {id(tensor): tensor.detach().clone() for tensor in self.tensors}
        return Call(*copy.deepcopy((self.args, dict(self.kwargs)), memo))

    def given(self, **kwargs: Any) -> Call:
        return Call(self.args, {**self.kwargs, **kwargs})

    def without(self, *names: str) -> Call:
        return Call(self.args, {name: value for name, value in self.kwargs.items() if name not in names})

    def cast(self, dtype: torch.dtype) -> Call:
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def by_name(self, model: torch.nn.Module) -> Call:
        """Return the same call with keywords alone, where the signature allows."""
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(names) < len(self.args) or any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            return self
        return Call((), {**dict(zip(names, self.args, strict=False)), **self.kwargs})

    @property
    def tensors(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        self.map(found.append)
        return found


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_tensors(item, change) for item in value])
    return value


def parse_calls(calls: Any) -> list[Call]:
    shape = "calls must be a list of dicts (keyword arguments) or tuples (positional arguments)"
    if not isinstance(calls, Sequence) or isinstance(calls, (str, bytes)):
        raise UsageError(f"{shape}, not {type(calls).__name__}; for one call, pass [call]")
    if not calls:
        raise UsageError("calls is empty; pass None to have the checker make its own")
    parsed = []
    for index, call in enumerate(calls):
        if isinstance(call, Call):
            parsed.append(call)
        elif isinstance(call, Mapping):
            parsed.append(Call((), dict(call)))
        elif isinstance(call, (tuple, list)):
            parsed.append(Call(tuple(call)))
        else:
            raise UsageError(f"{shape}; calls[{index}] is of type {type(call).__name__}")
    return parsed
