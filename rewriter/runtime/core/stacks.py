"""Keeps the weights of like experts in one tensor for each layer. Each parameter shares that tensor's memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rewriter.runtime.core.like_experts import are_alike, is_row_wise, linear_layers

STACKS = "_stacks"
_EVERY_STACKS: weakref.WeakSet[Stacks] = weakref.WeakSet()


class Stacks:
    """`layers` has the stacked weight and bias of each linear layer, by its path in an expert.

    It is empty until torch.compile asks for it, for experts that are not alike, and once a parameter has moved.
    """

    def __init__(self, experts: nn.ModuleList) -> None:
        self.experts = weakref.ref(experts)
        self.layers: dict[str, tuple[torch.Tensor, Any]] = {}
        self.modules: tuple[tuple[nn.Module, ...], ...] = ()
        self.checked_in: Callable[[], Any] = lambda: None
        _EVERY_STACKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stacks, (self.experts(),)  # A copy of the experts has parameters of its own.


def allow_stacking(experts: nn.ModuleList) -> None:
    """Let torch.compile stack the weights of these experts. Nothing changes in eager mode, or until it does."""
    vars(experts).setdefault(STACKS, Stacks(experts))


def stack_all(trace: Any) -> None:
    """Bring all stacks up to date, once for each `trace`. Code that is compiled for one layer then fits the others."""
    for stacks in list(_EVERY_STACKS):
        if (experts := stacks.experts()) is None or stacks.checked_in() is trace:
            continue
        stacks.checked_in = weakref.ref(trace)
        is_fit = type(experts) is nn.ModuleList and len(experts) > 1 and not experts.training
        if not (is_fit and are_alike(experts) and is_row_wise(experts[0])):
            stacks.layers = {}
        elif not _is_current(stacks, experts):
            with torch.inference_mode(False), torch.no_grad():
                stacks.layers = {
                    path: (_stacked(stacks, experts, f"{path}.weight"), _stacked(stacks, experts, f"{path}.bias"))
                    for path in linear_layers(experts[0])
                }
        stacks.modules = tuple(tuple(expert.modules()) for expert in experts) if stacks.layers else ()


def _parameters(experts: nn.ModuleList, path: str) -> list[Any]:
    owner, _, name = path[1:].rpartition(".")
    return [getattr(expert.get_submodule(owner), name) for expert in experts]


def _is_current(stacks: Stacks, experts: nn.ModuleList) -> bool:
    if stacks.layers.keys() != linear_layers(experts[0]).keys():
        return False
    return all(
        [row.data_ptr() for row in stack] == [parameter.data_ptr() for parameter in _parameters(experts, path)]
        for layer, own in stacks.layers.items()
        for path, stack in zip((f"{layer}.weight", f"{layer}.bias"), own, strict=True)
        if stack is not None
    )


def _stacked(stacks: Stacks, experts: nn.ModuleList, path: str) -> nn.Parameter | None:
    """Stack one parameter of all experts. Each gets a storage over its part, so that saving sees nothing shared."""
    parameters = _parameters(experts, path)
    if parameters[0] is None:
        return None
    stack = torch.stack(parameters)
    for index, parameter in enumerate(parameters):
        part = stack.untyped_storage()[index * parameter.nbytes : (index + 1) * parameter.nbytes]
        parameter.data = stack.new_empty(0).set_(part, 0, parameter.shape)
        weakref.finalize(part, _release, weakref.ref(stacks), stack.data_ptr())
    return nn.Parameter(stack, requires_grad=False)  # CUDA graphs take a parameter's address for fixed.


def _release(reference: weakref.ref[Stacks], address: int) -> None:
    """Drop the stacks once a parameter is converted or replaced. Compiled code guards on them, and recompiles."""
    if (stacks := reference()) is not None:
        if any(stack is not None and stack.data_ptr() == address for own in stacks.layers.values() for stack in own):
            stacks.layers = {}
