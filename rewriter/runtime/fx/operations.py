"""Operations that a proxy does not record by itself."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.fx.questions import fx_value
from rewriter.runtime.fx.recording import (
    fx_apply,
    fx_is_proxy,
    fx_is_running,
    fx_recorded,
    fx_running_tracer,
    fx_tracer_in,
)

_FX_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
    "+=": operator.iadd,
    "-=": operator.isub,
    "*=": operator.imul,
    "/=": operator.itruediv,
    "//=": operator.ifloordiv,
    "%=": operator.imod,
    "**=": operator.ipow,
    "&=": operator.iand,
    "|=": operator.ior,
    "^=": operator.ixor,
}


def fx_operate(left: Any, symbol: str, right: Any) -> Any:
    """A comparison or an augmented assignment, given by its symbol."""
    if symbol.endswith("in") and isinstance(right, (dict, set, frozenset)):
        left = fx_value(left)  # A proxy's hash is its own.
    elif symbol != "+=" or not isinstance(left, (list, tuple)) or fx_is_proxy(right):
        if (node := fx_recorded(fx_operate, left, symbol, right)) is not None:
            return node
    return _FX_OPERATORS[symbol](left, right)


def fx_tuple(*parts: Any) -> Any:
    """The items of all `parts`, of which some may be shapes of unknown rank."""
    if any(fx_is_proxy(part) for part in parts):
        return fx_apply(fx_tuple, *[part if fx_is_proxy(part) else tuple(part) for part in parts])
    return tuple([item for part in parts for item in part])


def fx_function(function: Any, always: bool = False) -> Any:
    """`function`, made to record its calls on proxies. With `always`, all calls: its result is no constant."""
    if not fx_is_running():
        return function
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    if not isinstance(function, torch.nn.Module) and home not in ("torch", "builtins"):
        return function  # The model's own code is traced through, and never hidden in a node.

    def fx_call(*args: Any, **kwargs: Any) -> Any:
        args = tuple([list(arg) if isinstance(arg, types.GeneratorType) else arg for arg in args])
        tracer = fx_running_tracer() if always else fx_tracer_in(args, kwargs)
        if tracer is None or (function is len and not fx_is_proxy(args[0])):
            return function(*args, **kwargs)
        if isinstance(function, torch.nn.Module):  # torch.fx has no name for a layer that is built on the way.
            is_known = any(function is module for module in tracer.root.modules())
            return function(*args, **kwargs) if is_known else _fx_body(function)(*args, **kwargs)
        # A tracer may have put a wrapper of its own in the function's place.
        inner = getattr(function, "__wrapped__", None)
        target = inner if isinstance(inner, (types.BuiltinFunctionType, type)) else function
        return tracer.create_proxy("call_function", target, args, kwargs)

    return fx_call


def _fx_body(layer: Any) -> Any:
    """The `kernels` package turns a function into a layer, which calls a second layer that the model hides too."""
    if getattr(type(layer).forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return inspect.getclosurevars(type(layer).forward).nonlocals.get("func", layer.forward)
    return layer.forward


def fx_operand(value: Any) -> Any:
    """`value`, for one subscript or method call that may involve proxies."""
    if not fx_is_running():
        return value
    return FxOperand(value) if isinstance(value, (torch.Tensor, torch.fx.Proxy, tuple, list)) else value


class FxOperand:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self._value, (tuple, list)):
            return self._value[_fx_position(index)]
        return fx_apply(operator.getitem, self._value, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(self._value, list):
            self._value[_fx_position(index)] = item
        else:
            fx_apply(operator.setitem, self._value, index, item)

    def __getattr__(self, name: str) -> Any:
        def fx_method(*args: Any, **kwargs: Any) -> Any:
            tracer = fx_tracer_in(args, kwargs) if isinstance(self._value, torch.Tensor) else None
            if tracer is None:
                return getattr(self._value, name)(*args, **kwargs)
            return tracer.create_proxy("call_method", name, (self._value, *args), kwargs)

        return fx_method


def _fx_position(index: Any) -> Any:
    return slice(*fx_value((index.start, index.stop, index.step))) if isinstance(index, slice) else fx_value(index)
