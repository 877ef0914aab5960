"""A branch on a tensor's value, whose results are plain tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting, repair_dynamo_branches
from rewriter.runtime.core.literals import rebuild_literals
from rewriter.runtime.core.tracers import as_predicate, is_abstract, jax_environment


def tensor_cond(
    test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """Run one of two pure functions: an `if` in eager mode, `torch.cond` or `jax.lax.cond` while tracing.

    Each takes `operands`, and returns a tensor or a tuple of tensors.
    """
    if not is_abstract(test):
        return if_true(*operands) if test else if_false(*operands)
    taken = as_predicate(test)
    if torch.compiler.is_compiling():
        inputs = _branch_input(tuple(operands))
        branches = [lambda branch=branch: _branch_output(branch(*inputs())) for branch in (if_true, if_false)]
        return _map_results(_branch_result, lifted_cond(taken, *branches))
    if (environment := jax_environment()) is not None:
        as_array = functools.partial(as_jax_array, environment)
        branches = [lambda branch=branch: _map_results(as_array, branch(*operands)) for branch in (if_true, if_false)]
        return environment.j2t_iso(sys.modules["jax"].lax.cond(taken.jax(), *branches))
    # torch.fx and torch.jit.trace have no control flow. Unlike `torch.where`, stacking rejects unequal shapes.
    index = taken.long().reshape(1)
    return _map_results(
        lambda *pair: torch.stack(pair).index_select(0, index)[0], if_false(*operands), if_true(*operands)
    )


def _map_results(function: Callable[..., Any], *results: Any) -> Any:
    if isinstance(results[0], tuple):
        return tuple([function(*items) for items in zip(*results, strict=True)])
    return function(*results)


def as_jax_array(environment: Any, tensor: torch.Tensor) -> Any:
    return tensor.jax() if hasattr(type(tensor), "jax") else environment.t2j_copy(tensor)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy `tensor` to contiguous memory: `torch.cond` rejects aliases, and results that differ in strides."""
    return tensor.clone(memory_format=torch.contiguous_format)


def is_differentiable(tensor: torch.Tensor) -> bool:
    """Return whether the dtype of `tensor` can have gradients."""
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_static(shape: tuple[Any, ...]) -> bool:
    return not torch.compiler.is_dynamo_compiling() and all([type(size) is int for size in shape])


def has_backward() -> bool:
    return torch.is_grad_enabled() and not is_exporting()


def _branch_input(operand: Any) -> Callable[[], Any]:
    """Return a function that gives a copy of `operand`, and of the tensors in it, inside a branch."""
    if type(operand) in (tuple, list, dict):
        items = [_branch_input(item) for item in (operand.items() if isinstance(operand, dict) else operand)]
        return lambda: type(operand)([get() for get in items])
    if not isinstance(operand, torch.Tensor):
        return lambda: operand
    copy, shape = private_copy(operand), tuple(operand.shape)
    if is_exporting():  # Inside a branch export takes even static sizes for dynamic.
        return (lambda: copy.view(shape)) if is_static(shape) else lambda: copy
    # Inductor may change the strides of any input but a vector. `* 1` makes the gradient contiguous.
    vector = copy.flatten()
    return lambda: (vector * 1 if vector.requires_grad else vector).view(shape)


def _branch_output(result: Any) -> Any:
    result = _map_results(private_copy, result)
    if not has_backward() or not any(map(is_differentiable, result if isinstance(result, tuple) else [result])):
        return result
    return _map_results(lambda t: t if t.is_floating_point() else {str(t.dtype): as_floats(t)}, result)


def _branch_result(item: Any) -> torch.Tensor:
    if not isinstance(item, dict):
        return item
    ((dtype, floats),) = item.items()
    return from_floats(floats, getattr(torch, dtype.removeprefix("torch.")))


def as_floats(tensor: torch.Tensor) -> torch.Tensor:
    """Encode `tensor` as floats, bit for bit: `torch.cond` has a backward only if all its results are floats."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() else tensor.long().view(torch.float64)


def from_floats(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return torch.view_as_complex(tensor) if dtype.is_complex else tensor.detach().view(torch.int64).to(dtype)


_repair_dynamo = torch.compiler.assume_constant_result(repair_dynamo_branches)


def keeping_writes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `torch.cond`, `torch.while_loop` or one of their functions, so that dynamo keeps later attribute writes."""

    def run(*args: Any) -> Any:
        _repair_dynamo()
        result = function(*args)
        _repair_dynamo()
        return result

    return run


def lifted_cond(taken: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Call `torch.cond` on two closures."""
    result = keeping_writes(torch.cond)(taken, keeping_writes(if_true), keeping_writes(if_false), ())
    rebuild_literals()
    return result
