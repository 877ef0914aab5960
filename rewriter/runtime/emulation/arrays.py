"""NumPy arrays that hold tensor values, computed by torch under NumPy's rules for dtypes."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.constructors import device_in, stacked_numbers
from rewriter.runtime.emulation.dispatch import DECLINED, InPlaceOperators, Operand, perform, perform_method, realize
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.lists import RaggedList, is_ragged_sequence, row_entries
from rewriter.runtime.emulation.number import PYTHON_NUMBERS, Number, common_dtype, read_number, scalar_tensor
from rewriter.runtime.emulation.padded import Padded, assign_item, is_tensor_like, size_product
from rewriter.runtime.emulation.pointwise import overwritten

ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""NumPy's functions by name. Each takes a device and then NumPy's arguments, and gives tensors."""

_DTYPE_NAMES = {"float": "float64", "double": "float64", "int": "int64", "long": "int64", "bool_": "bool"}


class Array(Operand, InPlaceOperators):
    """An `ndarray`, or with no dimensions a NumPy scalar."""

    precedence = 3

    def __init__(self, values: Any) -> None:
        self.values = values

    def parts(self) -> tuple[Any, ...]:
        return (self.values,)

    def plain(self) -> Any:
        return self.values if isinstance(self.values, torch.Tensor) else self.values.plain()

    def real(self) -> Any:
        if under_jax():
            raise Untraceable("a NumPy array of tensor values is needed on the host")
        array = self.plain().cpu().numpy()
        return array[()] if self.values.dim() == 0 else array

    def operand(self) -> Any:
        return read_number(self.values) if self.values.dim() == 0 else self.values

    def as_test(self) -> Any:
        return self.values if isinstance(self.values, torch.Tensor) else self.values.as_test()

    def as_sequence(self) -> Any:
        if not is_ragged_sequence(self.values):
            return [Array(row) for row in self.values.unbind(0)]
        if self.values.members is not None and self.values.dim() == 1:
            return self.tolist()
        return RaggedList([Entry(row.present, Array(row.value)) for row in row_entries(self.values)])

    def type_example(self) -> Any:
        array = sys.modules["numpy"].zeros(1, str(self.values.dtype).removeprefix("torch."))
        return array if self.values.dim() else array[0]

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if any([is_tensor_like(operand) for operand in operands]):
            return perform(name, function, operands, {})
        return Array(array_arithmetic(name, function, operands, self.device))

    @property
    def device(self) -> Any:
        return self.values.device

    @property
    def shape(self) -> Any:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return self.values.dim()

    @property
    def size(self) -> Any:
        return size_product(self.shape)

    @property
    def dtype(self) -> ArrayType:
        return ArrayType(self.values.dtype)

    @property
    def T(self) -> Array:
        return Array(self.values.permute(list(range(self.ndim))[::-1]))

    def item(self) -> Any:
        return perform_method("item", self.values)

    def tolist(self) -> Any:
        return perform_method("tolist", self.values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("sort", "fill"):
            return lambda *args, **kwargs: self._store(array_call(name, (self, *args), kwargs))
        return lambda *args, **kwargs: self._method(name, args, kwargs)

    def _method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        packed = (args,) if name in ("reshape", "transpose") and len(args) > 1 else args
        result = array_call(name, (self, *packed), kwargs)
        return getattr(self.real(), name)(*realize(args), **realize(kwargs)) if result is DECLINED else result

    def _store(self, result: Array) -> None:
        overwritten(self.values, result.values.to(self.values.dtype))

    def _updated(self, name: str, other: Any) -> Any:
        result = self.combine(name, getattr(operator, name), (self, other))
        if self.ndim == 0:
            return result
        self._store(result)
        return self

    def __getitem__(self, key: Any) -> Array:
        values, parts = self.values, list(key if isinstance(key, tuple) else (key,))
        for place, part in enumerate(parts):
            if isinstance(part, slice) and isinstance(part.step, int) and part.step < 0:
                if part.start is not None or part.stop is not None or not all([_takes_one_axis(p) for p in parts[1:]]):
                    return Array(torch.as_tensor(self.real()[realize(key)].copy()))
                values = values.flip(place - len(parts) if parts[0] is Ellipsis else place)
                parts[place] = slice(None, None, -part.step)
        return Array(perform("getitem", operator.getitem, (values, self._key(parts)), {}))

    def _key(self, parts: list[Any]) -> tuple[Any, ...]:
        parts = [array_values(part, self.device) if is_array(part) else part for part in parts]
        if any([is_tensor_like(part) and part.dim() > 0 for part in parts]) and _has_separated_indices(parts):
            # Beside an index array NumPy takes an integer as one too, which can move the resulting axis.
            parts = [scalar_tensor(p, self.device).reshape(1) if isinstance(p, (int, Number)) else p for p in parts]
        return tuple(parts)

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = self._key(list(key if isinstance(key, tuple) else (key,)))
        value = array_values(value, self.device).to(self.values.dtype)
        perform("setitem", assign_item, (self.values, parts, value), {})

    def __iter__(self) -> Any:
        return iter(self.as_sequence())

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return bool(self.as_test())

    def __index__(self) -> int:
        return self.plain().__index__()

    def __float__(self) -> float:
        return float(self.real())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].asarray(self.real(), dtype)


class ArrayType:
    """The `dtype` of an `Array`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        return self.dtype == torch_dtype(other)


def _takes_one_axis(part: Any) -> bool:
    return isinstance(part, (slice, int))


def _has_separated_indices(parts: list[Any]) -> bool:
    places = [place for place, part in enumerate(parts) if is_tensor_like(part) or isinstance(part, (int, Number))]
    return places[-1] - places[0] != len(places) - 1


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, Array) or numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, ArrayType):
        return dtype.dtype
    if isinstance(dtype, str):
        name = dtype
    else:
        name = dtype.name if isinstance(dtype, sys.modules["numpy"].dtype) else f"{dtype.__name__}"
    return getattr(torch, _DTYPE_NAMES.get(name, name))


def array_values(value: Any, device: Any) -> Any:
    """Return the contents of `np.asarray(value)` as a tensor."""
    if isinstance(value, Array):
        return value.values
    if is_array(value):
        return torch.as_tensor(value).to(device)
    if isinstance(value, (list, tuple, range)):
        return stacked_numbers([array_values(item, device) for item in value], device)
    values = stacked_numbers(value, device)
    return values.detach() if isinstance(value, (torch.Tensor, Padded)) else values


def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    if first.is_floating_point != second.is_floating_point:
        whole = second if first.is_floating_point else first
        needed = {1: torch.float16, 2: torch.float32}.get(whole.itemsize, torch.float64)
        return common_dtype(first if first.is_floating_point else second, needed)
    return common_dtype(first, second)


def in_common_dtype(operands: Any, device: Any) -> list[Any]:
    """Convert the operands to tensors of one dtype. A Python number adopts the dtype of an array of its kind."""
    values = [array_values(operand, device) for operand in operands]
    weak = [not is_array(operand) and isinstance(operand, (Number, *PYTHON_NUMBERS)) for operand in operands]
    dtype = torch.bool
    for value, is_weak in zip(values, weak, strict=True):
        dtype = dtype if is_weak else _promoted(dtype, value.dtype)
    for value, is_weak in zip(values, weak, strict=True):
        if is_weak and not dtype.is_floating_point and (dtype == torch.bool or value.dtype.is_floating_point):
            dtype = value.dtype
    return [value.to(dtype) for value in values]


def as_floating(values: Any) -> Any:
    return values if values.dtype.is_floating_point else values.to(torch.float64)


def array_arithmetic(name: str, function: Callable[..., Any], operands: Any, device: Any) -> Any:
    values = in_common_dtype(operands, device)
    if name == "truediv":
        values = [as_floating(value) for value in values]
    elif name in ("floordiv", "mod") and not values[1].dtype.is_floating_point:
        zero = values[1] == 0  # NumPy gives zero, where torch raises.
        return function(values[0], values[1] + zero) * (values[1] != 0)
    elif name == "invert" and isinstance(values[0], Padded):
        return values[0].bitwise_not()
    return function(*values)


def array_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = ARRAY_FUNCTIONS.get(name)
    if function is None or "out" in kwargs or "where" in kwargs:
        return DECLINED
    result = function(device_in([*args, *kwargs.values()]), *args, **kwargs)
    if isinstance(result, (tuple, list)):
        return tuple([Array(item) for item in result])
    return Array(result) if is_tensor_like(result) else result
