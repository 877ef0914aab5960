"""Which tracer, if any, is running the current call."""

from __future__ import annotations

import sys
from typing import Any

import torch

from rewriter.runtime.core.internals import is_symbolic_tracing, torchax_mode


def jax_environment() -> Any:
    """Return the torchax environment that runs this call, or `None`."""
    if torch.compiler.is_compiling() or "torchax" not in sys.modules:
        return None
    return getattr(torchax_mode(), "env", None)


def under_jax() -> bool:
    """Return whether torchax runs this call."""
    return jax_environment() is not None


def is_tracing() -> bool:
    """Return whether torch.compile, torch.export, ONNX export, torch.jit.trace, torch.fx or torchax runs this call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_symbolic_tracing():
        return True
    return "torchax" in sys.modules and under_jax()


def is_abstract(value: Any) -> bool:
    """Return whether `value` is a tensor whose contents Python cannot read, or must not bake into a trace."""
    if not isinstance(value, torch.Tensor):
        return not torch.compiler.is_compiling() and isinstance(value, torch.fx.Proxy)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return hasattr(type(value), "jax") and isinstance(value.jax(), sys.modules["jax"].core.Tracer)


def as_predicate(test: Any) -> torch.Tensor:
    """Convert a traced one-element tensor to a 0-d bool tensor."""
    if not isinstance(test, torch.Tensor):  # An fx proxy may stand for a Python bool.
        return ((test != 0) & torch.tensor(True)).reshape(())
    return (test if test.dtype == torch.bool else test != 0).reshape(())
