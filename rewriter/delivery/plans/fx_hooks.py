"""Finds forward hooks. They run on proxies too, so for torch.fx they are replaced like any other function."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _slots(module: torch.nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(table.items()):
            # A copy of a function that pickle finds by name could no longer be pickled.
            is_local = isinstance(hook, types.FunctionType) and "<locals>" in hook.__qualname__
            if is_local or isinstance(hook, types.MethodType):
                yield table, key


def forward_hooks(model: torch.nn.Module) -> list[Any]:
    """Return the forward hooks of all the model's modules."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    return [hook for table in tables for hook in table.values()]


def hooks_in(model: torch.nn.Module) -> list[Any]:
    return [table[key] for module in model.modules() for table, key in _slots(module)]


def rebind_hooks(module: torch.nn.Module, replace: Callable[[Any], Any]) -> None:
    for table, key in _slots(module):
        hook = table[key]
        if not isinstance(hook, types.MethodType):
            table[key] = replace(hook)
        elif (function := replace(hook.__func__)) is not hook.__func__:
            table[key] = types.MethodType(function, hook.__self__)
