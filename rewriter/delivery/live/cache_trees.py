"""Registers transformers' caches as pytrees: torch.export rejects a model that returns any other object."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils import _pytree as pytree

FORMAT = 1
_HOME, _BASES = "transformers.cache_utils", ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")


def register_caches() -> None:
    """Each cache class that is loaded, and that nobody has registered yet."""
    bases = [vars(sys.modules[_HOME]).get(name) for name in _BASES] if _HOME in sys.modules else []
    for cls in (cls for base in bases if base is not None for cls in _family(base)):
        if cls not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                cls,
                _flatten,
                functools.partial(_unflatten, cls),
                serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
                to_dumpable_context=_dumped,
                from_dumpable_context=_loaded,
                flatten_with_keys_fn=_flatten_with_keys,
            )
            torch.fx._pytree.register_pytree_flatten_spec(cls, _flatten_like)


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _varies(value: Any) -> bool:
    return any(isinstance(leaf, (torch.Tensor, torch.SymInt)) for leaf in pytree.tree_leaves(value))


def _flatten(cache: Any) -> tuple[list[Any], Any]:
    """Attributes that hold tensors or dynamic sizes are children. The others are part of the structure."""
    state = {
        name: int(value) if isinstance(value, torch.SymInt) and has_static_value(value) else value
        for name, value in vars(cache).items()
    }
    children = {name: value for name, value in state.items() if _varies(value) or _holds_caches(value)}
    return list(children.values()), (list(children), {n: v for n, v in state.items() if n not in children})


def _holds_caches(value: Any) -> bool:
    """An empty cache is still changed in place later, so a rebuilt one must not share it."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(getattr(pytree.SUPPORTED_NODES.get(type(item)), "flatten_fn", None) is _flatten for item in items)


def _flatten_with_keys(cache: Any) -> tuple[list[Any], Any]:
    children, context = _flatten(cache)
    return [(pytree.GetAttrKey(name), child) for name, child in zip(context[0], children, strict=True)], context


def _flatten_like(cache: Any, spec: Any) -> list[Any]:
    return [getattr(cache, name) for name in spec.context[0]]


def _unflatten(cls: Any, children: Any, context: Any) -> Any:
    cache = cls.__new__(cls)
    vars(cache).update({name: v.copy() if isinstance(v, (list, dict, set)) else v for name, v in context[1].items()})
    vars(cache).update(zip(context[0], children, strict=True))
    return cache


def _dumped(context: Any) -> str:
    """For `torch.export.save`."""
    return json.dumps({"format": FORMAT, "children": context[0], "constants": _encoded(context[1])})


def _loaded(text: str) -> Any:
    data = json.loads(text)
    if data["format"] != FORMAT:
        raise ValueError(f"the program was saved by a newer trace-rewriter (format {data['format']})")
    return data["children"], _decoded(data["constants"])


def _encoded(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return ["dict", [[_encoded(key), _encoded(item)] for key, item in value.items()]]
    if type(value) in (list, tuple, set):
        return [type(value).__name__, [_encoded(item) for item in value]]
    if isinstance(value, (torch.dtype, torch.device)):
        return [type(value).__name__, str(value).removeprefix("torch.")]
    if isinstance(value, type) and value in pytree.SUPPORTED_SERIALIZED_TYPES:
        return ["class", pytree.SUPPORTED_SERIALIZED_TYPES[value].serialized_type_name]
    raise TypeError(f"a cache that holds a {type(value).__name__} cannot be saved: export with use_cache=False")


def _decoded(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "dict":
        return {_decoded(key): _decoded(item) for key, item in content}
    if kind in ("list", "tuple", "set"):
        return {"list": list, "tuple": tuple, "set": set}[kind](map(_decoded, content))
    if kind == "class":
        return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[content]
    return torch.device(content) if kind == "device" else getattr(torch, content)
