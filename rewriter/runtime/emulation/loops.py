"""Loops whose length depends on tensor values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rewriter.runtime.core.branches import is_differentiable
from rewriter.runtime.emulation.branches import on_copies, when
from rewriter.runtime.emulation.control import Arm, run_while
from rewriter.runtime.emulation.number import MixedNumber, Number, scalar_tensor
from rewriter.runtime.emulation.predicates import truth
from rewriter.runtime.emulation.selection import Maybe, detach_unless, select


def while_loop(
    test: Arm, body: Arm, carried: Sequence[Any], *, mutates: Sequence[int] = (), draws: bool = False
) -> tuple[Any, ...]:
    """Replace `carried` by `body(*carried)` while `test(*carried)` holds, in the graph once the test is traced."""
    carried = tuple(carried)
    taken = truth(test(*carried))
    while taken is True:
        carried = body(*carried)
        taken = truth(test(*carried))
    if taken is False:
        return carried

    # One step outside the loop settles each variable's type: a name may start unbound, or as a Python number.
    first = select(taken, when(taken, body, carried, mutates=mutates, draws=draws), carried)
    first = in_graph_form(first, taken.device)
    going = taken & when(taken, lambda *values: truth(test(*values)), first)

    def step(*values: Any) -> tuple[Any, Any]:
        stepped = on_copies(body, mutates, draws)(*values)[0]
        stepped = tuple([carried_like(new, old) for new, old in zip(stepped, values, strict=True)])
        return carried_like(truth(test(*stepped)), taken), stepped

    # torch.while_loop gives the gradient of one step even if it takes none, so that case is selected around it.
    last = list(select(going, run_while(going, step, detach_unless(going, tuple(first))), tuple(first)))
    for index in mutates:
        if isinstance(carried[index], torch.Tensor):
            last[index] = carried[index].copy_(last[index])
    return tuple(last)


def in_graph_form(values: Sequence[Any], device: Any) -> list[Any]:
    return [Number(scalar_tensor(v, device)) if isinstance(v, (bool, int, float)) else v for v in values]


def carried_like(new: Any, old: Any) -> Any:
    """Convert what an iteration assigns to the form in which the loop carries that variable."""
    if isinstance(old, Maybe) and not isinstance(new, Maybe):
        return select(torch.ones_like(old.present), new, old)
    if isinstance(old, MixedNumber):
        return select(torch.ones_like(old.tensor, dtype=torch.bool), new, old)
    if isinstance(new, Number) and isinstance(old, torch.Tensor):
        return new.tensor.to(old.dtype) if is_differentiable(old) or not new.is_float() else new.tensor
    if not isinstance(new, (bool, int, float)):
        return new
    tensor = old.tensor if isinstance(old, Number) else old
    number = scalar_tensor(new, tensor.device)
    if not number.is_floating_point() or is_differentiable(tensor):
        number = number.to(tensor.dtype)
    return Number(number) if isinstance(old, Number) else number
