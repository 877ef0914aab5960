"""A branch on a tensor's value, whose results are plain tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import merge_dynamo_side_effects
from rewriter.runtime.core.tracers import as_predicate, is_abstract, jax_environment


def tensor_cond(
    test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """Run one of two pure functions, which return a tensor or a tuple of tensors.

    This is an `if` in eager mode, `torch.cond` when compiling, and `jax.lax.cond` under torchax.
    """
    if not is_abstract(test):
        return if_true(*operands) if test else if_false(*operands)
    taken = as_predicate(test)
    if torch.compiler.is_compiling():
        inputs = [_branch_input(operand) for operand in operands]
        result = lifted_cond(
            taken,
            lambda: _branch_output(if_true(*[get() for get in inputs])),
            lambda: _branch_output(if_false(*[get() for get in inputs])),
        )
        return _map_results(_from_float_bits, result)
    if (environment := jax_environment()) is not None:

        def on_arrays(branch: Callable[..., Any]) -> Any:
            return lambda: _map_results(lambda tensor: as_jax_array(environment, tensor), branch(*operands))

        return environment.j2t_iso(sys.modules["jax"].lax.cond(taken.jax(), on_arrays(if_true), on_arrays(if_false)))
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


def has_backward() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def _branch_input(operand: Any) -> Callable[[], Any]:
    """Return a function that gives a copy of `operand` inside a branch."""
    if not isinstance(operand, torch.Tensor):
        return lambda: operand
    copy = private_copy(operand)
    if torch.compiler.is_exporting():
        return lambda: copy
    # Inductor may change the strides of any input but a vector. `* 1` makes the gradient contiguous.
    vector, shape = copy.flatten(), tuple(copy.shape)
    return lambda: (vector * 1 if vector.requires_grad else vector).view(shape)


def _branch_output(result: Any) -> Any:
    result = _map_results(private_copy, result)
    if isinstance(result, tuple) and has_backward() and len({t.is_floating_point() for t in result}) > 1:
        return _map_results(_as_float_bits, result)
    return result


def _as_float_bits(tensor: torch.Tensor) -> Any:
    """`torch.cond` has no backward for a mix of float and integer results, so integers cross it as float bits."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    return {str(tensor.dtype).removeprefix("torch."): tensor.long().view(torch.float64)}


def _from_float_bits(item: Any) -> torch.Tensor:
    if not isinstance(item, dict):
        return item
    ((dtype, bits),) = item.items()
    return bits.detach().view(torch.int64).to(getattr(torch, dtype))


@torch.compiler.assume_constant_result
def _sync_dynamo() -> bool:
    merge_dynamo_side_effects()
    return True


def keeping_writes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `torch.cond`, `torch.while_loop` or one of their functions, so that dynamo keeps later attribute writes."""

    def run(*args: Any) -> Any:
        _sync_dynamo()
        result = function(*args)
        _sync_dynamo()
        return result

    return run


def lifted_cond(taken: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Call `torch.cond` on two closures."""
    return keeping_writes(torch.cond)(taken, keeping_writes(if_true), keeping_writes(if_false), ())
