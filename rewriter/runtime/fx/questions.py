"""Python values that code needs of a proxy. Each comes from the example inputs, and the graph asserts it."""

from __future__ import annotations

import linecache
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import pytrees
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.fx.recording import fx_apply, fx_invoke, fx_is_proxy, fx_recorded, fx_tracer_in
from rewriter.runtime.fx.specimens import fx_specimen

_FX_SYMBOLS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _fx_call_site() -> str:
    """Describe the line of the model that called a helper."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name.lstrip("_").startswith(("fx_", "<")):
        frame = frame.f_back
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"`{text}` in {frame.f_code.co_name}" if text else os.path.basename(frame.f_code.co_filename)


def _fx_example(proxy: Any) -> Any:
    try:
        return fx_specimen(proxy)
    except Untraceable as error:
        raise Untraceable(f"torch.fx cannot answer {_fx_call_site()}: {error}") from error


def _fx_asserted(proxy: Any, answer: Any) -> Any:
    """Assert in the graph that `proxy` equals `answer`, and return `answer`."""
    message = f"this graph was traced for inputs that give {answer!r} at {_fx_call_site()}; trace it again for others"
    torch._assert(proxy == answer, message)
    return answer


def _fx_reject_input(proxy: Any) -> None:
    if proxy.node.op == "placeholder":
        raise Untraceable(
            f"the argument `{proxy.node.target}` is traced as a tensor, but {_fx_call_site()} needs its Python value; "
            "pass it in concrete_args"
        )


def fx_value(value: Any) -> Any:
    """Return `value`. For a proxy of a size, rank, dtype or device, return the example's value and assert it."""
    if not fx_is_proxy(value):
        if type(value) in (tuple, list) and fx_tracer_in(value) is not None:
            return type(value)([fx_value(item) for item in value])
        return value
    _fx_reject_input(value)
    answer = _fx_example(value)
    if any(isinstance(leaf, (torch.Tensor, *_FX_SYMBOLS)) for leaf in pytrees().tree_leaves(answer)):
        raise Untraceable(f"torch.fx cannot answer {_fx_call_site()}: it depends on tensor values")
    return _fx_asserted(value, answer)


def fx_known(value: Any) -> Any:
    """Return `value`. For a proxy, return the example's value and assert it, or the proxy if that is not known."""
    try:
        return fx_value(value)
    except Untraceable:
        return value


def fx_bool(test: Any) -> bool:
    """Return `bool(test)`. For a proxy, return the example's answer and assert it in the graph."""
    if not fx_is_proxy(test):
        return True if test else False
    _fx_reject_input(test)
    return fx_value(test if isinstance(_fx_example(test), bool) else fx_invoke("builtins.bool", (test,), {}))


def fx_holds(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a proxy, assert it in the graph and return `True`."""
    if not fx_is_proxy(test):
        return True if test else False
    _fx_reject_input(test)
    torch._assert(test, message)
    return True


def fx_rejects(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a proxy, assert its negation in the graph and return `False`."""
    if not fx_is_proxy(test):
        return True if test else False
    return not fx_holds(fx_not(test), message)


def fx_not(test: Any) -> Any:
    """Return `not test`. For a proxy, record the negation as a node."""
    if not fx_is_proxy(test):
        return not test
    _fx_reject_input(test)
    return fx_apply(fx_not, test)


def fx_items(value: Any) -> Any:
    """Return `value`. For a proxy, return a tuple of its items, and assert in the graph that it has that many."""
    if not fx_is_proxy(value):
        return value
    return tuple([value[index] for index in range(fx_value(fx_invoke("builtins.len", (value,), {})))])


def fx_type_name(value: Any) -> Any:
    if (node := fx_recorded(fx_type_name, value)) is not None:
        return node
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


def _fx_sample(proxy: Any) -> Any:
    """Return an object of the type that `proxy` stands for."""
    try:
        sample = fx_specimen(proxy)
        is_sure = proxy.node.op != "placeholder"
    except Untraceable:
        sample, is_sure = _fx_guess_type(proxy.node), False
    sample = _FX_SYMBOLS.get(type(sample), sample)
    if isinstance(sample, torch.Tensor):
        plain = torch.empty(0)
        sample = torch.nn.Parameter(plain) if isinstance(sample, torch.nn.Parameter) else plain
    if not is_sure:
        _fx_asserted(fx_type_name(proxy), fx_type_name(sample))
    return sample


def _fx_guess_type(node: Any) -> Any:
    """Return an object of the type that a node probably has, for want of an example."""
    if node.target is fx_invoke:
        return 0 if node.args[0].startswith("builtins.") else torch.empty(0)
    name = node.args[1] if node.target is getattr else node.target
    if name in ("shape", "size", "numel", "dim", "ndim"):
        return torch.Size() if name == "shape" or (name == "size" and len(node.args) + len(node.kwargs) == 1) else 0
    if getattr(node.target, "__module__", "") == "_operator":
        operands = node.all_input_nodes
        # One operand that is a tensor makes the result one, and the first is followed to keep this linear.
        first = _fx_guess_type(operands[0]) if operands else 0
        if not isinstance(first, torch.Tensor):
            if node.target is operator.getitem and not isinstance(node.args[1], slice):
                return 0
            return first if len(operands) < 2 else _fx_guess_type(operands[-1])
    return torch.empty(0)


def fx_isinstance(value: Any, classes: Any) -> bool:
    """Return `isinstance(value, classes)`. A proxy counts as the value that it stands for."""
    return isinstance(value, classes) or (fx_is_proxy(value) and isinstance(_fx_sample(value), classes))


def fx_is_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor, or a proxy that stands for one."""
    return fx_isinstance(value, torch.Tensor)


def fx_hasattr(value: Any, name: str) -> bool:
    """Return `hasattr(value, name)`. A proxy has every attribute, so ask the type that it stands for."""
    return hasattr(_fx_sample(value) if fx_is_proxy(value) else value, name)


def fx_callable(value: Any) -> bool:
    """Return `callable(value)`, or `False` for a proxy."""
    return callable(value) and not fx_is_proxy(value)


def fx_getattr(value: Any, name: str, default: Any) -> Any:
    """Return `getattr(value, name, default)`. A proxy has only the attributes of the type that it stands for."""
    return default if fx_is_proxy(value) and not fx_hasattr(value, name) else getattr(value, name, default)


def fx_and(first: Any, second: Callable[[], Any]) -> Any:
    """Return `first and second()`. If `first` is a proxy, record a node: `second` then runs, and must be pure."""
    return _fx_and_or(first, second, True) if fx_is_proxy(first) else first and second()


def fx_or(first: Any, second: Callable[[], Any]) -> Any:
    """Return `first or second()`. If `first` is a proxy, record a node: `second` then runs, and must be pure."""
    return _fx_and_or(first, second, False) if fx_is_proxy(first) else first or second()


def _fx_and_or(first: Any, second: Callable[[], Any], is_and: bool) -> Any:
    _fx_reject_input(first)
    other = second()
    if other is (not is_and):
        return other
    if other is None or isinstance(other, (torch.fx.Proxy, torch.Tensor, int, float)):
        return fx_connective(first, other, is_and)
    return other if fx_bool(first) == is_and else fx_value(first)


def fx_connective(first: Any, second: Any, is_and: bool) -> Any:
    if (node := fx_recorded(fx_connective, first, second, is_and)) is not None:
        return node
    return (first and second) if is_and else (first or second)
