"""Workarounds for code that tracers reject although it does nothing that depends on data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import is_tracing
from rewriter.runtime.core.untraceable import UNBOUND

_SMALL_CONSTANT = 4096


def read_cached_property(owner: Any, name: str) -> Any:
    """Read the `functools.cached_property` `owner.name`. While tracing, compute it if need be, and do not store it."""
    if not is_tracing() or name in owner.__dict__:
        return getattr(owner, name)
    for cls in type(owner).__mro__:
        if name in cls.__dict__ and hasattr(cls.__dict__[name], "attrname"):
            return cls.__dict__[name].func(owner)
        if name in cls.__dict__:
            break
    return getattr(owner, name)


def undo_caching(owner: Any, name: str, held: Any) -> None:
    """Under torch.compile only, undo the caching of a small tensor in `owner.name`. `held` is the earlier value."""
    if torch.compiler.is_dynamo_compiling() and (held is None or held is UNBOUND):
        value = getattr(owner, name, None)
        if isinstance(value, torch.Tensor) and value.numel() <= _SMALL_CONSTANT:
            if held is None:
                setattr(owner, name, None)
            else:
                delattr(owner, name)


def convert_to(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Return `target.to(...)` for a layer or buffer. While tracing, skip a layer that has the dtype already."""
    given = [*args, *kwargs.values()]
    if isinstance(target, torch.nn.Module) and is_tracing() and len(given) == 1 and isinstance(given[0], torch.dtype):
        tensors = [*target.parameters(), *target.buffers()]
        if all([t.dtype == given[0] or not (t.is_floating_point() or t.is_complex()) for t in tensors]):
            return target
    result = target.to(*args, **kwargs)
    # Dynamo cannot follow the assignment of an `nn.Buffer` object to an attribute. A view of it is an ordinary tensor.
    is_awkward = torch.compiler.is_dynamo_compiling() and isinstance(result, torch.nn.Buffer)
    return result.view_as(result) if is_awkward else result


@torch.compiler.assume_constant_result
def _numpy_result(name: str, *numbers: Any) -> Any:
    return getattr(__import__("numpy"), name)(*numbers).item()


def fold_constant(function: Callable[..., Any], name: str, *numbers: Any) -> Any:
    """Call NumPy's `function(*numbers)`. Under dynamo, which would make a tensor of it, return a Python number."""
    if torch.compiler.is_dynamo_compiling() and all([type(number) in (int, float) for number in numbers]):
        return _numpy_result(name, *[torch.fx.experimental.symbolic_shapes.guard_scalar(n) for n in numbers])
    return function(*numbers)
