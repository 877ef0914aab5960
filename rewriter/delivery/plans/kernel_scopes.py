"""The `kernels` package wraps a `forward` to set a global, which dynamo rejects under gradient checkpointing.

The global selects a module's own kernels. While it has none, the wrapper changes nothing, and a tracer can skip it.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch


def is_kernel_scope(function: types.FunctionType) -> bool:
    home = function.__globals__.get("__name__", "")
    return home.startswith("kernels.") and "_kernel_funcs" in function.__code__.co_names


def skipped_while_idle(wrapper: Any, inner: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.compiler.is_compiling():
            if not any("forward" in layer.__dict__ for layer in self._kernel_funcs.values()):
                return inner(self, *args, **kwargs)
        return wrapper(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # Dynamo caches by code object.
    return functools.update_wrapper(forward, wrapper)
