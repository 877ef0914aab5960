"""What a rewritten model runs both at load time and in a package, which carries a copy. It needs torch alone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch


def replacement_for(callee: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Return what to call in the place of `callee`. `pairs` holds each original function with its replacement.

    This runs at each call, so that a function that is patched in later still runs.
    """
    is_method = isinstance(callee, types.MethodType)
    function = callee.__func__ if is_method else callee
    if isinstance(function, types.FunctionType):
        for original, replacement in pairs:
            if function is original:
                return functools.partial(replacement, callee.__self__) if is_method else replacement
    elif not isinstance(callee, (torch.nn.Module, type)):  # A helper object, such as an attention processor.
        for original, replacement in pairs:
            if original.__name__ == "__call__" and getattr(type(callee), "__call__", None) is original:  # noqa: B004
                return functools.partial(replacement, callee)
    return callee


def inherited_replacement(redirect: Callable[[Any], Any], home: type, instance: Any, name: str) -> Any:
    """Return `redirect(super(home, instance).name)`. Dynamo would call that method without showing which it is."""
    is_past = False
    for cls in type(instance).__mro__ if not isinstance(instance, type) else ():
        if is_past and name in cls.__dict__:
            if isinstance(cls.__dict__[name], types.FunctionType):
                return functools.partial(redirect(cls.__dict__[name]), instance)
            break
        is_past = is_past or cls is home
    return redirect(getattr(super(home, instance), name))


def setting_holds(value: Any, names: Sequence[str], allowed: tuple[Any, ...]) -> bool:
    """Return whether the attribute that `names` lead to is missing, or has one of the allowed values."""
    for name in names:
        if not hasattr(value, name):
            return True
        value = getattr(value, name)
    return (value is None or isinstance(value, (bool, int, float, str))) and value in allowed
