"""Registers transformers' caches as pytrees: torch.export rejects a model that returns any other object.

A cache takes the format that transformers has for it, so that a saved program loads with transformers alone. Where
there is none, or it would lose a part of the cache, it takes the format at the end of this file.
Packages carry this file, so it imports nothing of trace-rewriter.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils import _pytree as pytree

FORMAT = 1
_HOME, _BASES = "transformers.cache_utils", ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")
_EXPORTERS, _EXECUTORCH = "transformers.exporters", "transformers.integrations.executorch"
_REGISTERED: set[type] = set()


def register_caches(model: torch.nn.Module) -> None:
    """Register each cache class that is loaded, and that nobody has registered yet."""
    files = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    visible = [value for name in files if name in sys.modules for value in vars(sys.modules[name]).values()]
    if not any(map(_is_from_transformers, visible)):
        for cls in _unregistered([]):
            _register_on_load(cls)
        return
    # As in transformers' exporters, a model's own caches are known by their names.
    own = filter(_is_from_transformers, visible)
    _register([cls for cls in own if isinstance(cls, type) and cls.__name__.endswith("Cache")])


def _is_from_transformers(value: Any) -> bool:
    if issubclass(type(value), types.ModuleType):
        return value.__name__.startswith("transformers")
    return issubclass(type(value), type) and value.__module__.startswith("transformers")


def _unregistered(others: list[type]) -> list[type]:
    bases = [vars(sys.modules[_HOME]).get(name) for name in _BASES] if _HOME in sys.modules else []
    known = [cls for base in bases if base is not None for cls in _with_subclasses(base)]
    return [cls for cls in dict.fromkeys([*known, *others]) if cls not in pytree.SUPPORTED_NODES]


def _register(others: list[type]) -> None:
    # transformers has two formats. An import of the ExecuTorch integration alone shows that its format is wanted.
    is_chosen = _EXECUTORCH in sys.modules and _EXPORTERS not in sys.modules
    for cls in _unregistered(others):
        is_dynamic, is_lossy = _dotted(cls) == f"{_HOME}.DynamicCache", False
        exporter = _imported(f"{_EXPORTERS}.exporter_dynamo") if cls.__name__.endswith("Cache") else None
        if is_dynamic and (is_chosen or exporter is None):
            is_lossy = _register_keys_and_values() and not is_chosen
        elif exporter is not None:
            exporter.register_pytree_node(cls)
        _Node(cls, is_lossy).install()


def _register_keys_and_values() -> bool:
    """Register `DynamicCache` as the ExecuTorch integration does, if this release can."""
    register = getattr(_imported(_EXECUTORCH), "register_dynamic_cache_export_support", None)
    if register is not None:
        register()
    return register is not None


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _register_on_load(cls: type) -> None:
    """Leave the choice of a format to others, unless a saved program names the class first."""

    def load(text: str) -> Any:
        _register([cls])
        return pytree.SUPPORTED_SERIALIZED_TYPES[cls].from_dumpable_context(text)  # type: ignore[misc]

    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[_dotted(cls)] = cls
    pytree.SUPPORTED_SERIALIZED_TYPES[cls] = pytree._SerializeNodeDef(cls, _dotted(cls), None, load)


def _dotted(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class _Node:
    """Wraps transformers' registration of a class, if it has one. A context that is a tuple is in our format."""

    def __init__(self, cls: type, is_lossy: bool) -> None:
        self.cls, self.is_lossy = cls, is_lossy
        self.stock: Any = pytree.SUPPORTED_NODES.get(cls)
        self.prefers_stock = self.stock is not None

    def install(self) -> None:
        cls, unflatten = self.cls, self.unflatten
        if self.stock is None:
            pytree.register_pytree_node(cls, self.flatten, unflatten, serialized_type_name=_dotted(cls))
        pytree.SUPPORTED_NODES[cls] = pytree.NodeDef(cls, self.flatten, unflatten, self.flatten_with_keys)
        name = pytree.SUPPORTED_SERIALIZED_TYPES[cls].serialized_type_name
        pytree.SUPPORTED_SERIALIZED_TYPES[cls] = pytree._SerializeNodeDef(cls, name, self.dump, self.load)
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[_dotted(cls)] = cls
        torch.fx._pytree.register_pytree_flatten_spec(cls, self.flatten_like)
        _REGISTERED.add(cls)

    def flatten_with_keys(self, cache: Any) -> tuple[list[Any], Any]:
        if self.prefers_stock and (not self.is_lossy or _is_keys_and_values(cache)):
            with contextlib.suppress(TypeError):  # It holds something that transformers cannot describe.
                return self.stock.flatten_with_keys_fn(cache)
        children, context = _flatten(cache)
        return [(pytree.GetAttrKey(name), child) for name, child in zip(context[0], children, strict=True)], context

    def flatten(self, cache: Any) -> tuple[list[Any], Any]:
        keyed, context = self.flatten_with_keys(cache)
        return [child for _, child in keyed], context

    def flatten_like(self, cache: Any, spec: Any) -> list[Any]:
        if isinstance(spec.context, tuple):
            return [getattr(cache, name) for name in spec.context[0]]
        return self.stock.flatten_fn(cache)[0]

    def unflatten(self, children: Any, context: Any) -> Any:
        if isinstance(context, tuple):
            return _unflatten(self.cls, children, context)
        return self.stock.unflatten_fn(children, context)

    def dump(self, context: Any) -> str:
        if isinstance(context, tuple):
            context = {"format": FORMAT, "children": context[0], "constants": _encoded(context[1])}
        return json.dumps(context)

    def load(self, text: str) -> Any:
        data = json.loads(text)
        if isinstance(data, dict) and "format" in data:
            if data["format"] != FORMAT:
                raise ValueError(f"the program was saved by a newer trace-rewriter (format {data['format']})")
            self.prefers_stock = False  # A cache that is passed to the program must flatten as it did then.
            return data["children"], _decoded(data["constants"])
        if isinstance(data, list) and ":" in pytree.SUPPORTED_SERIALIZED_TYPES[self.cls].serialized_type_name:
            raise ValueError("to load this program, call `register_dynamic_cache_export_support` before rewriting")
        return data


def _is_keys_and_values(cache: Any) -> bool:
    """Return whether the keys and the values are all that there is to a `DynamicCache`. A sliding window is more."""
    layers = vars(cache).get("layers", [])
    is_plain = all(type(layer).__name__ == "DynamicLayer" for layer in layers) and not vars(cache).get("offloading")
    return is_plain and len({layer.keys is None for layer in layers}) < 2


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _varies(value: Any) -> bool:
    return any(isinstance(leaf, (torch.Tensor, torch.SymInt)) for leaf in pytree.tree_leaves(value))


def _flatten(cache: Any) -> tuple[list[Any], Any]:
    """Split a cache. Attributes that hold tensors or dynamic sizes are children, and the others are structure."""
    state = {
        name: int(value) if isinstance(value, torch.SymInt) and has_static_value(value) else value
        for name, value in vars(cache).items()
    }
    children = {name: value for name, value in state.items() if _varies(value) or _holds_caches(value)}
    return list(children.values()), (list(children), {n: v for n, v in state.items() if n not in children})


def _holds_caches(value: Any) -> bool:
    """Return whether `value` holds a cache. An empty one changes in place later, so a copy must not share it."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(type(item) in _REGISTERED for item in items)


def _unflatten(cls: Any, children: Any, context: Any) -> Any:
    cache = cls.__new__(cls)
    vars(cache).update({name: v.copy() if isinstance(v, (list, dict, set)) else v for name, v in context[1].items()})
    vars(cache).update(zip(context[0], children, strict=True))
    return cache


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
