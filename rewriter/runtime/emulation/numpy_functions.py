"""NumPy's functions in terms of torch's. Each entry takes a device, and then NumPy's own arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.onnx_operations import under_onnx
from rewriter.runtime.emulation.arrays import array_arithmetic, array_values, as_floating, in_common_dtype, torch_dtype
from rewriter.runtime.emulation.compaction import raveled
from rewriter.runtime.emulation.dispatch import DECLINED, perform, perform_method
from rewriter.runtime.emulation.indexing import along_axis, as_size, subscripted
from rewriter.runtime.emulation.number import scalar_tensor
from rewriter.runtime.emulation.onnx_doubles import ONNX_DOUBLES
from rewriter.runtime.emulation.ordering import sorted_along
from rewriter.runtime.emulation.padded import counts_of, data_of, is_tensor_like, padded

ArrayFunction = Callable[..., Any]


def _torch_call(name: str, *args: Any, **kwargs: Any) -> Any:
    return perform(name, getattr(torch, name), args, kwargs)


def _unary(name: str, floating: bool = False, whole_is_fixed: bool = False) -> ArrayFunction:
    def run(device: Any, a: Any) -> Any:
        values = array_values(a, device)
        if whole_is_fixed and not values.dtype.is_floating_point:
            return values
        values = as_floating(values) if floating else values
        if name in ONNX_DOUBLES and values.dtype == torch.float64 and under_onnx():
            return padded(ONNX_DOUBLES[name](data_of(values)), counts_of(values))
        return perform_method(name, values)

    return run


def _operator(name: str) -> ArrayFunction:
    function = getattr(operator, f"__{name}__")
    return lambda device, *operands: array_arithmetic(name, function, operands, device)


def _binary(name: str) -> ArrayFunction:
    return lambda device, a, b: _torch_call(name, *in_common_dtype((a, b), device))


def _reduction(name: str, floating: bool = False) -> ArrayFunction:
    def run(device: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, ddof: int = 0) -> Any:
        values = array_values(a, device)
        if dtype is not None:
            values = values.to(torch_dtype(dtype))
        elif floating:
            values = as_floating(values)
        if values.dtype == torch.bool and name not in ("any", "all", "amax", "amin"):
            values = values.to(torch.int64)
        options = {"correction": ddof} if name in ("var", "std") else {}
        if axis is not None:
            return perform_method(name, values, dim=axis, keepdim=keepdims, **options)
        result = perform_method(name, raveled(values), dim=0, **options)
        return result.reshape([1] * values.dim()) if keepdims else result

    return run


def _flat_or_axis(a: Any, axis: Any, device: Any) -> tuple[Any, int]:
    values = array_values(a, device)
    return (raveled(values), 0) if axis is None else (values, axis)


def _scan(name: str) -> ArrayFunction:
    def run(device: Any, a: Any, axis: Any = None, dtype: Any = None) -> Any:
        values, axis = _flat_or_axis(a, axis, device)
        natural = values.dtype if values.dtype.is_floating_point else torch.int64
        return perform_method(name, values.to(natural if dtype is None else torch_dtype(dtype)), axis)

    return run


def _asarray(device: Any, a: Any, dtype: Any = None, copy: Any = None) -> Any:
    values = array_values(a, device)
    values = values if dtype is None else values.to(torch_dtype(dtype))
    return values.clone() if copy else values


def _where(device: Any, condition: Any, *choices: Any) -> Any:
    flags = array_values(condition, device) != 0
    return _torch_call("where", flags, *in_common_dtype(choices, device))


def _clip(device: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (("maximum", a_min if min is None else min), ("minimum", a_max if max is None else max))
    values = array_values(a, device)
    for name, bound in bounds:
        values = values if bound is None else _torch_call(name, *in_common_dtype((values, bound), device))
    return values


def _rank_among(device: Any, table: Any, a: Any, right: bool) -> Any:
    edges, values = in_common_dtype((table, array_values(a, device)), device)
    beyond = values[..., None] < edges if right else values[..., None] <= edges
    return (beyond == 0).sum(-1)


def _digitize(device: Any, x: Any, bins: Any, right: bool = False) -> Any:
    edges = array_values(bins, device)
    rising = _rank_among(device, edges, x, not right)
    return _torch_call("where", edges[0] <= edges[-1], rising, edges.shape[0] - rising)


def _interpolated(device: Any, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points, knots, heights = [array_values(item, device).to(torch.float64) for item in (x, xp, fp)]
    upper = _rank_among(device, knots, points, True).clamp(1, knots.shape[0] - 1)
    x0, x1, y0, y1 = [subscripted(table, index) for table in (knots, heights) for index in (upper - 1, upper)]
    inner = (y1 - y0) / (x1 - x0) * (points - x0) + y0
    ends = [heights[0] if left is None else left, heights[-1] if right is None else right]
    inner = _torch_call("where", points == knots[-1], heights[-1], inner)
    inner = _torch_call("where", points < knots[0], array_values(ends[0], device).to(inner.dtype), inner)
    return _torch_call("where", points > knots[-1], array_values(ends[1], device).to(inner.dtype), inner)


def _quantile(device: Any, a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    values, along = _flat_or_axis(a, axis, device)
    share = array_values(q, device).to(torch.float64)
    if not isinstance(along, int) or share.dim() > 0 and values.dim() > 1 or keepdims and axis is None:
        return DECLINED
    ordered = sorted_along(as_floating(values), along).values
    place = share * (scalar_tensor(values.shape[along], device) - 1)
    low, high = [along_axis(ordered, along, index.to(torch.int64)) for index in (place.floor(), place.ceil())]
    result = low + (high - low) * (place - place.floor()).to(low.dtype)
    result = _torch_call("where", ordered.isnan().any(along), float("nan"), result)
    return result.unsqueeze(along) if keepdims else result


def _unique(device: Any, a: Any, *, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _torch_call("unique", array_values(a, device), return_inverse=return_inverse, return_counts=return_counts)


def _bincount(device: Any, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    weights = None if weights is None else array_values(weights, device).to(torch.float64)
    return _torch_call("bincount", array_values(x, device), weights, minlength)


def _sort(part: int) -> ArrayFunction:
    return lambda device, a, axis=-1, kind=None, stable=None: sorted_along(*_flat_or_axis(a, axis, device))[part]


def _join(name: str) -> ArrayFunction:
    return lambda device, arrays, axis=0: _torch_call(
        name, in_common_dtype([array_values(a, device) for a in arrays], device), axis
    )


def _like(fill: Any) -> ArrayFunction:
    def run(device: Any, a: Any, *given: Any, dtype: Any = None) -> Any:
        values = array_values(a, device)
        value, rest = (given[0], given[1:]) if fill is None else (fill, given)
        dtype = rest[0] if rest else dtype
        value = array_values(value, device).to(values.dtype if dtype is None else torch_dtype(dtype))
        return padded(value.expand(data_of(values).shape).clone(), counts_of(values))

    return run


def _round(device: Any, a: Any, decimals: int = 0) -> Any:
    values = array_values(a, device)
    if not values.dtype.is_floating_point:
        return values if decimals >= 0 else DECLINED
    return values.round() if decimals == 0 else (values * 10.0**decimals).round() / 10.0**decimals


def _diff(device: Any, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    values = array_values(a, device)
    edge = [1 if other == axis % values.dim() else size for other, size in enumerate(values.shape)]
    pieces = in_common_dtype([piece for piece in (prepend, values, append) if piece is not None], device)
    values = _torch_call("cat", [piece if piece.dim() else piece.expand(edge) for piece in pieces], axis)
    for _ in range(n):
        later, earlier = along_axis(values, axis, slice(1, None)), along_axis(values, axis, slice(None, -1))
        values = later != earlier if values.dtype == torch.bool else later - earlier
    return values


def _norm(device: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    values = as_floating(array_values(x, device))
    if ord is not None and not (isinstance(axis, int) or values.dim() == 1):
        return DECLINED
    return torch.linalg.vector_norm(values, 2 if ord is None else ord, axis, keepdims)


def _method(name: str) -> ArrayFunction:
    return lambda device, a, *args, **kwargs: perform_method(name, array_values(a, device), *args, **kwargs)


def _flip(device: Any, m: Any, axis: Any = None) -> Any:
    values = array_values(m, device)
    return values.flip(list(range(values.dim())) if axis is None else axis if isinstance(axis, tuple) else [axis])


def _transpose(device: Any, a: Any, axes: Any = None) -> Any:
    values = array_values(a, device)
    return values.permute(list(range(values.dim()))[::-1] if axes is None else axes)


def _dot(device: Any, a: Any, b: Any) -> Any:
    left, right = in_common_dtype((a, b), device)
    return _torch_call("matmul", left, right) if 0 < left.dim() and 0 < right.dim() <= 2 else DECLINED


def _arange(device: Any, *bounds: Any) -> Any:
    result = _torch_call("arange", *[as_size(bound) for bound in bounds], device=device)
    return result if is_tensor_like(result) and not result.dtype.is_floating_point else DECLINED


def _caster(name: str) -> ArrayFunction:
    return lambda device, a: _asarray(device, a, name)


_FLOATING = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh".split()
_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"remainder": "mod", "power": "pow", "matmul": "matmul", "negative": "neg", "invert": "invert"},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
NUMPY_FUNCTIONS: dict[str, ArrayFunction] = {
    **{name: _unary(name, floating=True) for name in _FLOATING},
    **{f"arc{name}": _unary(f"a{name}", floating=True) for name in ("sin", "cos", "tan")},
    **{name: _unary(name) for name in "absolute sign square isnan isinf isfinite logical_not".split()},
    **{name: _unary(name, whole_is_fixed=True) for name in ("floor", "ceil", "trunc")},
    **{name: _operator(operator_name) for name, operator_name in _OPERATORS.items()},
    **{name: _binary(name) for name in "maximum minimum logical_and logical_or logical_xor".split()},
    **{name: _reduction(name) for name in "sum prod any all amax amin argmax argmin".split()},
    **{name: _reduction(name, floating=True) for name in ("mean", "var", "std")},
    **{name: _caster(name) for name in ("float16", "float32", "float64", "int32", "int64")},
    **dict.fromkeys(("asarray", "ascontiguousarray"), _asarray),
    **dict.fromkeys(("round", "around", "rint"), _round),
    **dict.fromkeys(("ravel", "flatten"), lambda device, a: raveled(array_values(a, device)).clone()),
    "array": lambda device, a, dtype=None, copy=True: _asarray(device, a, dtype, copy),
    "astype": lambda device, a, dtype, copy=True: _asarray(device, a, dtype, copy),
    "copy": lambda device, a: _asarray(device, a, None, True),
    "fabs": _unary("abs", floating=True),
    "max": _reduction("amax"),
    "min": _reduction("amin"),
    "count_nonzero": lambda device, a, axis=None: _reduction("sum")(device, array_values(a, device) != 0, axis),
    "cumsum": _scan("cumsum"),
    "cumprod": _scan("cumprod"),
    "where": _where,
    "nonzero": _where,
    "flatnonzero": lambda device, a: _where(device, raveled(array_values(a, device)))[0],
    "argwhere": _method("nonzero"),
    "clip": _clip,
    "digitize": _digitize,
    "searchsorted": lambda device, a, v, side="left": _rank_among(device, a, v, side == "right"),
    "isin": lambda device, a, b: (array_values(a, device)[..., None] == raveled(array_values(b, device))).any(-1),
    "interp": _interpolated,
    "quantile": _quantile,
    "percentile": lambda device, a, q, *args, **kwargs: _quantile(
        device, a, as_floating(array_values(q, device)) / 100, *args, **kwargs
    ),
    "median": lambda device, a, *args, **kwargs: _quantile(device, a, 0.5, *args, **kwargs),
    "unique": _unique,
    "bincount": _bincount,
    "sort": _sort(0),
    "argsort": _sort(1),
    "concatenate": _join("cat"),
    "stack": _join("stack"),
    "zeros_like": _like(0),
    "ones_like": _like(1),
    "full_like": _like(None),
    "fill": _like(None),
    "diff": _diff,
    "norm": _norm,
    "dot": _dot,
    "outer": lambda device, a, b: _operator("mul")(
        device, raveled(array_values(a, device))[:, None], raveled(array_values(b, device))
    ),
    "arange": _arange,
    "reshape": _method("reshape"),
    "squeeze": _method("squeeze"),
    "swapaxes": _method("transpose"),
    "expand_dims": _method("unsqueeze"),
    "transpose": _transpose,
    "flip": _flip,
    "tril": lambda device, m, k=0: perform_method("tril", array_values(m, device), k),
    "triu": lambda device, m, k=0: perform_method("triu", array_values(m, device), k),
    "roll": lambda device, a, shift, axis=None: perform_method(
        "roll", array_values(a, device), shift, *([] if axis is None else [axis])
    ),
    "take": lambda device, a, indices, axis=None: along_axis(
        *_flat_or_axis(a, axis, device), array_values(indices, device)
    ),
}
