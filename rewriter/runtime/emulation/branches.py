"""Branches: a Python `if` in eager mode, control flow in the graph while tracing.

An arm is a function of `operands`. `mutates` holds the positions of the operands that an arm changes in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.control import Arm, can_run_in_place_arms, run_either, run_if, run_in_place_arms
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.predicates import negate_truth, truth
from rewriter.runtime.emulation.selection import detach_unless, select
from rewriter.runtime.emulation.structure import MutableProxy
from rewriter.runtime.fx.choices import fx_both_arms
from rewriter.runtime.fx.recording import fx_is_proxy, fx_is_running


def cond(
    test: Any,
    if_true: Arm,
    if_false: Arm,
    operands: Sequence[Any] = (),
    *,
    mutates: Sequence[int] = (),
    uneven: bool = False,
    draws: bool = False,
    void: bool = False,
) -> Any:
    """Run one of two arms: an `if` in eager mode, `torch.cond` or `jax.lax.cond` while tracing.

    `uneven` allows results that `torch.cond` rejects, such as numbers, or `None` on one side.
    `draws` says that an arm draws random numbers, and `void` that the arms return nothing.
    """
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true(*operands) if taken else if_false(*operands)
    if fx_is_proxy(taken) and (results := fx_both_arms(taken, if_true, if_false, operands, mutates)):
        return results[0]
    if void and mutates and not uneven and can_run_in_place_arms(operands, mutates):
        return written_back((None, run_in_place_arms(taken, if_true, if_false, operands, mutates)), operands, mutates)
    if_true, if_false = on_copies(if_true, mutates, draws), on_copies(if_false, mutates, draws)
    if uneven or not (torch.compiler.is_compiling() or under_jax()):
        result = select(taken, run_if(taken, if_true, operands), run_if(negate_truth(taken), if_false, operands))
    else:
        result = run_either(taken, if_true, if_false, operands)
    return written_back(result, operands, mutates)


def where(test: Any, if_true: Arm, if_false: Arm, operands: Sequence[Any] = (), *, mutates: Sequence[int] = ()) -> Any:
    """Run one of two arms that are cheap and cannot fail. While tracing, run both and pick with `torch.where`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true(*operands) if taken else if_false(*operands)
    if mutates and fx_is_proxy(taken) and (results := fx_both_arms(taken, if_true, if_false, operands, mutates)):
        return results[0]
    first = on_copies(if_true, mutates)(*detach_unless(taken, tuple(operands)))
    second = on_copies(if_false, mutates)(*detach_unless(negate_truth(taken), tuple(operands)))
    return written_back(select(taken, first, second), operands, mutates)


def when(
    taken: Any, arm: Arm, operands: Sequence[Any] = (), *, mutates: Sequence[int] = (), draws: bool = False
) -> Any:
    """Run `arm`, part of a branch. While tracing, run it only where `taken` holds, and give placeholders elsewhere.

    `taken` is the result of `truth` for the test of the branch.
    """
    if isinstance(taken, bool):
        return arm(*operands)
    result, changed = run_if(taken, on_copies(arm, mutates, draws), operands)
    kept = select(taken, changed, [operands[index] for index in mutates])
    return written_back((result, kept), operands, mutates)


def draw(taken: Any, sampler: Arm, *args: Any, **kwargs: Any) -> Any:
    """Call a random sampler. While tracing, advance the generator only where `taken` holds."""
    if isinstance(taken, bool):
        return sampler(*args, **kwargs)
    if fx_is_proxy(taken):
        raise Untraceable("torch.fx would draw these random numbers even where the branch is not taken")
    detached = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
    return run_if(taken, lambda *args: sampler(*args, **kwargs), detached)


def drop(taken: Any, dropout: Arm, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call `dropout`. While tracing, draw its mask only where `taken` holds, and so that backward reuses it."""
    if isinstance(taken, bool):
        return dropout(tensor, *args, **kwargs)
    return tensor * draw(taken, dropout, torch.ones_like(tensor), *args, **kwargs)


def both(first: Any, second: Arm, *, guarded: bool = False, value: bool = False) -> Any:
    """Return `first and second()`. If `first` is traced, compute that in the graph.

    `guarded` says that `second` must not run needlessly. Unless `value` is set, only the result's truth is kept.
    """
    taken = truth(first)
    if isinstance(taken, bool):
        return second() if taken else first
    other = _second_operand(taken, second, guarded, value)
    if value and not (other is False and isinstance(first, Number) and first.tensor.dtype == torch.bool):
        return select(taken, other, first)
    return False if other is False else Number(taken if other is True else taken & other)


def either(first: Any, second: Arm, *, guarded: bool = False, value: bool = False) -> Any:
    """Return `first or second()`. If `first` is traced, compute that in the graph. The options are those of `both`."""
    taken = truth(first)
    if isinstance(taken, bool):
        return first if taken else second()
    other = _second_operand(negate_truth(taken), second, guarded, value)
    if value:
        return select(taken, first, other)
    return True if other is True else Number(taken if other is False else taken | other)


def _second_operand(needed: Any, second: Arm, guarded: bool, value: bool) -> Any:
    compute = second if value else lambda: truth(second())
    return run_if(needed, compute, ()) if guarded else compute()


def on_copies(arm: Arm, mutates: Sequence[int], draws: bool = False) -> Arm:
    """Wrap `arm` so that it changes copies of the operands, and returns them beside its result."""

    def run(*operands: Any) -> tuple[Any, list[Any]]:
        if (mutates or draws) and fx_is_running():
            raise Untraceable("torch.fx would run this branch always, and it draws random numbers or writes in place")
        copies = [_writable_copy(item) if index in mutates else item for index, item in enumerate(operands)]
        result = arm(*copies)
        if draws and torch.is_grad_enabled() and torch.compiler.is_compiling() and not is_exporting():
            raise Untraceable("torch.cond draws its random numbers again in backward; compile under torch.no_grad()")
        return result, [copies[index] for index in mutates]

    return run


def _writable_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, MutableProxy):
        return type(value)(*value.parts())
    if type(value) is dict:
        return {key: _writable_copy(item) if isinstance(item, MutableProxy) else item for key, item in value.items()}
    if type(value) is list:
        return value.copy()
    if value is None or isinstance(value, (bool, int, float, str, tuple, Number)):
        return value
    raise Untraceable(f"a branch on tensor values changes a {type(value).__name__} in place")


def written_back(outcome: Any, operands: Sequence[Any], mutates: Sequence[int]) -> Any:
    """Copy the changed operands that `on_copies` returned into the real ones, and return the arm's result."""
    result, changed = outcome
    for index, value in zip(mutates, changed, strict=True):
        target = operands[index]
        if isinstance(target, torch.nn.Parameter):  # The arm can only have changed it outside autograd.
            target.detach().copy_(value.detach())
        elif isinstance(target, torch.Tensor):
            target.copy_(value)
        elif isinstance(target, list):
            target[:] = value
        elif isinstance(target, dict):
            target.update(value)
        elif isinstance(target, MutableProxy):
            target.become(value)
    return result
