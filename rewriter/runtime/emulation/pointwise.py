"""Operations that treat every element alone."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, perform_method
from rewriter.runtime.emulation.number import PYTHON_NUMBERS, Number, common_dtype, scalar_tensor, weakly_typed
from rewriter.runtime.emulation.padded import (
    Padded,
    broadcast_data,
    conformed,
    data_of,
    is_tensor_like,
    padded,
    rewrapped,
    validity,
)

# Every operand of these may be a tensor in place of a number.
_ARITHMETIC = """add sub subtract mul multiply radd rsub rmul eq ne lt le gt ge greater greater_equal less less_equal
    not_equal and or xor bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor lshift rshift maximum
    minimum fmax fmin clamp clip clamp_min clamp_max where masked_fill lerp copysign""".split()
# Zero is outside the domain of these, so the pads are given ones.
_DIVISIONS = """div divide true_divide truediv rdiv rtruediv floordiv rfloordiv floor_divide mod rmod remainder fmod
    pow rpow atan2 xlogy hypot logaddexp addcdiv""".split()
_UNARY = """abs absolute neg negative pos sign sgn invert bitwise_not logical_not exp exp2 expm1 log log2 log10 log1p
    sqrt rsqrt square reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv logit
    sigmoid floor ceil round trunc frac isnan isinf isfinite isneginf isposinf isclose nan_to_num relu relu6 gelu silu
    mish elu selu celu leaky_relu softplus softsign hardtanh hardswish hardsigmoid log_sigmoid logsigmoid threshold
    addcmul""".split()
CASTS = "to type float double half bfloat16 long int short bool byte cpu cuda clone detach contiguous".split()
_BOUNDS = ("clamp", "clip")
_SETTINGS = ("alpha", "rounding_mode", "out")


def _pointwise(operation: Operation) -> Any:
    """Handle an elementwise operation: broadcast the data, run it, and zero the pads again."""
    args, kwargs = list(operation.args), dict(operation.kwargs)
    if not holds_proxy((args, kwargs)):
        return DECLINED
    if kwargs.get("inplace") is True:
        return args[0].overwrite(
            _pointwise(Operation(operation.name, operation.function, operation.args, {**kwargs, "inplace": False}))
        )
    if isinstance(kwargs.get("alpha"), Number) and len(args) == 2:
        args[1] = args[1] * kwargs.pop("alpha")
    keys = [key for key in kwargs if key not in _SETTINGS]
    operands = args + [kwargs[key] for key in keys]
    name = operation.name[:-1] if operation.name.endswith("_") else operation.name
    if holds_proxy(operands, Number):
        if name in _UNARY:
            return DECLINED
        operands = _with_weak_numbers(name, operands)
    places = [index for index, operand in enumerate(operands) if is_tensor_like(operand)]
    datas, counts = broadcast_data([operands[index] for index in places])
    for index, data in zip(places, datas, strict=True):
        if name in _DIVISIONS and isinstance(operands[index], Padded):
            own = counts[len(counts) - data.dim() :]
            mask = validity(
                data, [n if mine is not None else None for n, mine in zip(own, operands[index].counts, strict=True)]
            )
            data = data if mask is None else torch.where(mask, data, torch.ones_like(data))
        operands[index] = data
    kwargs.update(dict(zip(keys, operands[len(args) :], strict=True)))
    return padded(operation.function(*operands[: len(args)], **kwargs), counts)


def _with_weak_numbers(name: str, operands: list[Any]) -> list[Any]:
    tensors = [data_of(operand) for operand in operands[1 if name == "where" else 0 :] if is_tensor_like(operand)]
    if name == "where" and not tensors:
        # Two Python numbers give the default dtype, or int64.
        device = operands[0].device
        numbers = [scalar_tensor(operand, device) for operand in operands[1:]]
        dtype = common_dtype(numbers[0].dtype, numbers[1].dtype)
        return [operands[0], *[n.to(torch.get_default_dtype() if dtype.is_floating_point else dtype) for n in numbers]]
    # clamp takes two numbers or two tensors, and never one of each.
    kinds = (Number, *PYTHON_NUMBERS) if name in _BOUNDS else Number
    weak = [weakly_typed(operand, tensors[0]) if isinstance(operand, kinds) else operand for operand in operands]
    if name == "masked_fill":
        weak[-1] = weak[-1].to(tensors[0].dtype)
    elif name in ("where", "lerp", *_BOUNDS) and tensors[0].dtype.is_floating_point:
        weak = [new if new is old else new.to(tensors[0].dtype) for new, old in zip(weak, operands, strict=True)]
    return weak


def _in_place(operation: Operation) -> Any:
    target = operation.args[0]
    if not holds_proxy((operation.args, operation.kwargs), Padded):
        return _pointwise(operation)
    # The copy keeps autograd from saving a tensor that is then overwritten.
    name = operation.name[:-1]
    result = perform_method(name, perform_method("clone", target), *operation.args[1:], **operation.kwargs)
    return overwritten(target, result)


def overwritten(target: Any, value: Any) -> Any:
    return target.overwrite(value) if isinstance(target, Padded) else target.copy_(conformed(value, target))


def _fill(operation: Operation) -> Any:
    """Handle `fill_`, `zero_` and `copy_`."""
    target, value = operation.args[0], operation.argument(1, "value", 0)
    if not holds_proxy((target, value)):
        return DECLINED
    return overwritten(
        target, value if is_tensor_like(value) else scalar_tensor(value, target.device).to(target.dtype)
    )


def _cast(operation: Operation) -> Any:
    source = operation.args[0]
    places = [item for item in (*operation.args, *operation.kwargs.values()) if isinstance(item, str)]
    if under_jax() and (operation.name == "cpu" or places == ["cpu"]):
        dtypes = [item for item in (*operation.args, *operation.kwargs.values()) if isinstance(item, torch.dtype)]
        return perform_method("to", source, dtypes[0]) if dtypes else source  # A traced value has no copy on the host.
    rest = [data_of(argument) for argument in operation.args[1:]]
    if not isinstance(source, Padded):
        return operation.run(source, *rest) if is_tensor_like(source) else DECLINED
    data = operation.run(source.data, *rest)
    if not isinstance(data, torch.Tensor):
        return data
    if data is source.data:
        return source
    return Padded(data, source.counts, () if operation.name == "detach" and source.origin is not None else None)


def _type_as(operation: Operation) -> Any:
    if not holds_proxy(operation.args):
        return DECLINED
    return perform_method("to", operation.args[0], operation.args[1].dtype)


def _like(operation: Operation) -> Any:
    """Handle `zeros_like` and similar calls. Not the random ones: at the capacity they would draw other numbers."""
    source, fill = operation.args[0], operation.argument(1, "fill_value")
    if isinstance(fill, Number):
        kwargs = {key: value for key, value in operation.kwargs.items() if key != "fill_value"}
        return overwritten(_zeros_like(source, kwargs), fill.tensor)
    return padded(operation.run(source.data), source.counts) if isinstance(source, Padded) else DECLINED


def _zeros_like(source: Any, kwargs: dict[str, Any]) -> Any:
    zeros = torch.zeros_like(data_of(source), **kwargs)
    return rewrapped(zeros, source.counts) if isinstance(source, Padded) else zeros


def _dropout(operation: Operation) -> Any:
    idle = (
        not operation.argument(2, "training", operation.kwargs.get("train", True)) or operation.argument(1, "p") == 0
    )
    return operation.args[0] if idle is True else DECLINED


def _against_table(operation: Operation) -> Any:
    """Handle `bucketize` and `isin`, of ragged values against a static table."""
    source = operation.args[0]
    if not isinstance(source, Padded) or holds_proxy((operation.args[1:], operation.kwargs)):
        return DECLINED
    return padded(operation.run(source.data), source.counts)


ELEMENTWISE = _ARITHMETIC + _DIVISIONS + _UNARY
POINTWISE_HANDLERS = {
    **dict.fromkeys(ELEMENTWISE, _pointwise),
    **dict.fromkeys([f"{name}_" for name in ELEMENTWISE], _in_place),
    **dict.fromkeys(("fill_", "zero_", "copy_"), _fill),
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like"), _like),
    **dict.fromkeys(("bucketize", "isin"), _against_table),
    "type_as": _type_as,
    "dropout": _dropout,
}
