"""What Python asks of a proxy. Each answer comes from the example inputs, and the graph checks it on every call."""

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
    """The line of the model that called a helper."""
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
    """`answer`, once the graph checks that `proxy` equals it."""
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
    """`value`, where Python needs the size, rank, dtype or device itself."""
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
    """Like `fx_value`, where a proxy may yet do: without example inputs it stays one."""
    try:
        return fx_value(value)
    except Untraceable:
        return value


def fx_bool(test: Any) -> bool:
    """`bool(test)`."""
    if not fx_is_proxy(test):
        return True if test else False
    _fx_reject_input(test)
    return fx_value(test if isinstance(_fx_example(test), bool) else fx_invoke("builtins.bool", (test,), {}))


def fx_holds(test: Any, message: str) -> bool:
    """`bool(test)`. For a proxy the graph asserts it, and the answer is `True`."""
    if not fx_is_proxy(test):
        return True if test else False
    _fx_reject_input(test)
    torch._assert(test, message)
    return True


def fx_rejects(test: Any, message: str) -> bool:
    """`bool(test)`. For a proxy the graph asserts the opposite, and the answer is `False`."""
    if not fx_is_proxy(test):
        return True if test else False
    return not fx_holds(fx_not(test), message)


def fx_not(test: Any) -> Any:
    """`not test`."""
    if not fx_is_proxy(test):
        return not test
    _fx_reject_input(test)
    return fx_apply(fx_not, test)


def fx_items(value: Any) -> Any:
    """`value`, for Python to iterate over."""
    if not fx_is_proxy(value):
        return value
    return tuple([value[index] for index in range(fx_value(fx_invoke("builtins.len", (value,), {})))])


def fx_type_name(value: Any) -> Any:
    if (node := fx_recorded(fx_type_name, value)) is not None:
        return node
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


def _fx_sample(proxy: Any) -> Any:
    """Something of the type that `proxy` stands for."""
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
    """A guess at the type of a node, for want of an example."""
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
            is_item = node.target is operator.getitem and not isinstance(node.args[1], slice)
            return 0 if is_item else first if len(operands) < 2 else _fx_guess_type(operands[-1])
    return torch.empty(0)


def fx_isinstance(value: Any, classes: Any) -> bool:
    """`isinstance(value, classes)`, for which a proxy counts as what it stands for."""
    return isinstance(value, classes) or (fx_is_proxy(value) and isinstance(_fx_sample(value), classes))


def fx_is_tensor(value: Any) -> bool:
    return fx_isinstance(value, torch.Tensor)


def fx_hasattr(value: Any, name: str) -> bool:
    """`hasattr(value, name)`. A proxy itself has every attribute."""
    return hasattr(_fx_sample(value) if fx_is_proxy(value) else value, name)


def fx_callable(value: Any) -> bool:
    return callable(value) and not fx_is_proxy(value)


def fx_getattr(value: Any, name: str, default: Any) -> Any:
    return default if fx_is_proxy(value) and not fx_hasattr(value, name) else getattr(value, name, default)


def fx_and(first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`, where `second` has no effects. It asks nothing of a proxy."""
    return _fx_and_or(first, second, True) if fx_is_proxy(first) else first and second()


def fx_or(first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`, as `fx_and` is `and`."""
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
