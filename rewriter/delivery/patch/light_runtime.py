"""Shorter forms of the runtime's helpers, for a patch in which only tensors pass through them.

This module is never imported. `helpers.py` lays its definitions over those of the runtime, which cuts the stand-ins
for Python numbers, lists and ragged tensors out of the bundle. What is left out raises while tracing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.control import run_either
from rewriter.runtime.selection import gated
from rewriter.runtime.structure import UNBOUND, Untraceable
from rewriter.runtime.tracers import is_abstract, under_jax


class Number:
    """While tracing, a number that tensor values decide is just its 0-d tensor."""

    def __new__(cls, tensor: torch.Tensor) -> Any:
        return tensor


def truth(test: Any) -> Any:
    """`bool(test)`, or a 0-d bool tensor where the value cannot be read."""
    if is_abstract(test):
        return (test if test.dtype == torch.bool else test != 0).reshape(())
    return True if test else False


def opposite(taken: Any) -> Any:
    return not taken if isinstance(taken, bool) else torch.logical_not(taken)


def negate(test: Any) -> Any:
    """`not test`."""
    return opposite(truth(test))


def both(first: Any, second: Callable[[], Any]) -> Any:
    """The truth of `first and second()`."""
    taken = truth(first)
    if isinstance(taken, bool):
        return second() if taken else False
    other = truth(second())
    return (taken if other else False) if isinstance(other, bool) else taken & other


def either(first: Any, second: Callable[[], Any]) -> Any:
    """The truth of `first or second()`."""
    taken = truth(first)
    if isinstance(taken, bool):
        return True if taken else second()
    other = truth(second())
    return (True if other else taken) if isinstance(other, bool) else taken | other


def where(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """Run one of two cheap functions. While tracing both run, and `torch.where` picks."""
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true(*operands) if taken else if_false(*operands)
    return select(taken, if_true(*gated(taken, tuple(operands))), if_false(*gated(opposite(taken), tuple(operands))))


def cond(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """Run one of two functions: under `torch.cond` when compiling, and `jax.lax.cond` under torchax."""
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true(*operands) if taken else if_false(*operands)
    if torch.compiler.is_compiling() or under_jax():
        return run_either(taken, if_true, if_false, operands)
    raise Untraceable("this tracer cannot record a branch on tensor values")


def select(test: Any, a: Any, b: Any) -> Any:
    """`a if test else b`. While tracing, each pair of tensors goes through `torch.where`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return a if taken else b
    if a is UNBOUND or b is UNBOUND:
        return b if a is UNBOUND else a
    if type(a) in (tuple, list) and type(a) is type(b) and len(a) == len(b):
        return type(a)([select(taken, x, y) for x, y in zip(a, b, strict=True)])
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return _merge_tensors(taken, a, b)
    if type(a) is type(b) and a == b:
        return a
    a, b = [torch.full((), n, device=taken.device) if isinstance(n, (int, torch.SymInt)) else n for n in (a, b)]
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        raise Untraceable(f"tensor values choose between a {type(a).__name__} and a {type(b).__name__} that differ")
    return _merge_tensors(taken, a, b)


def _merge_tensors(taken: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # torch.where would promote and broadcast, and so hand one side a tensor that it never had.
    if a.dtype != b.dtype or a.shape != b.shape:
        raise Untraceable("tensor values choose between tensors that differ in dtype or shape")
    if under_jax():
        a, b = a.to(taken.device), b.to(taken.device)
    return (taken & a) | (~taken & b) if a.dtype == torch.bool else torch.where(taken, a, b)
