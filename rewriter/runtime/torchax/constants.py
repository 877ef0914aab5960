"""Tensors that torchax never converts: it takes a module's own, and leaves all others on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import is_functorch_tensor, is_vmapped, pytrees
from rewriter.runtime.core.tracers import jax_environment

# Under vmap these turn a Python number into an operand that torchax fails on.
_PROMOTING = ("add", "sub", "rsub", "mul", "div", "true_divide", "floor_divide", "floordiv", "truediv", "radd", "rmul")


def _is_on_host(tensor: torch.Tensor) -> bool:
    return not hasattr(type(tensor), "jax") and not is_functorch_tensor(tensor)


def torchax_tensor(tensor: Any) -> Any:
    """Return `tensor`. Under torchax, convert a tensor that is on the host to one of torchax's."""
    environment = jax_environment()
    if environment is None or not isinstance(tensor, torch.Tensor) or not _is_on_host(tensor):
        return tensor
    return environment.j2t_iso(environment.t2j_copy(tensor))


def torchax_indexable(tensor: Any) -> Any:
    """Return `tensor`. Under torchax, copy a slice, which could not be indexed by a tensor or a list."""
    return tensor.torch() if jax_environment() is not None and hasattr(type(tensor), "source_jax") else tensor


class JaxConstants(torch.overrides.TorchFunctionMode):
    """Converts a host tensor where it meets one of torchax's. Until then Python can still read its values.

    It also copies a slice that is the source of `copy_`.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in pytrees().tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if all(map(_is_on_host, tensors)):
            return func(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__")
        writes = name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or is_in_place
        if writes and args and isinstance(args[0], torch.Tensor) and _is_on_host(args[0]):
            return func(*args, **kwargs)  # It fails. A converted copy would take the write, and lose it.
        if name.strip("_") in _PROMOTING and len(args) == 2 and type(args[1]) in (int, float):
            if is_vmapped(args[0]):
                args = (args[0], torch.tensor(args[1]))
        if name == "copy_":
            args = (args[0], *[torchax_indexable(source) for source in args[1:]])
        args, kwargs = pytrees().tree_map_only(torch.Tensor, torchax_tensor, (args, kwargs))
        return func(*args, **kwargs)


def torchax_converts_constants(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that under torchax its host tensors are converted where they meet torchax's."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if jax_environment() is None:
            return function(*args, **kwargs)
        with JaxConstants():
            return function(*args, **kwargs)

    return run


def torchax_converting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`. Under torchax, wrap it so that its host tensors are converted where they meet torchax's."""
    return function if jax_environment() is None else torchax_converts_constants(functools.partial(function))


class _SetUnlessJax:
    """Replaces the method that sets a parametrized weight."""

    def __init__(self, parametrizations: Any) -> None:
        self.parametrizations = parametrizations

    def __call__(self, value: torch.Tensor) -> None:
        if jax_environment() is None:
            type(self.parametrizations).right_inverse(self.parametrizations, value)


def torchax_keep_parametrizations(module: torch.nn.Module) -> None:
    """Make torchax skip assignments to the parametrized weights of `module`. Elsewhere they work as before.

    torchax takes a computed weight, such as `weight_norm` gives, for a buffer, and fails to assign it. It passes the
    parameters behind that weight as well, so the assignment is not needed.
    """
    for inner in module.modules():
        if isinstance(inner, torch.nn.utils.parametrize.ParametrizationList):
            vars(inner)["right_inverse"] = _SetUnlessJax(inner)
