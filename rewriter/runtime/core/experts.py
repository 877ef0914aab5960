"""Runs each row through its own expert, in a graph whose size does not grow with the number of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import guard_or_false

from rewriter.runtime.core.capturing import dynamo_captures_sizes
from rewriter.runtime.core.internals import dynamo_shape_env, is_exporting
from rewriter.runtime.core.like_experts import StackedExpert
from rewriter.runtime.core.stacks import STACKS, stack_all

_MAX_ROW_BY_ROW = 1 << 22
"""Below this many multiplications, a loop costs more than reading the weights once for each row."""
_MAX_SEPARATE_LOOPS = 16
"""Up to this many experts, the graph may hold a loop for each."""


@torch.compiler.assume_constant_result
def _has_stacks() -> bool:
    """Bring the stacks up to date, unless this is a strict export."""
    if not is_exporting():
        stack_all(dynamo_shape_env())
    return not is_exporting()


def can_stack(experts: Any, count: Any) -> bool:
    """Return whether torch.compile runs this call for inference on `count` like experts: `False` in eager mode."""
    if not torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    if experts.training or not hasattr(experts, STACKS) or not guard_or_false(count == len(experts)):
        return False
    if not _has_stacks() or not experts._stacks.layers or len(experts._stacks.modules) != len(experts):
        return False
    stacks = experts._stacks
    # These reads make the compiled code notice an expert, or a layer of one, that is replaced later.
    for expert, modules in zip(experts, stacks.modules):  # noqa: B905
        if expert is not modules[0] or any([child not in modules for child in expert._modules.values()]):
            return False
    return not torch.is_autocast_enabled(next(iter(stacks.layers.values()))[0].device.type)


def every_index(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the indices of all elements, as `nonzero(as_tuple=True)` would if none were zero, with static shapes."""
    ranges = [torch.arange(size, device=tensor.device) for size in tensor.shape]
    return tuple([grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij")])


def where_rows(condition: torch.Tensor, rows: torch.Tensor, other: Any) -> torch.Tensor:
    """Call `torch.where` with one condition for each row."""
    return torch.where(condition.view(-1, *[1] * (rows.dim() - 1)), rows, other)


def stacked(experts: Any, ids: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that computes `experts[ids[i]](rows[i])` for each row. Use it only where `can_stack` holds."""
    layers, ids = experts._stacks.layers, ids.flatten().long()

    def expert(rows: torch.Tensor, linear: Any) -> torch.Tensor:
        return StackedExpert(experts[0], "", layers, linear)(rows)

    def run(rows: torch.Tensor) -> torch.Tensor:
        torch._check(rows.dim() == 2 and rows.shape[0] == ids.shape[0])
        weights = [weight for weight, _ in layers.values()]
        _require_shared(experts[0], *next(iter(layers.items())))
        if len(ids) <= len(experts) or len(ids) * sum([weight[0].numel() for weight in weights]) <= _MAX_ROW_BY_ROW:
            return expert(rows, lambda x, weight, bias: _row_by_row(x, weight, bias, ids))
        ordered, order = ids.sort()
        ends = (ids[:, None] <= torch.arange(len(experts), device=ids.device)).sum(0)
        if all([_takes_grouped_product(weight) for weight in weights]):
            result = expert(rows[order], lambda x, weight, bias: _grouped(x, weight, bias, ordered, ends))
            return torch.empty_like(result).index_copy(0, order, result)
        if not dynamo_captures_sizes() and len(ids) <= 8 * len(experts):  # Neighbours find their weights in the cache.
            result = expert(rows[order], lambda x, weight, bias: _row_by_row(x, weight, bias, ordered))
            return torch.empty_like(result).index_copy(0, order, result)
        like = expert(rows[:1], lambda x, weight, _: F.linear(x, weight[0]))
        result = like.new_zeros(len(ids) + 1, like.shape[1])  # The last row takes the padding.
        static = _loop_per_expert if len(experts) <= _MAX_SEPARATE_LOOPS else _batched_loop
        loop = _expert_by_expert if dynamo_captures_sizes() else static
        return loop(expert, rows, result, ordered, order, ends)[:-1]

    return run


def _require_shared(first: Any, path: str, stacks: tuple[torch.Tensor, Any]) -> None:
    """Assert on one row that a weight still equals its stack: no guard sees an assignment to `.data`."""
    weight = first.get_submodule(path[1:]).weight[0]
    is_same = (weight == stacks[0][0, 0]) | weight.isnan()
    torch._assert_async(is_same.all(), "the weights of the experts were replaced: call torch.compiler.reset()")


def _row_by_row(x: torch.Tensor, weight: torch.Tensor, bias: Any, ids: torch.Tensor) -> torch.Tensor:
    """Multiply each row by its expert's weight. Inductor fuses the indexing into the sum, and copies no weight."""
    wide = torch.promote_types(x.dtype, torch.float32)
    result = (weight[ids].to(wide) * x[:, None].to(wide)).sum(-1)
    return (result if bias is None else result + bias[ids]).to(x.dtype)


def _takes_grouped_product(weight: torch.Tensor) -> bool:
    is_aligned = weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    has_kernel = weight.is_cpu or (weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] >= 8)
    return hasattr(F, "grouped_mm") and weight.dtype == torch.bfloat16 and is_aligned and has_kernel


def _grouped(x: torch.Tensor, weight: torch.Tensor, bias: Any, ids: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    result = F.grouped_mm(x.contiguous(), weight.mT, offs=ends.int())
    return result if bias is None else result + bias[ids]


def _expert_by_expert(
    expert: Any, rows: torch.Tensor, result: torch.Tensor, ids: torch.Tensor, order: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """Run one iteration for each expert that has rows, on views of its weights. It needs unbacked sizes."""

    def step(start: torch.Tensor, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = ids.index_select(0, start[None])
        end = ends[chosen][0]
        index, count = chosen.item(), (end - start).item()
        torch._check(index >= 0)
        torch._check(index < ends.shape[0])
        torch._check(count >= 1)
        places = order[torch.arange(count, device=order.device) + start]
        done = expert(rows[places], lambda x, w, bias: F.linear(x, w[index], None if bias is None else bias[index]))
        return end.clone(), result.index_copy(0, places, done)

    return torch.while_loop(lambda start, _: start < ends[-1], step, (ids.new_zeros(()), result))[1]


def _loop_per_expert(
    expert: Any, rows: torch.Tensor, result: torch.Tensor, ids: torch.Tensor, order: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """Give each expert a loop of its own, which takes its rows in blocks of static size."""
    capacity, starts = min(max(4, ids.shape[0] // ends.shape[0]), 64), F.pad(ends[:-1], (1, 0))
    for index in range(ends.shape[0]):
        end = ends[index].clone()

        def linear(x: torch.Tensor, weight: torch.Tensor, bias: Any, index: int = index) -> torch.Tensor:
            return F.linear(x, weight[index], None if bias is None else bias[index])

        def step(start: torch.Tensor, result: torch.Tensor, end: Any = end, linear: Any = linear) -> Any:
            places = start + torch.arange(capacity, device=order.device)
            sources = order[places.clamp(max=order.shape[0] - 1)]
            targets = torch.where(places < end, sources, order.shape[0])
            return start + capacity, result.index_copy(0, targets, expert(rows[sources], linear))

        result = torch.while_loop(lambda start, _, end=end: start < end, step, (starts[index].clone(), result))[1]
    return result


def _batched_loop(
    expert: Any, rows: torch.Tensor, result: torch.Tensor, ids: torch.Tensor, order: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """Run one loop with static shapes, in which all experts take their next few rows in one batched product."""
    count, capacity = ends.shape[0], max(4, 3 * ids.shape[0] // (2 * ends.shape[0]))

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        product = x.reshape(count, -1, x.shape[1]) @ weight.mT
        return (product if bias is None else product + bias[:, None]).flatten(0, 1)

    def step(starts: torch.Tensor, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        places = starts[:, None] + torch.arange(capacity, device=order.device)
        sources = order[places.clamp(max=order.shape[0] - 1)]
        targets = torch.where(places < ends[:, None], sources, order.shape[0])
        return starts + capacity, result.index_copy(0, targets.flatten(), expert(rows[sources.flatten()], linear))

    return torch.while_loop(lambda starts, _: (starts < ends).any(), step, (F.pad(ends[:-1], (1, 0)), result))[1]
