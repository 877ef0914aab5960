"""Route every operation on a proxy, whether function, method or operator, to one handler chosen by its name."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.capturing import dynamo_captures_sizes
from rewriter.runtime.core.internals import has_unbacked_size
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.structure import Proxy

DECLINED: Any = object()
"""A handler's answer when it has no exact static form: the operation then runs on real sizes and real numbers."""

HANDLERS: dict[str, Callable[[Operation], Any]] = {}
JAX_FALLBACKS: dict[str, Callable[[Operation], Any]] = {}
"""Under jax, which has no real sizes, these take an operation that its handler declined."""
_SELECTIONS = ("getitem", "setitem", "masked_select", "nonzero", "unique", "unique_consecutive", "repeat_interleave")


class Operation:
    """A call of a torch function, a tensor method or an operator. A method's receiver is its first argument."""

    def __init__(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name = name
        self.function = function
        self.args = args
        self.kwargs = kwargs

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        if keyword == "dim" and "axis" in self.kwargs:
            return self.kwargs["axis"]
        return self.kwargs.get(keyword, default)

    def sizes(self, position: int) -> list[Any]:
        """Return the sizes or axes, given either as one sequence or as the remaining positional arguments."""
        given = self.args[position:] or [self.kwargs[key] for key in ("size", "shape", "dims") if key in self.kwargs]
        return list(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else list(given)

    def run(self, *leading: Any) -> Any:
        """Call the original function, with its first arguments replaced."""
        return self.function(*leading, *self.args[len(leading) :], **self.kwargs)

    def run_for_real(self) -> Any:
        if under_jax() and holds_proxy((self.args, self.kwargs), Operand):
            return _run_under_jax(self)
        return self.function(*realize(self.args), **realize(self.kwargs))


def _run_under_jax(operation: Operation) -> Any:
    try:
        args, kwargs = realize(operation.args), realize(operation.kwargs)
    except Untraceable as error:
        result = JAX_FALLBACKS[operation.name](operation) if operation.name in JAX_FALLBACKS else DECLINED
        if result is not DECLINED:
            return result
        raise Untraceable(f"`{operation.name}` has no form with static shapes: {error}") from None
    return operation.function(*args, **kwargs)


def allows_real_sizes() -> bool:
    """Return whether code may call `.item()` and `nonzero`: anywhere but under plain torch.compile and jax.

    Unlike `captures_sizes`, this also holds for code that runs eagerly, as it does after a graph break.
    """
    if torch.compiler.is_dynamo_compiling():
        return dynamo_captures_sizes()
    return not under_jax()


def map_proxies(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Proxy):
        return function(value)
    if isinstance(value, slice):
        return slice(*[map_proxies(function, bound) for bound in (value.start, value.stop, value.step)])
    if not holds_proxy(value):
        return value
    if isinstance(value, dict):
        items = {key: map_proxies(function, item) for key, item in value.items()}
        return items if type(value) is dict else type(value)(**items)
    mapped = [map_proxies(function, item) for item in value]
    return type(value)(*mapped) if hasattr(type(value), "_fields") else type(value)(mapped)


def proxies_in(value: Any, kind: Any = Proxy) -> list[Any]:
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, kind):
            found.append(item)
        elif not isinstance(item, (tuple, list, slice, dict)):
            continue
        elif isinstance(item, (tuple, list)):
            waiting.extend(item)
        elif isinstance(item, slice):
            waiting.extend((item.start, item.stop, item.step))
        else:
            waiting.extend(item.values())
    return found


def holds_proxy(value: Any, kind: Any = Proxy) -> bool:
    return len(proxies_in(value, kind)) > 0


def realize(value: Any) -> Any:
    """Replace each proxy in `value` with its real number or tensor, which only some tracers can capture."""
    return map_proxies(lambda item: item.real() if isinstance(item, Operand) else item.plain(), value)


def require(condition: Any, message: str) -> None:
    """Assert in the graph what the original operation checks. jax has no assertions."""
    if not isinstance(condition, torch.Tensor):
        if not condition:
            raise RuntimeError(message)
    elif not under_jax():
        torch._assert_async(condition.all() if condition.dim() else condition, message)


def _has_real_sizes_only(inputs: Any) -> bool:
    """Return whether `inputs` holds no proxy, and a tensor with an unbacked size, which is no capacity to pad to."""
    if not torch.compiler.is_compiling() or holds_proxy(inputs):
        return False
    return any([has_unbacked_size(tensor) for tensor in proxies_in(inputs, torch.Tensor)])


def _on_one_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Move the numbers among the arguments to the device of the first tensor."""
    tensors: list[Any] = [
        item for item in args if isinstance(item, torch.Tensor) or isinstance(item, Operand) and item.is_tensor
    ]
    if not tensors:
        return args, kwargs
    return map_proxies(lambda item: item.on_device(tensors[0].device), (args, kwargs))


def perform(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation through its handler, or on real values if that declines."""
    if name.startswith("__"):
        name = name[2:-2]
    out = kwargs.get("out")
    if isinstance(out, Operand) and out.is_tensor or isinstance(out, torch.Tensor) and _has_real_sizes_only(out):
        others = {key: value for key, value in kwargs.items() if key != "out"}
        return perform_method("copy_", out, perform(name, function, args, others))
    given = args
    if name != "getitem" and name != "setitem":
        args = tuple([item.operand() if isinstance(item, Operand) else item for item in args])
    operation = Operation(name, function, args, kwargs)
    handler = HANDLERS.get(name)
    found = proxies_in((args, kwargs))
    waiting = [item for item in found if isinstance(item, Deferred)]
    if waiting:
        handler = waiting[0].intercept
    elif name in _SELECTIONS and _has_real_sizes_only((args, kwargs)):
        handler = None
    elif handler is not None and any([item.is_on_accelerator() for item in found]):
        operation.args, operation.kwargs = _on_one_device(args, kwargs)
    result = DECLINED if handler is None or out is not None or not args else handler(operation)
    if result is not DECLINED:
        return result
    # Handlers take a list as a tensor, but the real function wants the list.
    pairs = zip(given, args, strict=True)
    operation.args = tuple([old if isinstance(old, Operand) and old.is_list else new for old, new in pairs])
    result = operation.run_for_real()
    if name.endswith("_") and args and isinstance(args[0], Operand):
        args[0].write_back()
    return result


def perform_method(name: str, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    return perform(name, lambda own, *rest, **named: getattr(own, name)(*rest, **named), (receiver, *args), kwargs)


class Operand(Proxy):
    """A proxy that takes part in operators and torch functions."""

    __array_ufunc__ = None  # NumPy then leaves `array + proxy` to the reflected operator.
    precedence = 0
    is_list = False
    is_tensor = False

    def real(self) -> Any:
        """Return the value that the original code holds."""
        return self.plain()

    def operand(self) -> Any:
        """Return this value in the form that handlers take."""
        return self

    def write_back(self) -> None:
        """Copy an in-place change to the tensor of which the original code holds a view."""

    def has_member(self, item: Any) -> Any:
        """Compute `item in self`."""
        return perform_method("item", perform_method("any", self.operand() == item))

    def as_sequence(self) -> Any:
        """Return what a loop over this value runs through."""
        return self

    def type_example(self) -> Any:
        """Return an object of the type that the original code holds."""
        return torch.empty(0)

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Apply an operator. Of the operands, the one with the highest precedence is asked."""
        return perform(name, function, operands, {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The f-string makes dynamo resolve the name of a method descriptor to a constant.
        return perform(f"{function.__name__}", function, tuple(args), kwargs or {})


class InPlaceOperators:
    """Routes `+=`, `-=`, `*=` and `/=` to `_updated`, which gets the name of the plain operator."""

    def _updated(self, name: str, other: Any) -> Any:
        raise NotImplementedError

    def __iadd__(self, other: Any) -> Any:
        return self._updated("add", other)

    def __isub__(self, other: Any) -> Any:
        return self._updated("sub", other)

    def __imul__(self, other: Any) -> Any:
        return self._updated("mul", other)

    def __itruediv__(self, other: Any) -> Any:
        return self._updated("truediv", other)


class Deferred(Operand):
    """A proxy that intercepts an operation before any handler sees it."""

    def intercept(self, operation: Operation) -> Any:
        raise NotImplementedError

    def chosen(self, taken: torch.Tensor, first: Any, second: Any) -> Any:
        """Compute `first if taken else second`, where this value is one of the two."""
        return DECLINED


def _operator_method(name: str, function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Operand, other: Any) -> Any:
        leader = other if isinstance(other, Operand) and other.precedence > self.precedence else self
        return leader.combine(name, function, (other, self) if reflected else (self, other))

    return method


def _unary_method(name: str) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda self: self.combine(name, function, (self,))


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BINARY_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()


def _define_operators() -> None:
    for name in (*COMPARISONS, *BINARY_OPERATORS):
        setattr(Operand, f"__{name}__", _operator_method(name, getattr(operator, f"__{name}__"), False))
    for name in BINARY_OPERATORS:
        setattr(Operand, f"__r{name}__", _operator_method(name, getattr(operator, f"__{name}__"), True))
    for name in ("neg", "pos", "abs", "invert"):
        setattr(Operand, f"__{name}__", _unary_method(name))


_define_operators()
