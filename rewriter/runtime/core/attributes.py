"""Access to a module's tensor attributes, and to `.data`, in forms that tracers follow."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable


def attribute_table(module: Any, name: str) -> dict[str, Any]:
    return module._buffers if name in module._buffers else module.__dict__


def is_persistent_buffer(module: Any, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def unalias(module: Any, *names: str) -> None:
    """Give each of these tensor attributes its own object, as dynamo recompiles when two stop being the same one."""
    for name in names:
        table = attribute_table(module, name)
        if type(table.get(name)) is torch.Tensor and not table[name].requires_grad:
            table[name] = table[name].detach()


def _loses_data(tensor: Any, only_export: bool) -> bool:
    if not isinstance(tensor, torch.Tensor) or not torch.compiler.is_compiling():
        return False
    return not (only_export and torch.compiler.is_dynamo_compiling())


def underlying_data(tensor: Any, *, only_export: bool = False) -> Any:
    """Return `tensor.data`, or `tensor.detach()` under compile and export (with `only_export`, not under dynamo)."""
    if hasattr(type(tensor), "tensor_attribute"):  # The emulator's proxy for a tensor.
        return tensor.tensor_attribute("data")
    return tensor.detach() if _loses_data(tensor, only_export) else tensor.data


def set_data(tensor: Any, value: Any, *, only_export: bool = False, shared: bool = False) -> None:
    """Set `tensor.data = value`, by a copy while tracing. `shared` says that a variable holds the old contents."""
    if not (_loses_data(tensor, only_export) or (isinstance(tensor, torch.Tensor) and under_jax())):
        tensor.data = value
    elif tensor.shape != value.shape or tensor.dtype != value.dtype:
        raise Untraceable("an assignment to `.data` changes the shape or the dtype of a tensor")
    elif not shared:
        with torch.no_grad():
            tensor.copy_(value)
    elif torch.compiler.is_dynamo_compiling() and not is_exporting():
        tensor.data = value
    elif torch.compiler.is_dynamo_compiling() or under_jax():
        raise Untraceable("an assignment to `.data` replaces contents that another variable still holds")
    else:
        with torch.no_grad():
            tensor.set_(value)
