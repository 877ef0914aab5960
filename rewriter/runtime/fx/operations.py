"""Operations that a proxy does not record by itself."""

from __future__ import annotations

import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.fx.questions import fx_value
from rewriter.runtime.fx.recording import (
    fx_apply,
    fx_invoke,
    fx_is_proxy,
    fx_is_running,
    fx_recorded,
    fx_running_tracer,
    fx_tracer_in,
)

_FX_TAKE_NO_PROXY = frozenset("finfo iinfo Size tensor as_tensor zeros ones empty rand randn".split())
_FX_TESTS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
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


@torch.fx.node.has_side_effect
def fx_operate(left: Any, symbol: str, right: Any) -> Any:
    """Apply the comparison or augmented assignment `symbol`. Under torch.fx, record it as one node."""
    if symbol.endswith("in") and isinstance(right, (dict, set, frozenset)):
        left = fx_value(left)  # A proxy's hash is its own.
    elif symbol != "+=" or not isinstance(left, (list, tuple)) or fx_is_proxy(right):
        if symbol not in _FX_TESTS and fx_is_proxy(right):
            _fx_require_writable(right.tracer, left)
        if (node := fx_recorded(fx_operate, left, symbol, right)) is not None:
            return node
    return _FX_OPERATORS[symbol](left, right)


def fx_tuple(*parts: Any) -> Any:
    """Concatenate `parts` into a tuple. Under torch.fx, some may be proxies for shapes of unknown rank."""
    if any(fx_is_proxy(part) for part in parts):
        return fx_apply(fx_tuple, *[part if fx_is_proxy(part) else tuple(part) for part in parts])
    return tuple([item for part in parts for item in part])


def fx_function(function: Any, always: bool = False) -> Any:
    """Return `function`. Under torch.fx, wrap it to record its calls on proxies, or with `always` all its calls."""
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
        name = function.__name__
        if vars(sys.modules[home]).get(name, False) != function:
            return tracer.create_proxy("call_function", function, args, kwargs)
        # Unpickling traces the graph's code again, so only a call that then records itself may stand there as it is.
        if home == "torch" and not always and name not in _FX_TAKE_NO_PROXY:
            return tracer.create_proxy("call_function", inspect.unwrap(function), args, kwargs)
        return fx_invoke(f"{home}.{name}", args, kwargs, _fx_anchor(tracer) if always else None)

    return fx_call


def _fx_anchor(tracer: Any) -> Any:
    """Return a proxy for an input of the graph. The tracer of transformers 4 removes those with no example."""
    inputs = [node for node in tracer.graph.nodes if node.op == "placeholder"]
    return tracer.proxy(next(node for node in inputs if node.target in getattr(tracer, "meta_args", [node.target])))


def _fx_body(layer: Any) -> Any:
    """Return the layer's `forward`, or the function behind a `kernels` layer, which calls a second hidden layer."""
    if getattr(type(layer).forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return inspect.getclosurevars(type(layer).forward).nonlocals.get("func", layer.forward)
    return layer.forward


def fx_lifted(value: Any) -> Any:
    """Return `value`. Under torch.fx, turn a tensor that would be folded as a constant into a proxy."""
    tracer = fx_running_tracer() if isinstance(value, torch.Tensor) else None
    if tracer is None:
        return value
    return tracer.create_proxy("get_attr", tracer.create_arg(value).target, (), {})


def fx_operand(value: Any, always: bool = False) -> Any:
    """Return `value`. Under torch.fx, wrap it to record one subscript or method call: on proxies, or `always`."""
    if not fx_is_running():
        return value
    return FxOperand(value, always) if isinstance(value, (torch.Tensor, torch.fx.Proxy, tuple, list)) else value


class FxOperand:
    def __init__(self, value: Any, always: bool) -> None:
        self._value, self._always = value, always

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self._value, torch.Tensor):
            return fx_invoke("operator.getitem", (self._value, index), {})
        return self._value[index if fx_is_proxy(self._value) else _fx_position(index)]

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(self._value, (tuple, list)):
            self._value[_fx_position(index)] = item  # type: ignore[index]
        else:
            _fx_require_writable(fx_tracer_in(index, item), self._value)
            fx_store(self._value, index, item)

    def __getattr__(self, name: str) -> Any:
        if not isinstance(self._value, torch.Tensor):
            return getattr(self._value, name)

        def fx_method(*args: Any, **kwargs: Any) -> Any:
            tracer = fx_running_tracer() if self._always else fx_tracer_in(args, kwargs)
            if tracer is None:
                return getattr(self._value, name)(*args, **kwargs)
            if name.endswith("_"):
                _fx_require_writable(tracer, self._value)
            anchor = _fx_anchor(tracer) if self._always else None
            return fx_invoke(f"torch.Tensor.{name}", (self._value, *args), kwargs, anchor)

        return fx_method


@torch.fx.node.has_side_effect
def fx_store(tensor: Any, index: Any, item: Any) -> None:
    if fx_recorded(fx_store, tensor, index, item) is None:
        tensor[index] = item


def _fx_require_writable(tracer: Any, target: Any) -> None:
    """Refuse a write to a real tensor that is not the model's own: in a graph it is a constant, so the write lasts."""
    if tracer is None or not isinstance(target, torch.Tensor):
        return
    attributes = [tensor for tensor, name in tracer.tensor_attrs.items() if not name.startswith("_tensor_constant")]
    owner = target if target._base is None else target._base
    if not any(owner is tensor for tensor in (*tracer.root.buffers(), *attributes)):
        raise Untraceable("torch.fx takes this tensor for a constant, so the write would last into the next call")


def _fx_position(index: Any) -> Any:
    return slice(*fx_value((index.start, index.stop, index.step))) if isinstance(index, slice) else fx_value(index)
