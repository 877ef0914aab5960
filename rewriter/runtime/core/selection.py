"""A branch on a tensor's value whose arms are so cheap that a graph runs both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.branches import is_differentiable, private_copy, tensor_cond
from rewriter.runtime.core.tracers import as_predicate, is_abstract, under_jax
from rewriter.runtime.core.untraceable import Untraceable

_NARROWED_BY_JAX = {torch.int64: torch.int32, torch.float64: torch.float32}


def tensor_where(
    test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """Run one of two cheap functions. While tracing, run both and pick with `torch.where`.

    Each takes `operands`, and returns a tensor or a tuple of tensors.
    """
    if not is_abstract(test):
        return if_true(*operands) if test else if_false(*operands)
    taken = as_predicate(test)
    first = if_true(*[_with_gradient_if(taken, operand) for operand in operands])
    second = if_false(*[_with_gradient_if(taken.logical_not(), operand) for operand in operands])
    if isinstance(first, tuple):
        return tuple([choose_tensor(taken, a, b) for a, b in zip(first, second, strict=True)])
    return choose_tensor(taken, first, second)


def _with_gradient_if(taken: torch.Tensor, operand: Any) -> Any:
    """Detach `operand` where `taken` is false: the arm that is not taken may have NaN for a gradient."""
    if type(operand) in (tuple, list):
        return type(operand)([_with_gradient_if(taken, item) for item in operand])
    if type(operand) is dict:
        return {key: _with_gradient_if(taken, item) for key, item in operand.items()}
    if not isinstance(operand, torch.Tensor) or not is_differentiable(operand):
        return operand
    # jax differentiates whatever it traces, and `requires_grad` says nothing there.
    if under_jax():
        operand = operand.to(taken.device)
    elif not operand.requires_grad:
        return operand
    return torch.where(taken, operand, operand.detach())


def choose_tensor(taken: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `a` if `taken` and else `b`, without the promotion and broadcasting of `torch.where`."""
    if a is b:
        return a
    if a.dtype != b.dtype and under_jax():  # What has been through a jax branch is narrowed to 32 bits.
        a, b = a.to(_NARROWED_BY_JAX.get(a.dtype, a.dtype)), b.to(_NARROWED_BY_JAX.get(b.dtype, b.dtype))
    if a.dtype != b.dtype or a.dim() != b.dim():
        raise Untraceable(f"tensor values choose between {a.dim()}-d {a.dtype} and {b.dim()}-d {b.dtype}")
    if torch.compiler.is_compiling():
        taken = taken if taken.device == a.device else taken.to(a.device)
        differing = [axis for axis in range(a.dim()) if not statically_known_true(a.shape[axis] == b.shape[axis])]
        if differing:  # That axis goes first, where no stride holds its size.
            first, second = a.movedim(differing[0], 0), b.movedim(differing[0], 0)
            chosen = tensor_cond(taken, lambda a, b: a, lambda a, b: b, (first, second))
            return private_copy(chosen.movedim(0, differing[0]))
    elif a.shape != b.shape:
        raise Untraceable(f"tensor values choose between the shapes {tuple(a.shape)} and {tuple(b.shape)}")
    elif under_jax():
        a, b = a.to(taken.device), b.to(taken.device)
    return where_of_any_dtype(taken, a, b)


def where_of_any_dtype(taken: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Call `torch.where`, or its equivalent for bools, for which onnxruntime has no kernel."""
    if a.dtype == torch.bool:
        return (taken & a) | (torch.logical_not(taken) & b)
    return torch.where(taken, a, b)
