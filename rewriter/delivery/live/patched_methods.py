"""Lets a method that is patched on the stock class after a rewrite take the place of its rewritten copy."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from rewriter.analysis.live_resolver import closure_of

_P = inspect.Parameter
_NAMES = ("stock_class_", "stock_method_", "rewritten_method_", "call_patched_")


def unless_patched(cls: type, name: str, clone: types.FunctionType) -> Any:
    """Make a function that calls `clone` for as long as `cls` keeps its present method of that name.

    It has the parameters of `clone`, since tracers read them from the code.
    """
    parameters = list(inspect.signature(clone, follow_wrapped=False).parameters.values())
    if not name.isidentifier() or any(parameter.name in _NAMES for parameter in parameters):
        return clone
    bare = inspect.Signature([_P(parameter.name, parameter.kind) for parameter in parameters])
    has_rest = any(parameter.kind is _P.VAR_POSITIONAL for parameter in parameters)
    arguments = ", ".join(_passed(parameter, has_rest) for parameter in parameters)
    positional = [p for p in parameters if p.kind in (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)]
    is_named = not has_rest and all(parameter.kind is not _P.POSITIONAL_ONLY for parameter in positional)
    required = tuple(parameter.name for parameter in positional if is_named and parameter.default is _P.empty)
    text = f"""def make({", ".join(_NAMES)}):
    def {name}{bare}:
        if stock_class_.{name} is stock_method_:
            return rewritten_method_({arguments})
        return call_patched_(stock_class_.{name}, {required!r}, {arguments})
    return {name}"""
    made: dict[str, Any] = {}
    exec(compile(text, f"<{cls.__qualname__}.{name}>", "exec"), clone.__globals__, made)
    method: Any = functools.update_wrapper(made["make"](cls, getattr(cls, name), clone, _call_patched), clone)
    method.__defaults__, method.__kwdefaults__ = clone.__defaults__, clone.__kwdefaults__
    # A wrapper may name itself, to learn whether it is the one that the class has.
    own = [free for free, value in closure_of(clone).items() if value is clone]
    for free, cell in zip(clone.__code__.co_freevars, clone.__closure__ or (), strict=True):
        if free in own and name in vars(cls):
            cell.cell_contents = method
    return method


def _call_patched(patch: Any, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Call a patch with `args`, whose parameters had `names`.

    It is not known how the caller passed them, and the patch may order them otherwise. So those after the first input
    go by name, unless the patch has another name in that place.
    """
    code = patch.__code__ if isinstance(patch, types.FunctionType) else None
    own = code.co_varnames[: code.co_argcount] if code is not None else ()
    count = max([2, *[place + 1 for place, name in enumerate(names) if name not in own and place < len(own)]])
    if len(names) <= count:
        return patch(*args, **kwargs)
    return patch(*args[:count], **dict(zip(names[count:], args[count:], strict=True)), **kwargs)


def _passed(parameter: inspect.Parameter, has_rest: bool) -> str:
    name, kind = parameter.name, parameter.kind
    if kind in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
        return f"*{name}" if kind is _P.VAR_POSITIONAL else f"**{name}"
    is_optional = kind is _P.POSITIONAL_OR_KEYWORD and parameter.default is not _P.empty and not has_rest
    return f"{name}={name}" if is_optional or kind is _P.KEYWORD_ONLY else name
