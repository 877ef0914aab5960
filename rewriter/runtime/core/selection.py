"""A branch on a tensor's value whose arms are so cheap that a graph runs both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.tracers import as_predicate, is_abstract, under_jax
from rewriter.runtime.core.untraceable import Untraceable


def tensor_where(
    test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """Run one of two cheap functions, which return a tensor or a tuple of tensors.

    This is an `if` in eager mode. While tracing both run, and `torch.where` picks.
    """
    if not is_abstract(test):
        return if_true(*operands) if test else if_false(*operands)
    taken = as_predicate(test)
    first = if_true(*[_with_gradient_if(taken, operand) for operand in operands])
    second = if_false(*[_with_gradient_if(~taken, operand) for operand in operands])
    if isinstance(first, tuple):
        return tuple([_pick(taken, a, b) for a, b in zip(first, second, strict=True)])
    return _pick(taken, first, second)


def _with_gradient_if(taken: torch.Tensor, operand: Any) -> Any:
    """The arm that is not taken may have NaN for a gradient, which must not reach its operands."""
    if type(operand) in (tuple, list):
        return type(operand)([_with_gradient_if(taken, item) for item in operand])
    if type(operand) is dict:
        return {key: _with_gradient_if(taken, item) for key, item in operand.items()}
    if not isinstance(operand, torch.Tensor) or not operand.is_floating_point():
        return operand
    # jax differentiates whatever it traces, and `requires_grad` says nothing there.
    if under_jax():
        operand = operand.to(taken.device)
    elif not operand.requires_grad:
        return operand
    return torch.where(taken, operand, operand.detach())


def _pick(taken: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # torch.where would promote and broadcast, and so hand one side a tensor that it never had.
    if a.dtype != b.dtype or a.shape != b.shape:
        raise Untraceable("tensor values choose between tensors that differ in dtype or shape")
    if under_jax():
        a, b = a.to(taken.device), b.to(taken.device)
    return (taken & a) | (~taken & b) if a.dtype == torch.bool else torch.where(taken, a, b)
