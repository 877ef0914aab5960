"""Which tracer, if any, is running the current call."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Looked up once: eager mode asks at every helper.
_jit_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


def jax_environment() -> Any:
    """The torchax environment that runs this call, or `None`."""
    if torch.compiler.is_compiling() or not _dispatch_modes():
        return None
    for mode in _get_current_dispatch_mode_stack():
        if type(mode).__module__.startswith("torchax."):
            return mode.env
    return None


def under_jax() -> bool:
    return jax_environment() is not None


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, ONNX export, torch.jit.trace, torch.fx or torchax runs this call."""
    if torch.compiler.is_compiling() or _jit_is_tracing() or is_fx_symbolic_tracing():
        return True
    return _dispatch_modes() > 0 and under_jax()


def is_abstract(value: Any) -> bool:
    """Whether `value` is a tensor whose contents Python cannot read, or must not bake into a trace."""
    if not isinstance(value, torch.Tensor):
        return not torch.compiler.is_compiling() and isinstance(value, torch.fx.Proxy)
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return hasattr(type(value), "jax") and isinstance(value.jax(), sys.modules["jax"].core.Tracer)
