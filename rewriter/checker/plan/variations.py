"""Calls near a given one, which need no knowledge of what its arguments mean."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from rewriter.checker.calls import Call, map_tensors
from rewriter.checker.steps import Step

Variants = Iterator[tuple[str, torch.Tensor]]


def named_tensors(call: Call) -> list[tuple[str, torch.Tensor]]:
    """Return each tensor with the name of its argument, in the order of `call.tensors`."""
    found: list[tuple[str, torch.Tensor]] = []
    for name, value in (*((f"argument {i}", value) for i, value in enumerate(call.args)), *call.kwargs.items()):
        map_tensors(value, lambda tensor, name=name: found.append((name, tensor)))  # type: ignore[misc]
    return found


def replaced(call: Call, index: int, tensor: torch.Tensor) -> Call:
    counter = itertools.count()
    return call.map(lambda old: tensor if next(counter) == index else old)


def with_element(tensor: torch.Tensor, value: float) -> torch.Tensor:
    changed = tensor.detach().clone(memory_format=torch.contiguous_format)
    changed.view(-1)[-1] = value
    return changed


def other_values(call: Call, limits: Sequence[int] = (), floats_only: bool = False) -> Iterator[Step]:
    """Change one argument at a time. Every value stays finite."""
    for index, (name, tensor) in enumerate(named_tensors(call)):
        if not tensor.numel() or tensor.is_complex():
            continue
        if tensor.is_floating_point() and not _is_mask(tensor):
            variants = _floats(tensor.detach())
        elif floats_only:
            continue
        else:
            variants = _masks(tensor) if _is_mask(tensor) else _integers(tensor, limits)
        for label, variant in variants:
            yield Step(f"{name} {label}", replaced(call, index, variant))


def other_flags(call: Call) -> Iterator[Step]:
    for index, value in enumerate(call.args):
        if isinstance(value, bool):
            args = (*call.args[:index], not value, *call.args[index + 1 :])
            yield Step(f"argument {index} flipped", Call(args, call.kwargs))
    for name, value in call.kwargs.items():
        if isinstance(value, bool):
            yield Step(f"{name}={not value}", call.given(**{name: not value}))


def other_sizes(call: Call, limits: Sequence[int]) -> Iterator[Step]:
    """Cut or repeat the first and the second axis, in all arguments that agree on its size."""
    first = next((tensor for tensor in call.tensors if tensor.dim() and tensor.numel()), None)
    if first is None:
        return
    for axis, old in enumerate(first.shape[:2]):
        most = min(600, 2**20 * old // first.numel())
        near = [n for limit in limits if limit <= most for n in (limit, limit + 1)]
        for new in dict.fromkeys([1, old + 1, *near, 3 * old if old <= 200 else old, max(1, old - 1)]):
            if new != old:
                yield Step(f"axis {axis} of size {new}", _resized(call, axis, old, new))


def _resized(call: Call, axis: int, old: int, new: int) -> Call:
    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() <= axis or tensor.shape[axis] != old:
            return tensor
        return tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)

    return call.map(resize)


def _is_mask(tensor: torch.Tensor) -> bool:
    is_binary = bool(((tensor == 0) | (tensor == 1)).all())
    return is_binary and (not tensor.is_floating_point() or 0 < int(tensor.sum()) < tensor.numel())


def _floats(tensor: torch.Tensor) -> Variants:
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
    yield "set to zero", torch.zeros_like(tensor)
    yield "negated", -tensor
    yield "made positive", tensor.abs()
    yield "made negative", -tensor.abs()
    yield "drawn anew", noise
    yield "between 0 and 1", noise.sigmoid()
    yield "rounded", (2 * tensor).round()
    yield "set to one", torch.ones_like(tensor)
    yield "with one zero", with_element(tensor, 0.0)
    yield "plus 5", tensor + 5
    for factor in (1e-4, 0.1, 10, 300):
        yield f"times {factor:g}", tensor * factor
    if tensor.dim() > 1:
        yield "with a row of zeros", torch.cat([torch.zeros_like(tensor[:1]), tensor[1:]])


def _masks(tensor: torch.Tensor) -> Variants:
    ones = torch.ones_like(tensor)
    yield "set to one", ones
    yield "set to zero", torch.zeros_like(tensor)
    yield "inverted", (tensor == 0).to(tensor)
    yield "with only its last element zero", with_element(ones, 0)
    if tensor.dim():
        yield "with a zero at the start of its last row", with_element(ones, 0).flip(-1)
        yield "reversed", tensor.flip(-1)


def _integers(tensor: torch.Tensor, limits: Sequence[int]) -> Variants:
    yield "set to zero", torch.zeros_like(tensor)
    yield "plus 1", tensor + 1
    yield "plus 7", tensor + 7
    yield "halved", tensor // 2
    if tensor.dim():
        yield "reversed", tensor.flip(-1)
    for limit in limits:
        if int(tensor.max()) < limit <= min(8192, torch.iinfo(tensor.dtype).max - 9):
            for end in (limit - 1, limit, limit + 9, limit + 2):
                yield f"moved up to {end}", tensor + (end - tensor.max())
            yield "as it was", tensor
