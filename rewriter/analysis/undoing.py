"""Undoes what a run does to a model, to the global variables that its code names, and to the random generators."""

from __future__ import annotations

import contextlib
import inspect
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rewriter.analysis import contracts

_Binding = tuple[Any, str, Any]
"""A class, or a function that names a global variable; the name; and the value."""


class Snapshot:
    """What the model's attributes, containers and other objects, and the global variables of its code, refer to."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.holders: list[tuple[Any, Any]] = []
        self.tensors: list[torch.Tensor] = []
        seen: set[int] = set()
        self.bindings = [found for cls in set(map(type, model.modules())) for found in _bindings(cls, seen)]
        for thing in (model, *(value for _, _, value in self.bindings)):
            _collect(thing, self.holders, self.tensors, seen, 0)

    def changes(self) -> set[str]:
        """Return the names that have been bound anew, and for a container without names its type."""
        found = {name for owner, name, value in self.bindings if _variables_of(owner).get(name) is not value}
        for holder, old in self.holders:
            if isinstance(holder, dict):
                found |= {str(key) for key in (*holder, *old) if holder.get(key, self) is not old.get(key, self)}
            elif _differ(holder, old):
                found.add(type(holder).__name__)
        return found

    def restore(self) -> None:
        """Bind everything as it was. The contents of tensors stay as they are now."""
        for owner, name, value in self.bindings:
            if _variables_of(owner).get(name) is value:
                continue
            if isinstance(owner, type):
                setattr(owner, name, value)
            else:
                owner.__globals__[name] = value
        for holder, items in self.holders:
            _refill(holder, items)


def _variables_of(owner: Any) -> Any:
    return vars(owner) if isinstance(owner, type) else owner.__globals__


def _differ(items: Any, old: Any) -> bool:
    if isinstance(items, np.ndarray):
        return items.tobytes() != old.tobytes()
    return items != old if isinstance(items, set) else list(map(id, items)) != list(map(id, old))


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Put the generators of torch, NumPy and Python back after the block."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def trial(model: torch.nn.Module) -> Iterator[None]:
    """Undo whatever the block does to the model and to the random generators. The user's forward hooks do not run."""
    snapshot = Snapshot(model)
    contents = [
        (t, t.data, None if isinstance(t, torch.nn.Parameter) or t.is_meta else t.detach().clone())
        for t in snapshot.tensors
    ]
    guard = _WeightGuard({_address(t) for t, _, saved in contents if saved is None and not t.is_meta})
    try:
        for module in model.modules():
            for key, hook in list(module._forward_hooks.items()):
                if not str(getattr(hook, "__module__", "")).startswith("transformers."):  # Its hooks gather outputs.
                    del module._forward_hooks[key]
        with same_random_state(), torch.compiler.set_stance("force_eager"), guard:
            yield
    finally:
        snapshot.restore()
        for tensor, saved in guard.saved[::-1]:
            tensor.data.copy_(saved)
        for tensor, data, saved in contents:
            tensor.data = data
            if saved is not None and not torch.equal(data, saved):
                data.copy_(saved)


def _bindings(code: Any, seen: set[int]) -> Iterator[_Binding]:
    """Yield the class attributes and the global variables that a class or a function of the model's own may change.

    Libraries are left out: they note what they have registered elsewhere, which would not be undone.
    """
    home = str(getattr(code, "__module__", ""))
    if id(code) in seen or contracts.is_opaque(home) or home.partition(".")[0] in ("transformers", "builtins"):
        return
    seen.add(id(code))
    if isinstance(code, type):
        inner: list[Any] = list(code.__bases__)
        named = {
            name: v.__func__ if isinstance(v, (staticmethod, classmethod)) else v for name, v in vars(code).items()
        }
    else:
        inner = [inspect.unwrap(code)]
        named = {name: code.__globals__[name] for name in code.__code__.co_names if name in code.__globals__}
    for name, value in named.items():
        if isinstance(value, (type, types.FunctionType)):
            inner.append(value)
        elif not (name.startswith("__") or isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")):
            yield code, name, value
    for other in (other for other in inner if isinstance(other, (type, types.FunctionType))):
        yield from _bindings(other, seen)


def _refill(holder: Any, items: Any) -> None:
    if isinstance(holder, np.ndarray):
        np.copyto(holder, items)
    else:
        holder.clear()
        (holder.extend if isinstance(holder, (list, deque)) else holder.update)(items)


def _collect(thing: Any, holders: list[Any], tensors: list[torch.Tensor], seen: set[int], depth: int) -> None:
    if id(thing) in seen or depth > 4 or isinstance(thing, (type, types.ModuleType, types.FunctionType, str, int)):
        return
    seen.add(id(thing))
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        if thing.layout == torch.strided:
            tensors.append(thing)
    elif type(thing) is np.ndarray:
        if thing.flags.writeable:
            holders.append((thing, thing.copy()))
    elif isinstance(thing, torch.nn.Module):
        _collect(vars(thing), holders, tensors, seen, 0)
    elif type(thing).__module__ in ("builtins", "collections") and isinstance(thing, (dict, list, set, deque, tuple)):
        if not isinstance(thing, tuple):
            holders.append((thing, thing.copy()))
        for item in list(thing.values() if isinstance(thing, dict) else thing):
            _collect(item, holders, tensors, seen, depth + 1)
    elif isinstance(thing, types.SimpleNamespace) or not type(thing).__module__.startswith(("torch", "logging")):
        _collect(getattr(thing, "__dict__", None), holders, tensors, seen, depth + 1)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _WeightGuard(TorchFunctionMode):
    """Saves a weight just before an operation changes it in place, so that the others need no copy."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self.addresses = addresses
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__setitem")))
        if writes:
            targets = args[:1]
        else:  # With `max_norm`, an embedding rescales its weight.
            targets = [args[1] if kwargs.get("max_norm") else kwargs.get("out")]
        for target in targets:
            if type(target) in (torch.Tensor, torch.nn.Parameter) and target.layout == torch.strided:
                if _address(target) in self.addresses:
                    self.saved.append((target.detach(), target.detach().clone()))
        return func(*args, **kwargs)
