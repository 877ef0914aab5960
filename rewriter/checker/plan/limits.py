"""The sizes at which a model may change its behaviour."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from rewriter.models.inputs import Traits

_LIMIT = re.compile(
    r"positions$|position_embeddings$|window|max_.*(len|length|distance|seq)|chunk_(size|len)|block_size|"
    r"seq_?len|n_ctx|context_len|bucket|floor_scale|limit|threshold"
)
_LARGEST = 70_000  # some models build a table as long as the largest position
_LARGEST_ROTARY = 2**24
_MOST = 8


def find_limits(original: torch.nn.Module, rewritten: torch.nn.Module) -> tuple[int, ...]:
    """Return the limits that either configuration names, and the numbers in code that only one model has."""
    named = {value for model in (original, rewritten) for value in _named(model)}
    ours, theirs = _functions(original), _functions(rewritten)
    changed = [f for code, f in (ours | theirs).items() if (code in ours) != (code in theirs)]
    written = {value for function in changed for value in _constants(function) if _plausible(value)} - named
    return tuple(sorted([*sorted(named)[-_MOST:], *sorted(written)[-_MOST:]]))


def _plausible(value: Any, largest: int = _LARGEST) -> bool:
    return type(value) is int and 3 < value <= largest


def _named(model: torch.nn.Module) -> Iterator[int]:
    traits = Traits(model)
    owners = [config for config in traits.configs() if config is not None]
    if not hasattr(traits.config, "to_dict"):
        owners += model.modules()
    largest = _LARGEST_ROTARY if traits.setting("rope_parameters rope_theta") else _LARGEST
    for owner in owners:
        yield from (value for value in _limits_in(getattr(owner, "__dict__", {})) if _plausible(value, largest))


def _limits_in(fields: dict[Any, Any]) -> Iterator[Any]:
    for name, value in fields.items():
        if isinstance(value, dict) and not str(name).startswith("_"):
            yield from _limits_in(value)
        elif _LIMIT.search(str(name)):
            yield from value if isinstance(value, (list, tuple)) else [value]


def _functions(model: torch.nn.Module) -> dict[CodeType, FunctionType]:
    classes = {base for module in model.modules() for base in type(module).__mro__}
    members = [member for base in classes for member in vars(base).values()]
    for module in model.modules():
        members += [*vars(module).values(), *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    functions = [member.__func__ if inspect.ismethod(member) else member for member in members]
    functions = [function for function in functions if isinstance(function, FunctionType)]
    return {f.__code__: f for f in (*functions, *map(inspect.unwrap, functions)) if isinstance(f, FunctionType)}


def _constants(function: FunctionType, depth: int = 2) -> Iterator[Any]:
    """Yield the values that a function names, and those of the helpers beside it, to which a patch hands work on."""
    for value in _values(function):
        if isinstance(value, FunctionType) and depth and value.__globals__ is function.__globals__:
            yield from _constants(value, depth - 1)
        else:
            yield value


def _values(function: FunctionType) -> Iterator[Any]:
    yield from function.__code__.co_consts
    yield from function.__defaults__ or ()
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not bound yet
            continue
