"""Adds nodes to the graph that torch.fx is building."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rewriter.runtime.core.internals import is_fake_tensor, is_symbolic_tracing


def fx_is_running() -> bool:
    if torch.compiler.is_compiling() or not is_symbolic_tracing():
        return False
    return get_proxy_mode() is None  # `make_fx` raises the same flag, and traces real tensors.


def fx_is_proxy(value: Any) -> bool:
    return not torch.compiler.is_compiling() and isinstance(value, torch.fx.Proxy)


def fx_tracer_in(*values: Any) -> Any:
    """Return the tracer of the first proxy in `values`, at any depth, or `None`."""
    if torch.compiler.is_compiling():
        return None
    for value in values:
        if isinstance(value, torch.fx.Proxy):
            return value.tracer
        if isinstance(value, slice):
            value = (value.start, value.stop, value.step)
        if isinstance(value, (tuple, list, dict)):
            if (tracer := fx_tracer_in(*(value.values() if isinstance(value, dict) else value))) is not None:
                return tracer
    return None


def fx_running_tracer() -> Any:
    """Find the running tracer without a proxy at hand. torch.fx keeps it nowhere but on the stack."""
    frame: Any = sys._getframe() if fx_is_running() else None
    while frame is not None:
        if frame.f_code.co_name == "trace" and isinstance(owner := frame.f_locals.get("self"), torch.fx.Tracer):
            return owner
        frame = frame.f_back
    return None


def fx_apply(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)`, or record it as one node if an argument holds a proxy."""
    tracer = fx_tracer_in(*args)
    return function(*args) if tracer is None else tracer.create_proxy("call_function", function, args, {})


def fx_recorded(function: Callable[..., Any], *args: Any) -> Any:
    """Record `function(*args)` if an argument holds a proxy, else return `None`. `function` calls this first.

    Unlike `torch.fx.wrap`, this needs no table of names, and still holds when unpickling traces a graph again.
    """
    return None if fx_tracer_in(*args) is None else fx_apply(function, *args)


def fx_invoke(name: str, args: Any, kwargs: Any, anchor: Any = None) -> Any:
    """Call a function that takes no proxies, such as `builtins.len`. `anchor` ties a call with none to the graph."""
    if (node := fx_recorded(fx_invoke, name, args, kwargs, anchor)) is not None:
        return node
    module, _, path = name.partition(".")
    return operator.attrgetter(path)(sys.modules[module])(*args, **kwargs)


def fx_flag(test: Any) -> Any:
    """Return `bool(test)` as a tensor, whether `test` turns out to be a tensor or a Python value."""
    if (node := fx_recorded(fx_flag, test)) is not None:
        return node
    return test.bool().reshape(()) if isinstance(test, torch.Tensor) else torch.tensor(bool(test))


def fx_pick(test: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if test else if_false`. Unlike `torch.where`, it neither broadcasts nor promotes."""
    if (node := fx_recorded(fx_pick, test, if_true, if_false)) is not None:
        return node
    if is_fake_tensor(test):
        return if_true  # Only the form of the result is asked for.
    return if_true if test else if_false
