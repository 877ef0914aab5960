"""An independent copy of a model, also of one that was patched by hand."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any

import torch

from rewriter.errors import UsageError
from rewriter.models.failures import one_line


def clone(model: torch.nn.Module, share_weights: bool = False) -> torch.nn.Module:
    """Deep-copy a model. Patched methods and hooks that close over the model follow it into the copy."""
    memo: dict[int, Any] = {id(p): p for p in model.parameters()} if share_weights else {}
    for module in model.modules():
        for value in (*vars(module).values(), *module._buffers.values()):
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
            elif type(value).__module__ in ("_thread", "_io") or isinstance(value, types.ModuleType):
                memo[id(value)] = value  # a lock, a file or a library, which the copy may share
    try:
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise UsageError(f"{type(model).__name__} cannot be copied, which a check needs: {one_line(error)}") from error
    memo.update({id(made): made for key, made in list(memo.items()) if key != id(memo)})
    for module in copied.modules():
        hooks = [value for name, value in vars(module).items() if name.endswith("_hooks") and isinstance(value, dict)]
        for table in (vars(module), *hooks):
            for key, value in table.items():
                if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
                    table[key] = _follow(value, memo)
    return copied


def _follow(value: Any, memo: dict[int, Any]) -> Any:
    """Return the counterpart of `value` in the copy."""
    if isinstance(value, types.MethodType):
        return types.MethodType(_follow(value.__func__, memo), _follow(value.__self__, memo))
    if isinstance(value, functools.partial):
        keywords = {key: _follow(item, memo) for key, item in value.keywords.items()}
        made = functools.partial(_follow(value.func, memo), *(_follow(item, memo) for item in value.args), **keywords)
        vars(made).update(vars(value))
        return made
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, types.FunctionType):
        return _follow_function(value, memo)
    if isinstance(value, (list, dict, set, torch.Tensor, torch.Generator)):  # state that a closure keeps
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError):
            return value
    return value


def _is_part_of_model(value: Any, memo: dict[int, Any]) -> bool:
    owner = value.__self__ if isinstance(value, types.MethodType) else value
    return isinstance(owner, (torch.nn.Module, torch.Tensor)) and id(owner) in memo


def _follow_function(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """Copy a function so that its closure, defaults and globals refer to the copy of the model."""
    library = (function.__globals__.get("__name__") or "").partition(".")[0] == "transformers"
    # In a script or a notebook, a patch reaches the model through a global variable.
    scope = function.__globals__
    model_globals = [name for name in function.__code__.co_names if _is_part_of_model(scope.get(name), memo)]
    if library or not (function.__closure__ or function.__defaults__ or model_globals):
        return function
    if model_globals:
        scope = {name: value for name, value in scope.items() if name != "__name__"}  # it is that module's no longer
    old_cells = function.__closure__ or ()
    fresh = [cell for cell in old_cells if id(cell) not in memo]
    memo.update({id(cell): types.CellType() for cell in fresh})
    cells = tuple(memo[id(cell)] for cell in old_cells)
    made = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    memo[id(function)] = made
    memo[id(memo)].append(function)  # keeps the ids above from being used again
    made.__qualname__, made.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    vars(made).update(vars(function))
    scope.update({name: _follow(scope[name], memo) for name in model_globals})
    made.__defaults__ = function.__defaults__ and tuple(_follow(item, memo) for item in function.__defaults__)
    for cell in fresh:
        if cell != types.CellType():  # an empty cell stays empty
            memo[id(cell)].cell_contents = _follow(cell.cell_contents, memo)
    return made
