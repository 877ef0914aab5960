"""Traced calls that start from a module's initial state, and write nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.attributes import attribute_table, is_persistent_buffer
from rewriter.runtime.core.tracers import is_tracing

_INITIAL, _INITIAL_NAMES = "_initial_value_of_", "_initial_names"
_entered: list[tuple[Any, Sequence[str], dict[str, Any]]] = []
"""For the traced call under way, each module that it has reached, the patterns of its state, and what they held."""


def stateless(*state: str, caches: Sequence[str] = ()) -> Callable[..., Any]:
    """Decorate a method so that traced calls, unlike eager ones, start from the module's initial state.

    The attributes that match `state` get their values from before the first eager call, or for a persistent buffer the
    present one. They and `caches` are put back when the outermost function with this decorator returns.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not is_tracing():
                if state and _INITIAL_NAMES not in vars(args[0]):
                    _remember(args[0], state)
                return function(*args, **kwargs)
            is_outermost = not _entered
            try:
                if state and not any(module is args[0] for module, _, _ in _entered):
                    _entered.append((args[0], (*state, *caches), _matching(args[0], (*state, *caches))))
                    _reset(args[0], state)
                elif is_outermost:
                    _entered.append((None, (), {}))
                return function(*args, **kwargs)
            finally:
                while is_outermost and _entered:
                    _restore(*_entered.pop())

        run.is_stateless = True  # type: ignore[attr-defined]
        return run

    return decorate


def _matching(module: Any, patterns: Sequence[str]) -> dict[str, Any]:
    """Return the attributes and buffers that match. Dynamo cannot follow `fnmatch`."""
    found = {}
    for pattern in patterns:
        parts = pattern.split("*")
        for table in (module.__dict__, module._buffers):
            for name in list(table) if len(parts) > 1 else parts:
                if name in table and name.startswith(parts[0]) and name.endswith(parts[-1]):
                    if not name.startswith((_INITIAL, _INITIAL_NAMES)):
                        found[name] = table[name]
    return found


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _remember(module: Any, state: Sequence[str]) -> None:
    """Keep the initial value of a buffer in a buffer, so that `.to()` converts both."""
    initial = {name: v for name, v in _matching(module, state).items() if not is_persistent_buffer(module, name)}
    with torch.inference_mode(False), torch.no_grad():
        for name, value in initial.items():
            if name in module._buffers:
                module.register_buffer(_INITIAL + name, _own_copy(value), persistent=False)
            else:
                vars(module)[_INITIAL + name] = _own_copy(value)
    vars(module)[_INITIAL_NAMES] = tuple(initial)


def _reset(module: Any, state: Sequence[str]) -> None:
    remembered, values = getattr(module, _INITIAL_NAMES, None), _matching(module, state)
    if remembered is not None:
        values = {name: value for name, value in values.items() if is_persistent_buffer(module, name)}
        values.update({name: getattr(module, _INITIAL + name) for name in remembered})
    _restore(module, state, {name: _own_copy(value) for name, value in values.items()})


def _restore(module: Any, patterns: Sequence[str], values: dict[str, Any]) -> None:
    for name in _matching(module, patterns):
        if name not in values:
            del attribute_table(module, name)[name]
    for name, value in values.items():
        attribute_table(module, name)[name] = value


def forget_initial_state(module: Any) -> None:
    """Remove what `stateless` has kept on the module."""
    for name in vars(module).pop(_INITIAL_NAMES, ()):
        del attribute_table(module, _INITIAL + name)[_INITIAL + name]
        module._non_persistent_buffers_set.discard(_INITIAL + name)
