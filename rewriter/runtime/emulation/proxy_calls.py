"""`rt.emulate`: the identity in eager mode; while tracing, a wrapper that keeps values in the graph.

Rewritten code wraps the one object that an operation goes through: `rt.emulate(t).item()`, `rt.emulate(max)(a, b)`,
`rt.emulate(h)[mask]`. What comes back is a tensor or a proxy.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rewriter.runtime.core.branches import has_backward
from rewriter.runtime.core.internals import hooks_of, is_eager
from rewriter.runtime.core.packed import pad_sequence
from rewriter.runtime.core.tracers import is_abstract, is_tracing, under_jax
from rewriter.runtime.emulation.arrays import ARRAY_FUNCTIONS, Array, array_call, array_values, is_array
from rewriter.runtime.emulation.builtin_functions import BUILTIN_FUNCTIONS
from rewriter.runtime.emulation.constructors import CONSTRUCTOR_HANDLERS, FROM_DATA, device_in, from_numbers
from rewriter.runtime.emulation.discovery import DISCOVERY_HANDLERS
from rewriter.runtime.emulation.dispatch import (
    DECLINED,
    HANDLERS,
    JAX_FALLBACKS,
    Operand,
    Operation,
    allows_real_sizes,
    holds_proxy,
    map_proxies,
    perform,
    proxies_in,
    realize,
)
from rewriter.runtime.emulation.formula_layout import FORMULA_LAYOUT_HANDLERS, RESIZING
from rewriter.runtime.emulation.formula_streams import FORMULA_STREAM_HANDLERS
from rewriter.runtime.emulation.formula_sums import FORMULA_SUM_HANDLERS
from rewriter.runtime.emulation.formulas import FORMULA_ELEMENT_HANDLERS, FORMULA_HANDLERS, as_formula
from rewriter.runtime.emulation.indexing import INDEXING_HANDLERS, as_size
from rewriter.runtime.emulation.joining import JOINING_HANDLERS
from rewriter.runtime.emulation.known import KnownTensor
from rewriter.runtime.emulation.layers import LAYER_HANDLERS
from rewriter.runtime.emulation.layout import LAYOUT_HANDLERS
from rewriter.runtime.emulation.lists import LIST_HANDLERS, RaggedList, count_in, index_in
from rewriter.runtime.emulation.lookups import by_key, formatted, looked_up, store_in_list
from rewriter.runtime.emulation.math_functions import math_call
from rewriter.runtime.emulation.number import Number, at_widest
from rewriter.runtime.emulation.numpy_functions import NUMPY_FUNCTIONS
from rewriter.runtime.emulation.ordering import ORDERING_HANDLERS
from rewriter.runtime.emulation.padded import Padded, assign_item, is_tensor_like, size_product
from rewriter.runtime.emulation.pointwise import POINTWISE_HANDLERS
from rewriter.runtime.emulation.reductions import REDUCTION_HANDLERS
from rewriter.runtime.emulation.scatters import SCATTER_HANDLERS
from rewriter.runtime.emulation.sizes import shape_of
from rewriter.runtime.emulation.streams import STREAM_HANDLERS, Rows, Stream
from rewriter.runtime.emulation.unsized import UnboundedTensor

for _table in (
    POINTWISE_HANDLERS,
    INDEXING_HANDLERS,
    SCATTER_HANDLERS,
    REDUCTION_HANDLERS,
    ORDERING_HANDLERS,
    LAYOUT_HANDLERS,
    JOINING_HANDLERS,
    LAYER_HANDLERS,
    DISCOVERY_HANDLERS,
    CONSTRUCTOR_HANDLERS,
    LIST_HANDLERS,
    STREAM_HANDLERS,
):
    HANDLERS.update(_table)
for _table in (FORMULA_ELEMENT_HANDLERS, FORMULA_LAYOUT_HANDLERS, FORMULA_SUM_HANDLERS, FORMULA_STREAM_HANDLERS):
    FORMULA_HANDLERS.update(_table)
JAX_FALLBACKS.update(dict.fromkeys(RESIZING, as_formula))
ARRAY_FUNCTIONS.update(NUMPY_FUNCTIONS)

_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg")
_NUMPY_MODULES = ("numpy", "numpy.linalg")


def emulate(value: Any) -> Any:
    """Return `value`. While tracing, wrap it so that its next call, method or subscript keeps values in the graph."""
    # Between graph breaks dynamo runs code eagerly, and that code can be handed proxies.
    return value if is_eager() else Emulated(value)


def keep_real_size(value: Any) -> Any:
    """Return `value`. While tracing, wrap it as `emulate` does, but pad a selection only where the tracer needs it."""
    return value if is_eager() else Emulated(value, True)


def index_as_view(value: Any) -> Any:
    """Return `value`. While tracing, wrap it so that a subscript reads its bounds as real numbers and gives a view."""
    return value if is_eager() else _ViewIndexer(value)


def materialize(value: Any) -> Any:
    """Return `value`. While tracing, replace its proxies with real values, for code that is not rewritten."""
    return value if is_eager() else realize(value)


def as_output(value: Any) -> Any:
    """Return a model's result. While tracing, make its proxies real, except numbers that would break the graph."""
    if is_eager():
        return value
    return map_proxies(
        lambda item: item if isinstance(item, Number) and not allows_real_sizes() else realize(at_widest(item)),
        value,
    )


def invert(value: Any) -> Any:
    """Return `~value`, also for a proxy, on which dynamo does not trace that operator."""
    return value.combine("invert", operator.invert, (value,)) if isinstance(value, Operand) else ~value


def matmul(left: Any, right: Any) -> Any:
    """Return `left @ right`, also for proxies, on which dynamo does not trace that operator."""
    if isinstance(left, Operand) or isinstance(right, Operand):
        return Emulated(left).combine("matmul", operator.matmul, (left, right))
    return left @ right


class _ViewIndexer:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(self.value, torch.Tensor):
            return Emulated(self.value)[key]
        parts = key if isinstance(key, tuple) else (key,)
        if any([is_tensor_like(part) and part.dim() > 0 or isinstance(part, list) for part in parts]):
            return Emulated(self.value)[key]  # An index tensor gives a copy in eager mode too.
        result, axis = self.value, 0
        for place, part in enumerate(parts):
            if part is Ellipsis:
                axis = result.dim() - len([later for later in parts[place + 1 :] if later is not None])
            elif part is None or isinstance(part, slice):
                result, axis = result[(*[slice(None)] * axis, realize(part))], axis + 1
            else:
                result = result.select(axis, realize(as_size(part)))
        return result


class _ProxiesFirst(TorchFunctionMode):
    """Handles proxies ahead of torchax's mode, which runs before any `__torch_function__` and fails on them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if holds_proxy((args, kwargs), Operand):
            return _torch_function(function.__name__, function, tuple(args), kwargs or {})
        return function(*args, **(kwargs or {}))


class Emulated(Operand):
    """The wrapper that `emulate` returns while tracing. It lives for one operation."""

    precedence = 9

    def __init__(self, value: Any, keeps_real_size: bool = False) -> None:
        self._value = value
        self._keeps_real_size = keeps_real_size

    def operand(self) -> Any:
        return self._value.operand() if isinstance(self._value, Operand) else self._value

    def _stays_real(self, inputs: Any) -> bool:
        if holds_proxy((self._value, inputs), (Padded, Array, RaggedList)):
            return False
        return self._keeps_real_size and allows_real_sizes()

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        operands = tuple([operand._value if operand is self else operand for operand in operands])
        leaders = [operand for operand in operands if isinstance(operand, Operand)]
        if any([isinstance(operand, (list, tuple)) for operand in operands]) and holds_proxy(operands):
            return _on_sequences(name, function, operands[0], operands[1])
        if not leaders:
            return function(*operands)
        if any([is_array(operand) for operand in operands]) and not any([is_tensor_like(o) for o in operands]):
            device = device_in(leaders)
            operands = tuple([Array(array_values(item, device)) if is_array(item) else item for item in operands])
            leaders = [operand for operand in operands if isinstance(operand, Operand)]
        leader = leaders[0] if leaders[0].precedence >= leaders[-1].precedence else leaders[-1]
        return leader.combine(name, function, operands)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._value
        if isinstance(function, functools.partial):
            function = function.keywords.get("real_callable", function)  # torch.export patches `max` and `min`.
        if isinstance(function, torch.nn.Module) and _has_foreign_hooks(function) and not under_jax():
            return function(*realize(args), **realize(kwargs))
        if isinstance(function, (torch.nn.Module, functools.partial)):
            return _user_call(function, args, kwargs)
        module, name = f"{getattr(function, '__module__', None)}", f"{getattr(function, '__name__', '')}"
        if module.split(".")[0] not in ("builtins", "math", "numpy", "torch"):
            return _user_call(function, args, kwargs)
        result = DECLINED
        if module == "builtins" and name in BUILTIN_FUNCTIONS:
            result = BUILTIN_FUNCTIONS[name](*args, **kwargs)
        elif module == "math":
            result = math_call(name, args, kwargs)
        elif module in _NUMPY_MODULES and _has_traced_values((args, kwargs)):
            result = array_call(name, args, kwargs)
        elif (module, name) == ("torch.nn.utils.rnn", "pad_sequence") and torch.compiler.is_dynamo_compiling():
            return pad_sequence(*realize(args), **realize(kwargs))
        elif module in _TORCH_MODULES and not self._stays_real((args, kwargs)):
            return _torch_function(name, function, args, kwargs)
        return function(*realize(args), **realize(kwargs)) if result is DECLINED else result

    def __getattr__(self, name: str) -> Any:
        value = self._value
        if name == "shape":
            return shape_of(value)
        if isinstance(value, torch.Tensor):
            return lambda *args, **kwargs: self._tensor_method(name, args, kwargs)
        if isinstance(value, (Padded, KnownTensor)) and name in ("numpy", "new_tensor"):
            return lambda *args, **kwargs: _torch_function(name, None, (value, *args), kwargs)
        return lambda *args, **kwargs: _object_method(value, name, args, kwargs)

    def _tensor_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = self._value
        if name == "size":
            return shape_of(value)[[*args, *kwargs.values()][0]] if args or kwargs else shape_of(value)
        if name in ("numel", "nelement"):
            return size_product(shape_of(value))
        if self._stays_real((args, kwargs)):
            return getattr(value, name)(*realize(args), **realize(kwargs))
        return _torch_function(
            name, lambda own, *rest, **named: getattr(own, name)(*rest, **named), (value, *args), kwargs
        )

    def __getitem__(self, key: Any) -> Any:
        value = self._value
        if isinstance(value, torch.Tensor):
            if self._stays_real(key) and not holds_proxy(key):
                return value[key]
            return perform("getitem", operator.getitem, (value, key), {})
        if isinstance(value, (Padded, KnownTensor, Array, UnboundedTensor, Stream)):
            return value[key]
        if is_array(value):
            if not _has_traced_values(key):
                return value[key]
            return Array(array_values(value, device_in(proxies_in(key, (Operand, torch.Tensor)))))[key]
        return looked_up(value, key)

    def __setitem__(self, key: Any, item: Any) -> None:
        value = self._value
        if isinstance(value, torch.Tensor) and not (self._stays_real((key, item)) and not holds_proxy((key, item))):
            perform("setitem", assign_item, (value, key, item), {})
        elif isinstance(value, list) and not isinstance(key, slice):
            store_in_list(value, key, item)
        elif isinstance(value, (Padded, Array, UnboundedTensor)):
            value[key] = item
        elif isinstance(value, dict):
            value[realize(key)] = item
        else:
            value[realize(key)] = realize(item)


def _has_traced_values(value: Any) -> bool:
    return holds_proxy(value) or any([is_abstract(tensor) for tensor in proxies_in(value, torch.Tensor)])


def _has_foreign_hooks(layer: torch.nn.Module) -> bool:
    """Return whether a call of `layer` runs hooks that may not take a proxy. torch's own ignore the input."""
    for part in layer.modules():
        before, others = hooks_of(part)
        if others or any([not type(hook).__module__.startswith("torch.") for hook in before]):
            return True
    return False


def _needs_backward(inputs: Any) -> bool:
    tensors = proxies_in(inputs, (torch.Tensor, Padded))
    return has_backward() and not under_jax() and any([tensor.requires_grad for tensor in tensors])


def _user_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not under_jax() or not holds_proxy((args, kwargs)):
        return function(*args, **kwargs)
    with _ProxiesFirst():
        return function(*args, **kwargs)


def _torch_function(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function or tensor method, including those that build a tensor from Python or NumPy data."""
    if name == "numpy" and (isinstance(args[0], Operand) or is_abstract(args[0])):
        return Array(args[0].operand().detach() if isinstance(args[0], Operand) else args[0].detach())
    if name == "is_tensor":
        return BUILTIN_FUNCTIONS["isinstance"](args[0], torch.Tensor)
    if name == "pad" and len(args) > 1:  # Dynamo cannot follow the sizes that torch itself reads from tensors.
        args = (args[0], [as_size(amount) for amount in args[1]], *args[2:])
    if name not in FROM_DATA:
        return perform(name, function, args, kwargs)
    operation = Operation(name, function, args, kwargs)
    source = operation.argument(1 if name == "new_tensor" else 0, "data")
    if isinstance(source, (Array, Padded)):
        values = source.values if isinstance(source, Array) else source
        if name == "from_numpy":
            return values
        values = values.detach().clone() if name != "as_tensor" else values
        keeps_dtype = name != "new_tensor" and not name.endswith("Tensor") and kwargs.get("dtype") is None
        if keeps_dtype and kwargs.get("device") is None:
            return values
        options = {**kwargs, "dtype": values.dtype} if keeps_dtype else kwargs
        return from_numbers(Operation(name, function, args, options), values)
    is_legacy_size = name.endswith("Tensor") and isinstance(source, Number)  # `torch.LongTensor(n)` takes a size.
    if isinstance(source, torch.Tensor) or not _has_traced_values(source) or is_legacy_size:
        return operation.run_for_real()
    return from_numbers(operation, source)


def _object_method(value: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(value, (Number, bool, int, float)) and name in ("item", "tolist"):
        return value  # A branch on tensor values may have put a number where the other side has a tensor.
    if name in ("index", "count"):
        search: Any = index_in if name == "index" else count_in
        if isinstance(value, Rows) and value.as_numbers and value.values.dim() == 1:
            return search(value.values, *args)
        if isinstance(value, (list, tuple, RaggedList)) and _has_traced_values((value, args)):
            return search(value, *args)
    if isinstance(value, list) and name == "sort" and _has_traced_values(value):
        value[:] = BUILTIN_FUNCTIONS["sorted"](value, **kwargs)
        return None
    if isinstance(value, str) and name == "format" and not kwargs:
        return formatted(value, *args)
    if isinstance(value, dict) and name == "get":
        return by_key(value, args[0], args[1] if len(args) > 1 else None)
    if name == "apply" and _needs_backward(args):
        # Autograd gives a custom function's backward only to real tensors.
        return value.apply(*map_proxies(lambda item: item if isinstance(item, Number) else realize(item), args))
    return _user_call(getattr(value, name), args, kwargs)


def _on_sequences(name: str, function: Callable[..., Any], left: Any, right: Any) -> Any:
    """Apply an operator to lists or tuples. `==` and `!=` compare item by item, in the graph."""
    both = isinstance(left, (list, tuple)) and isinstance(right, (list, tuple))
    if name not in ("eq", "ne") or not both or isinstance(left, list) != isinstance(right, list):
        return function(left, right)
    equal = len(left) == len(right) and BUILTIN_FUNCTIONS["all"](
        [Emulated(a).combine("eq", operator.eq, (a, b)) for a, b in zip(left, right, strict=True)]
    )
    return equal if name == "eq" else equal ^ True


def divide_sizes(size: Any, divisor: Any, rounding_mode: str) -> Any:
    """Call `torch.div` on two numbers. While tracing, the quotient of two sizes stays a size."""
    if is_eager():
        return torch.div(size, divisor, rounding_mode=rounding_mode)
    if is_tracing() and isinstance(size, (int, torch.SymInt)) and isinstance(divisor, (int, torch.SymInt)):
        if size >= 0 and divisor > 0:
            return size // divisor
    return emulate(torch.div)(size, divisor, rounding_mode=rounding_mode)
