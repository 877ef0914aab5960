"""The vectorised forms of operators, torch's functions and Python's builtins."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from rewriter.transforms.segments import layout, scans
from rewriter.transforms.segments.graph import Graph, Term, Unsupported
from rewriter.transforms.segments.values import (
    NEVER,
    PROMOTED,
    Array,
    Cursor,
    Invariant,
    Items,
    Row,
    as_integer,
    as_items,
    as_literal,
    as_scalar,
    as_table,
    as_vector,
    element_of,
    number,
    size_value,
)

# True division is left out: by a number, CUDA rounds it otherwise than by a tensor, and Python uses float64.
ARITHMETIC: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
COMPARISONS: dict[type, str] = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


def binary(graph: Graph, symbol: str, left: Any, right: Any) -> Array:
    """Apply an operator where the vectorised form promotes dtypes as the original does."""
    arrays = [as_scalar(graph, left), as_scalar(graph, right)]
    device, compares = arrays[0].device or arrays[1].device, symbol in COMPARISONS.values()
    if device is None:
        arrays = [number(as_integer(graph, array)) for array in arrays]
    for own, other, given in ((*arrays, right), (*arrays[::-1], left)):
        is_unknown = own.device is not None and own.category is None and not isinstance(given, Invariant)
        if is_unknown and (own.shape or other.device is None or (other.shape and other.category != "int")):
            raise Unsupported
    if not compares and "bool" in [array.category for array in arrays]:
        raise Unsupported
    first, second = layout.broadcast(graph, arrays)

    def at(indices: Sequence[Term]) -> Term:
        a, b = first.at(indices), second.at(indices)
        return a.compare(symbol, b) if compares else graph.arithmetic(a, symbol, b)

    category = "bool" if compares else _promoted(arrays)
    return Array(first.shape, at, category, device, object())


def _promoted(arrays: Sequence[Array]) -> str | None:
    if all(array.category == "int" for array in arrays):
        return "int"
    tensors = [array for array in arrays if array.shape]
    return PROMOTED if tensors and all(array.category in ("int", PROMOTED) for array in tensors) else None


def subscript(graph: Graph, container: Any, key: Any) -> Any:
    if isinstance(container, tuple):
        return container[layout.dimension(as_literal(key), len(container))]
    if isinstance(key, Array) and key.category == "bool":
        return scans.masked(graph, as_vector(graph, container), key)
    if isinstance(container, Array):
        return _indexed(graph, container, key if isinstance(key, tuple) else (key,))
    if isinstance(key, tuple):
        return subscript(graph, subscript(graph, container, key[0]), key[1:]) if key else container
    items = as_items(graph, container)
    if items.level is not None:
        raise Unsupported
    return items.at(_position(graph, key, items.length))


def _position(graph: Graph, key: Any, length: Term) -> Term:
    """Return an index from 0. It is a literal, or the position of a loop."""
    index = as_integer(graph, key)
    if index.literal is not None and length.level is not None:
        graph.check(length.compare(">", index.literal if index.literal >= 0 else ~index.literal))
    elif index.literal is None and (index.level is None or index is not index.level.position or length.level):
        raise Unsupported
    elif length.literal is not None and not -length.literal <= as_literal(key) < length.literal:
        raise Unsupported
    return length + index if (index.literal or 0) < 0 else index


def _indexed(graph: Graph, array: Array, key: Sequence[Any]) -> Array:
    dim = 0
    for part in key:
        if isinstance(part, Invariant) and part.term.form == "None":
            array = layout.unsqueeze(graph, array, dim)
        elif dim >= len(array.shape):
            raise Unsupported
        elif part != slice(None):
            array, dim = layout.select(array, dim, _position(graph, part, array.shape[dim])), dim - 1
        dim += 1
    return array


def call(graph: Graph, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Call the function `name`. A tensor's method counts as `torch.name`, with the receiver first."""
    package, _, function = name.rpartition(".")
    handler = _TORCH.get(function) if package in ("torch", "torch.nn.functional") else _PYTHON.get(name)
    if handler is None:
        raise Unsupported
    try:
        return handler(graph, *args, **keywords)
    except TypeError as error:  # The call has arguments that the vectorised form does not take.
        raise Unsupported from error


def _tensor(value: Any) -> Array:
    if not isinstance(value, Array) or value.device is None:
        raise Unsupported
    return value


def _varargs(values: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments of a function that takes them one by one, or in a tuple."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values


def _sizes(graph: Graph, values: Sequence[Any]) -> list[Term]:
    return [as_integer(graph, value) for value in _varargs(values)]


def _new_array(graph: Graph, sizes: Sequence[Term], at: Any, device: Any, dtype: Any) -> Array:
    if dtype not in (None, "torch.long", "torch.int64") or (device and not isinstance(device, Invariant)):
        raise Unsupported
    shape = tuple(layout.check_size(graph, size) for size in sizes)
    return Array(shape, at, "int", device.term if device else graph.source("'cpu'"), object())


def _arange(graph: Graph, *bounds: Any, device: Any = None, dtype: Any = None) -> Array:
    if len(bounds) > 2:
        raise Unsupported
    start, end = [graph.constant(0), *_sizes(graph, bounds)][-2:]
    return _new_array(graph, [end - start], lambda indices: indices[0] + start, device, dtype)


def _full(graph: Graph, size: Any, fill_value: Any, device: Any = None, dtype: Any = None) -> Array:
    fill = as_integer(graph, fill_value)
    return _new_array(graph, _sizes(graph, [size]), lambda _: fill, device, dtype)


def _filled(fill: int) -> Callable[..., Array]:
    def make(graph: Graph, *size: Any, dtype: Any, device: Any = None) -> Array:
        return _new_array(graph, _sizes(graph, size), lambda _: graph.constant(fill), device, dtype)

    return make


def _cast(graph: Graph, value: Any, category: str) -> Array:
    array = as_vector(graph, value) if isinstance(value, Row) and category == "bool" else _tensor(value)
    if array.category == category:
        return array
    form = "{0}.long()" if category == "int" else "{0}.bool()"

    def at(indices: Sequence[Term]) -> Term:
        if (term := array.at(indices)).level is None:
            raise Unsupported
        return graph.pointwise(form, term, category=category)

    return array.but(at=at, category=category, memory=object())


def _to(graph: Graph, value: Any, device: Any) -> Array:
    if not isinstance(device, Invariant) or not device.term.form.endswith("device"):
        raise Unsupported
    return _tensor(value).but(device=device.term)


def _item(graph: Graph, value: Any) -> Array:
    return number(as_integer(graph, value))


def _tolist(graph: Graph, value: Any) -> Any:
    if isinstance(row := as_table(value), Row):
        return dataclasses.replace(row, is_list=True)
    vector = as_vector(graph, value)
    return Items(vector.shape[0], lambda index: number(graph.integer(vector.at([index]))))


def _reduction(how: str, takes_dim: bool) -> Callable[..., Array]:
    def reduce(graph: Graph, value: Any, dim: Any = None) -> Array:
        if dim is not None and not takes_dim:
            raise Unsupported
        rank = len(_tensor(value).shape)
        given = range(rank) if dim is None else map(as_literal, _varargs([dim]))
        return scans.reduce(graph, value, how, sorted({layout.dimension(one, rank) for one in given}))

    return reduce


def _meshgrid(graph: Graph, *vectors: Any, indexing: Any = None) -> tuple[Array, ...]:
    if indexing is not None and indexing.term.form != "'ij'":
        raise Unsupported
    return layout.meshgrid([as_vector(graph, _tensor(vector)) for vector in _varargs(vectors)])


def _pad(graph: Graph, array: Any, pad: Any, mode: Any = None, value: Any = None) -> Array:
    if mode is not None and mode.term.form != "'constant'":
        raise Unsupported
    fill = graph.constant(0) if value is None else as_integer(graph, value)
    return layout.pad(graph, _tensor(array), _sizes(graph, [pad]), fill)


def _joiner(join: Callable[..., Array]) -> Callable[..., Array]:
    def run(graph: Graph, tensors: Any, dim: Any = None) -> Array:
        if not isinstance(tensors, tuple) or not tensors:
            raise Unsupported
        return join(graph, [_tensor(item) for item in tensors], 0 if dim is None else as_literal(dim))

    return run


def _cumsum(graph: Graph, value: Any, dim: Any) -> Array:
    if as_literal(dim) not in (0, -1):
        raise Unsupported
    return scans.cumsum(graph, as_vector(graph, _tensor(value)))


def _reshape(graph: Graph, value: Any, *sizes: Any) -> Array:
    return layout.reshape(graph, _tensor(value), _sizes(graph, sizes))


_TORCH: dict[str, Callable[..., Any]] = {
    "arange": _arange,
    "full": _full,
    "zeros": _filled(0),
    "ones": _filled(1),
    "long": lambda graph, value: _cast(graph, value, "int"),
    "bool": lambda graph, value: _cast(graph, value, "bool"),
    "to": _to,
    "clone": lambda graph, value: _tensor(value).but(memory=object()),
    "contiguous": lambda graph, value: _tensor(value),
    "item": _item,
    "tolist": _tolist,
    "view": _reshape,
    "reshape": _reshape,
    "flatten": lambda graph, value, *dims: layout.flatten(graph, _tensor(value), *map(as_literal, dims)),
    "unsqueeze": lambda graph, value, dim: layout.unsqueeze(graph, _tensor(value), as_literal(dim)),
    "transpose": lambda graph, value, *dims: layout.transpose(_tensor(value), *map(as_literal, dims)),
    "permute": lambda graph, value, *dims: layout.permute(_tensor(value), [*map(as_literal, _varargs(dims))]),
    "expand": lambda graph, value, *sizes: layout.expand(graph, _tensor(value), _sizes(graph, sizes)),
    "repeat": lambda graph, value, *sizes: layout.repeat(graph, _tensor(value), _sizes(graph, sizes)),
    "repeat_interleave": lambda graph, value, n: layout.repeat_interleave(graph, _tensor(value), as_integer(graph, n)),
    "meshgrid": _meshgrid,
    "stack": _joiner(layout.stack),
    "cat": _joiner(layout.cat),
    "pad": _pad,
    "sum": _reduction("sum", takes_dim=True),
    "max": _reduction("amax", takes_dim=False),
    "min": _reduction("amin", takes_dim=False),
    "cumsum": _cumsum,
}


def _enumerate(graph: Graph, value: Any) -> Items:
    items = as_items(graph, value)
    return dataclasses.replace(items, at=lambda index: (number(index), items.at(index)))


def _zip(graph: Graph, *values: Any, strict: Any = None) -> Items:
    first, *others = parts = [as_items(graph, value) for value in values]
    if any(part.level is not None for part in parts):
        raise Unsupported
    length = first.length
    for other in others:
        if strict is not None and strict.term.form != "False":
            layout.check_equal(graph, length, other.length)
        length = _extreme("min", graph, length, other.length)
    return Items(length, lambda index: tuple(part.at(index) for part in parts))


def _extreme(which: str, graph: Graph, first: Term, second: Term) -> Term:
    if first.level is None and second.level is None and first is not second:
        return graph.pointwise(f"torch.sym_{which}({{0}}, {{1}})", first, second, category="int")
    return graph.either(first.compare("<" if which == "min" else ">", second), first, second)


def _range(graph: Graph, *bounds: Any) -> Items:
    start, end = [graph.constant(0), *(as_integer(graph, bound) for bound in bounds[:2])][-2:]
    step = as_literal(bounds[2]) if bounds[2:] else 1
    if step < 1:
        raise Unsupported
    length = (end - start + (step - 1)) // step
    if not length.form.startswith("{0}.shape["):
        length = _extreme("max", graph, length, graph.constant(0))
    return Items(length, lambda index: number(start + index * step))


def _next(graph: Graph, cursor: Any) -> Any:
    """Take an item from an iterator. The iterations that reach this call get its items in order."""
    if isinstance(cursor, Invariant) and cursor.term.form == "None":
        graph.check(None)
        return NEVER
    if not isinstance(cursor, Cursor) or cursor.is_advanced or graph.level is None:
        raise Unsupported
    cursor.is_advanced, active = True, graph.active
    index = graph.level.index if active is None else graph.running_sum(graph.level.spread(active).long())
    graph.check(index.named("items_taken").compare("<", cursor.items.length))
    return cursor.items.at(index)


def _int(graph: Graph, value: Any) -> Array:
    """Convert to a Python `int`, which truncates as a cast does."""
    if isinstance(value, Row):
        return number(element_of(graph, value).long().named(value.name))
    return _item(graph, value)


_PYTHON: dict[str, Callable[..., Any]] = {
    "enumerate": _enumerate,
    "zip": _zip,
    "range": _range,
    "list": as_items,
    "len": lambda graph, value: size_value(as_items(graph, value).length),
    "int": _int,
    "max": lambda graph, a, b: number(_extreme("max", graph, as_integer(graph, a), as_integer(graph, b))),
    "min": lambda graph, a, b: number(_extreme("min", graph, as_integer(graph, a), as_integer(graph, b))),
    "next": _next,
    "itertools.groupby": lambda graph, items, key=lambda item: item: scans.groupby(graph, as_items(graph, items), key),
}
