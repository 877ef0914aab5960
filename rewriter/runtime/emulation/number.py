"""A Python number whose value lives in the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import higher_dtype, is_exporting
from rewriter.runtime.core.tracers import is_abstract, under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import (
    COMPARISONS,
    DECLINED,
    Deferred,
    Operand,
    Operation,
    allows_real_sizes,
    map_proxies,
    perform,
    proxies_in,
    require,
)

PYTHON_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)
_TYPES = (bool, int, float)
"""In the order of promotion. The *category* of a number or a tensor is the place of its type here."""
_BITWISE = ("and", "or", "xor")
# The type of a number takes part in choosing the dtype of these results.
_PROMOTED_BY_NUMBERS = """add radd sub rsub subtract mul rmul multiply pow rpow floordiv rfloordiv floor_divide mod
    rmod remainder fmod and or xor bitwise_and bitwise_or bitwise_xor clamp clip clamp_min clamp_max where full
    arange""".split()


class Number(Operand):
    """Wraps a 0-d bool, int64 or float64 tensor, and computes as a Python `bool`, `int` or `float` does.

    Two optional facts let sizes stay static. `bound` says that the value lies in `0..bound`. `line` is
    `(tensor, scale, offset)` with value `tensor * scale + offset`, which shows that `n + 4` is 4 more than `n`.
    """

    def __init__(self, tensor: torch.Tensor, bound: Any = None, line: Any = None) -> None:
        self.precise = tensor
        is_narrowed = under_jax() and tensor.dtype == torch.float64 and not sys.modules["jax"].config.jax_enable_x64
        self.tensor = tensor.to(torch.float32) if is_narrowed else tensor
        self.bound = bound
        self.line = (tensor, 1, 0) if line is None else line

    def parts(self) -> tuple[Any, ...]:
        return (self.tensor,)

    def plain(self) -> torch.Tensor:
        return self.tensor

    def real(self) -> Any:
        if under_jax() and is_abstract(self.tensor):
            raise Untraceable("a number read from a tensor is needed in Python")
        return self.precise.item()

    def is_on_accelerator(self) -> bool:
        return self.tensor.device.type != "cpu" and not under_jax()

    def on_device(self, device: Any) -> Any:
        tensor = moved(self.precise, device)
        return self if tensor is self.precise else Number(tensor, self.bound, self.line)

    def types(self) -> tuple[type, ...]:
        """Return the types that the original code can hold here."""
        return (_TYPES[_category_of(self.tensor)],)

    def is_float(self) -> bool:
        return self.tensor.dtype.is_floating_point

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        for operand in operands:
            if isinstance(operand, torch.Tensor):
                return perform(name, function, operands, {})
            if operand is None or isinstance(operand, str):
                if name == "eq" or name == "ne":
                    return name == "ne"
            if not isinstance(operand, (Number, *PYTHON_NUMBERS)):
                return function(*[item.real() if isinstance(item, Number) else item for item in operands])
        result = _python_arithmetic(name, function, operands, self.tensor.device)
        if (mixed := _mixed_result(result, name, operands)) is not None:
            return mixed
        if result.dtype.is_floating_point or name not in ("add", "sub", "mul"):
            return Number(result)
        return _with_bound_and_line(result, name, operands[0], operands[1])

    def bit_length(self) -> Number:
        powers = torch.full_like(self.tensor, 2) ** torch.arange(31 if under_jax() else 63, device=self.tensor.device)
        return Number((self.tensor.abs() >= powers).sum(), 63)

    def is_integer(self) -> Any:
        return Number(self.tensor == self.tensor.floor()) if self.is_float() else True

    # After a graph break, code that runs eagerly can meet a Number. There these give the real value.
    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return self.tensor.__index__()

    def __int__(self) -> int:
        return int(self.real())

    def __float__(self) -> float:
        return float(self.real())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.real(), digits)

    def __hash__(self) -> int:
        return hash(self.real())

    def __format__(self, specification: str) -> str:
        return format(self.real(), specification)

    def __str__(self) -> str:
        return str(self.real())


class MixedNumber(Number, Deferred):
    """A number whose type tensor values decide, such as `2 if test else 0.5`. It is held in the widest of its types.

    `category` is a 0-d tensor that holds its category, and `lowest` the least that this can be.
    """

    def __init__(self, tensor: torch.Tensor, category: torch.Tensor, lowest: int) -> None:
        super().__init__(tensor)
        self.category = category
        self.lowest = lowest

    def parts(self) -> tuple[Any, ...]:
        return (self.tensor, self.category, self.lowest)

    def types(self) -> tuple[type, ...]:
        return _TYPES[self.lowest : _category_of(self.tensor) + 1]

    def real(self) -> Any:
        if is_abstract(self.tensor) and allows_real_sizes():
            names = " or ".join([kind.__name__ for kind in self.types()])
            raise Untraceable(f"tensor values decide whether a number is {names}, and its type has an effect")
        value = super().real()
        return value if self.category == 2 else int(value) if self.category == 1 else bool(value)

    def intercept(self, operation: Operation) -> Any:
        operands = (operation.args, operation.kwargs)
        is_promoting = operation.name in _PROMOTED_BY_NUMBERS or operation.kwargs.get("rounding_mode") is not None
        if is_promoting and operation.kwargs.get("dtype") is None and has_data_dependent_dtype(operands):
            return DECLINED
        args, kwargs = map_proxies(at_widest, operands)
        return perform(operation.name, operation.function, args, kwargs)


def at_widest(value: Any) -> Any:
    """Convert a `MixedNumber` to a `Number` of its widest type, and return anything else as it is."""
    return Number(value.precise) if isinstance(value, MixedNumber) else value


def _category_of(value: Any) -> int:
    """Return the category of a number or a tensor, or the highest that it can have."""
    if isinstance(value, PYTHON_NUMBERS):
        return 0 if isinstance(value, bool) else 2 if is_fractional(value) else 1
    dtype = value.tensor.dtype if isinstance(value, Number) else value.dtype
    return 0 if dtype == torch.bool else 2 if dtype.is_floating_point or dtype.is_complex else 1


def _lowest_category(value: Any) -> int:
    return value.lowest if isinstance(value, MixedNumber) else _category_of(value)


def _traced_category(number: Any, device: Any) -> torch.Tensor:
    return number.category if isinstance(number, MixedNumber) else scalar_tensor(_category_of(number), device)


def has_data_dependent_dtype(operands: Any) -> bool:
    """Return whether tensor values decide the dtype that the numbers and tensors in `operands` promote to."""
    mixed = proxies_in(operands, MixedNumber)
    if not mixed:
        return False
    found = proxies_in(operands, (Operand, torch.Tensor, float))
    typed = [item for item in found if isinstance(item, (Number, float)) or hasattr(item, "dim")]
    return max([_lowest_category(item) for item in typed]) < max([_category_of(item) for item in mixed])


def one_of(value: torch.Tensor, numbers: Any, choose: Callable[..., torch.Tensor], bound: Any = None) -> Number:
    """Wrap `value`, which is what `choose` takes from `numbers` when it is given them as tensors."""
    lowest = min([_lowest_category(number) for number in numbers])
    if lowest == _category_of(value):
        return Number(value, bound)
    return MixedNumber(value, choose(*[_traced_category(number, value.device) for number in numbers]), lowest)


def _mixed_result(result: torch.Tensor, name: str, operands: tuple[Any, ...]) -> MixedNumber | None:
    """Wrap the result of an operator, if tensor values decide its type."""
    if name in COMPARISONS or name == "truediv":
        return None
    lowest = max([0 if name in _BITWISE else 1, *[_lowest_category(operand) for operand in operands]])
    if name == "pow" and not isinstance(operands[1], Number) and operands[1] < 0 or lowest == _category_of(result):
        return None
    categories = [_traced_category(operand, result.device) for operand in operands]
    if name == "pow":
        categories.append((scalar_tensor(operands[1], result.device) < 0).to(torch.int64) * 2)
    return MixedNumber(result, torch.stack(categories).max().clamp(min=lowest), lowest)


def moved(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    """Move `tensor` to `device`. A Python number belongs to no device, so its proxy goes where it is needed."""
    stays = device is None or tensor.device == torch.device(device) or under_jax()
    return tensor if stays else tensor.to(device)


def scalar_tensor(value: Any, device: Any) -> torch.Tensor:
    """Convert a Python number or a `Number` to a 0-d tensor, with no loss of precision."""
    if isinstance(value, Number):
        return moved(value.tensor, device)
    if isinstance(value, (float, torch.SymFloat)):
        if is_exporting() and isinstance(value, float) and 1e-20 < abs(value) < 1e30:
            pieces = [torch.full((), piece, dtype=torch.float64, device=device) for piece in _float32_pieces(value)]
            return sum(pieces[1:], pieces[0])
        return torch.full((), value, dtype=torch.float64, device=device)
    return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else torch.int64, device=device)


def _float32_pieces(value: float) -> list[float]:
    """Split `value` into summands that float32 holds exactly: ONNX export rounds every scalar to float32."""
    pieces = []
    while value != 0:
        scaled = value * (2**29 + 1)
        pieces.append(scaled - (scaled - value))
        value -= pieces[-1]
    return pieces


def common_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Compute `torch.promote_types`, which torchax takes for an operation that it lacks."""
    return higher_dtype(first, second) if under_jax() else torch.promote_types(first, second)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Convert the values to what Python would hold: bool, int64 or float64, and outside autograd."""
    if tensor.dtype.is_complex:
        raise Untraceable("a complex number is read from a tensor")
    if tensor.dtype.is_floating_point:
        return tensor.detach().to(torch.float64)
    return tensor.clone() if tensor.dtype == torch.bool else tensor.to(torch.int64, copy=True)


def read_number(tensor: torch.Tensor) -> Number:
    """Compute `tensor.item()`."""
    return Number(widened(tensor.reshape(())))


def distance(start: Any, stop: Any) -> Any:
    """Return `stop - start` if that does not depend on data, else `None`."""
    if not isinstance(start, Number) or not isinstance(stop, Number):
        return None if isinstance(start, Number) or isinstance(stop, Number) else stop - start
    if start.line[0] is stop.line[0] and start.line[1] == stop.line[1]:
        return stop.line[2] - start.line[2]
    return None


def in_doubles(function: Callable[..., Any], operands: Any, device: Any) -> Any:
    """Apply `function` to numbers as float64 tensors, even under jax: `int(100 * 0.29)` differs in float32."""

    def run() -> Any:
        tensors = [item.precise if isinstance(item, Number) else scalar_tensor(item, device) for item in operands]
        return function(*[tensor.to(torch.float64) for tensor in tensors])

    if not under_jax():
        return run()
    with sys.modules["jax"].enable_x64(True):
        return run()


def is_fractional(number: Any) -> bool:
    return number.is_float() if isinstance(number, Number) else isinstance(number, (float, torch.SymFloat))


def _python_arithmetic(name: str, function: Callable[..., Any], operands: tuple[Any, ...], device: Any) -> Any:
    floating = name == "truediv" or any([is_fractional(operand) for operand in operands])
    if name == "pow" and not floating:
        # A negative exponent makes the result a float, so it is one unless the sign is known.
        floating = operands[1].bound is None if isinstance(operands[1], Number) else operands[1] < 0

    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        if name == "truediv" and under_jax():
            # XLA multiplies by the reciprocal of a constant or broadcast divisor, which makes `int(49 / 49)` zero.
            tensors = (tensors[0], torch.where(tensors[0] != tensors[0], tensors[0], tensors[1]))
        if name in ("truediv", "floordiv", "mod") and (isinstance(operands[1], Number) or operands[1] == 0):
            require(tensors[1] != 0, "division by zero")
            return function(tensors[0], torch.where(tensors[1] == 0, torch.ones_like(tensors[1]), tensors[1]))
        if name == "lshift" or name == "rshift":
            power = torch.full_like(tensors[1], 2) ** tensors[1]
            return tensors[0] * power if name == "lshift" else tensors[0] // power
        return tensors[0] if name == "pos" else function(*tensors)

    if floating:
        return in_doubles(compute, operands, device)
    tensors = [scalar_tensor(operand, device) for operand in operands]
    if name in _BITWISE and tensors[0].dtype == torch.bool and tensors[1].dtype == torch.bool:
        return function(*tensors)
    return compute(*[tensor.to(torch.int64) for tensor in tensors])


def bound_of(number: Any) -> Any:
    """Return `n` such that a Python number or a `Number` lies in `0..n`, or `None` if none is known."""
    if isinstance(number, Number):
        return number.bound
    return number if number >= 0 else None


def _with_bound_and_line(result: torch.Tensor, name: str, left: Any, right: Any) -> Number:
    bounds = [bound_of(left), bound_of(right)]
    bound = None
    if name != "sub" and bounds[0] is not None and bounds[1] is not None:
        bound = bounds[0] + bounds[1] if name == "add" else bounds[0] * bounds[1]
    if isinstance(left, Number) and isinstance(right, Number):
        return Number(result, bound)
    number, constant = (left, right) if isinstance(left, Number) else (right, left)
    anchor, scale, offset = number.line
    if name == "mul":
        return Number(result, bound, (anchor, scale * constant, offset * constant))
    if name == "add":
        return Number(result, bound, (anchor, scale, offset + constant))
    line = (anchor, scale, offset - constant) if number is left else (anchor, -scale, constant - offset)
    return Number(result, None, line)


def weakly_typed(value: Any, beside: torch.Tensor) -> torch.Tensor:
    """Convert a Python number or a `Number` to a tensor that promotes against `beside` as the number would."""
    tensor = scalar_tensor(value, beside.device)
    if beside.dtype.is_floating_point or beside.dtype.is_complex:
        # Half-precision kernels take a scalar in float32, and a 0-d tensor does not promote a larger one.
        keep_digits = beside.dtype in (torch.float16, torch.bfloat16) and beside.dim() > 0 and not under_jax()
        return tensor.to(torch.float32 if keep_digits else beside.dtype)
    if tensor.dtype.is_floating_point:
        return tensor.to(torch.get_default_dtype())
    return tensor if beside.dtype == torch.bool or beside.dim() > 0 else tensor.to(beside.dtype)
