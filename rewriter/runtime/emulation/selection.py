"""`torch.where` for whatever a Python variable can hold."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.branches import is_differentiable
from rewriter.runtime.core.selection import choose_tensor, where_of_any_dtype
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import UNBOUND, Untraceable
from rewriter.runtime.emulation.control import run_if
from rewriter.runtime.emulation.dispatch import DECLINED, Deferred, Operand, require
from rewriter.runtime.emulation.number import Number, one_of, scalar_tensor
from rewriter.runtime.emulation.padded import Padded
from rewriter.runtime.emulation.predicates import negate_truth, truth
from rewriter.runtime.emulation.structure import Flagged, Proxy
from rewriter.runtime.fx.recording import fx_is_proxy, fx_pick

_NUMBERS = (bool, int, float, torch.SymInt, Number)


class Maybe(Flagged):
    """`value` where `present` holds, and `None` elsewhere."""

    def plain(self) -> Any:
        raise Untraceable("tensor values decide whether this is None, and it reached code that cannot test that")


class Choice:
    """One of two callables, picked by a traced predicate."""

    def __init__(self, taken: torch.Tensor, if_true: Any, if_false: Any) -> None:
        self.taken = taken
        self.if_true = if_true
        self.if_false = if_false

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = run_if(self.taken, lambda *args: self.if_true(*args, **kwargs), args)
        second = run_if(negate_truth(self.taken), lambda *args: self.if_false(*args, **kwargs), args)
        return _merge(self.taken, first, second)


def select(test: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if test else if_false`. While tracing, each pair of tensors goes through `torch.where`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true if taken else if_false
    return _merge(taken, if_true, if_false)


def is_none(value: Any) -> Any:
    """Return `value is None`, or a proxy for that bool if traced tensor values decide it."""
    return Number(torch.logical_not(value.present)) if isinstance(value, Maybe) else value is None


def is_some(value: Any) -> Any:
    """Return `value is not None`, or a proxy for that bool if traced tensor values decide it."""
    return Number(value.present) if isinstance(value, Maybe) else value is not None


def unwrapped(value: Any) -> Any:
    """Return `value`, which is known not to be `None` here. While tracing, take it out of an optional proxy."""
    return value.value if isinstance(value, Maybe) else value


def attention_mask(mask: Any, *, causal: Any = False, query: Any = None, key: Any = None) -> Any:
    """Return an attention `mask`. While tracing, make an optional one hide nothing where it would be `None`.

    If tensor values decide `causal`, which `scaled_dot_product_attention` takes only as a bool, the mask does that
    work too.
    """
    if isinstance(mask, Maybe):
        mask = where_of_any_dtype(
            mask.present, mask.value, torch.full_like(mask.value, mask.value.dtype == torch.bool)
        )
    causal = truth(causal)
    if isinstance(causal, bool):
        return mask
    rows, columns = [torch.arange(side.shape[-2], device=causal.device) for side in (query, key)]
    visible = (columns <= rows[:, None]) | negate_truth(causal)
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, float("-inf"))


def detach_unless(taken: Any, value: Any) -> Any:
    """Return `value`. While tracing, stop its gradients where `taken` is false: an unused result may send back NaN."""
    if isinstance(taken, bool):
        return value
    if type(value) in (tuple, list):
        return type(value)([detach_unless(taken, item) for item in value])
    if type(value) is dict:
        return {key: detach_unless(taken, item) for key, item in value.items()}
    if isinstance(value, torch.Tensor) and is_differentiable(value) and (value.requires_grad or under_jax()):
        return choose_tensor(taken, value, torch.ones_like(value))
    # Dynamo cannot follow the assignment of an `nn.Buffer` object to an attribute. A view of it is an ordinary tensor.
    return value.view_as(value) if isinstance(value, torch.nn.Buffer) else value


def _merge(taken: Any, a: Any, b: Any) -> Any:
    """Compute `a if taken else b` in the graph, through containers and proxies."""
    if a is UNBOUND or b is UNBOUND:
        return b if a is UNBOUND else a
    if a is None and b is None:
        return None
    if a is None or b is None or isinstance(a, Maybe) or isinstance(b, Maybe):
        return _merge_optional(taken, a, b)
    if fx_is_proxy(taken) and all([isinstance(side, (torch.Tensor, int, float)) for side in (a, b)]):
        return a if a is b else fx_pick(taken, a, b)
    if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
        if type(a) is type(b) and not isinstance(a, Number) and statically_known_true(a == b):
            return a
        first, second = scalar_tensor(a, taken.device), scalar_tensor(b, taken.device)
        dtype = first.dtype if first.is_floating_point() or second.dtype == torch.bool else second.dtype
        value = where_of_any_dtype(taken, first.to(dtype), second.to(dtype))
        return one_of(value, (a, b), lambda *pair: torch.where(taken, *pair))
    if _is_empty_fallback(b, a) or _is_empty_fallback(a, b):
        require(
            taken if _is_empty_fallback(b, a) else negate_truth(taken), "an empty tensor has another rank than usual"
        )
        return a if _is_empty_fallback(b, a) else b
    if isinstance(a, torch.Tensor) and isinstance(b, _NUMBERS):
        return _tensor_or_number(taken, *_as_tensors(a, b))
    if isinstance(a, _NUMBERS) and isinstance(b, torch.Tensor):
        return _tensor_or_number(taken, *_as_tensors(b, a)[::-1])
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return choose_tensor(taken, a, b)
    for side in (a, b):
        if isinstance(side, Deferred) and (merged := side.chosen(taken, a, b)) is not DECLINED:
            return merged
    if isinstance(a, Proxy) and type(a) is type(b):
        return type(a)(*_merge(taken, a.parts(), b.parts()))
    if any([isinstance(side, Operand) and not isinstance(side, Number) for side in (a, b)]):
        simpler = [side.operand() if isinstance(side, Operand) else side for side in (a, b)]
        if all([isinstance(side, _NUMBERS) for side in simpler]):
            return _merge(taken, simpler[0], simpler[1])
    if isinstance(a, Proxy) or isinstance(b, Proxy):
        return _merge(taken, a.plain() if isinstance(a, Proxy) else a, b.plain() if isinstance(b, Proxy) else b)
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)) and len(a) == len(b):
        items = [_merge(taken, x, y) for x, y in zip(a, b, strict=True)]
        return type(a)(*items) if hasattr(type(a), "_fields") else type(a)(items)
    if isinstance(a, dict) and type(a) is type(b) and list(a) == list(b):
        entries = {key: _merge(taken, a[key], b[key]) for key in a}
        return entries if type(a) is dict else type(a)(**entries)
    if type(a) is type(b) and (a == b if isinstance(a, (str, torch.dtype, torch.device)) else a is b):
        return a
    if type(a) is type(b) and hasattr(type(a), "__dataclass_fields__"):
        return type(a)(**{n: _merge(taken, getattr(a, n), getattr(b, n)) for n in type(a).__dataclass_fields__})
    if not torch.compiler.is_compiling() and isinstance(taken, torch.fx.Proxy):
        return fx_pick(taken, a, b)
    if not isinstance(a, (dict, list, tuple)) and callable(a) and callable(b):
        return Choice(taken, a, b)
    raise Untraceable(f"tensor values choose between a {type(a).__name__} and a {type(b).__name__} that differ")


def _is_empty_fallback(blank: Any, other: Any) -> bool:
    """Return whether `blank` is the `empty(0)` of `cat(items) if items else empty(0)`, which the graph rejects."""
    if not isinstance(other, Padded) or not isinstance(blank, torch.Tensor) or blank.dim() != 1:
        return False
    return other.counts[0] is not None and other.dim() > 1 and statically_known_true(blank.shape[0] == 0)


def _merge_optional(taken: Any, a: Any, b: Any) -> Maybe:
    present = [
        side.present if isinstance(side, Maybe) else scalar_tensor(side is not None, taken.device) for side in (a, b)
    ]
    values = [UNBOUND if side is None else unwrapped(side) for side in (a, b)]
    return Maybe(where_of_any_dtype(taken, present[0], present[1]), _merge(taken, values[0], values[1]))


def _tensor_or_number(taken: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    chosen: Any = choose_tensor(taken, a, b)
    chosen._may_be_number = True
    return chosen


def _as_tensors(tensor: torch.Tensor, number: Any) -> tuple[torch.Tensor, torch.Tensor]:
    number = scalar_tensor(number, tensor.device)
    if number.is_floating_point() and not is_differentiable(tensor):
        tensor = tensor.to(torch.get_default_dtype())
    elif tensor.dtype == torch.bool:
        tensor = tensor.to(number.dtype)
    return tensor, number.to(tensor.dtype).expand(tensor.shape)
