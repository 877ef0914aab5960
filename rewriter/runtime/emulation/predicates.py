"""Truth values: a Python bool in eager mode, a 0-d bool tensor while tracing."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import is_abstract
from rewriter.runtime.emulation.dispatch import Operand, holds_proxy, proxies_in
from rewriter.runtime.emulation.number import MixedNumber, Number, scalar_tensor
from rewriter.runtime.emulation.structure import Proxy
from rewriter.runtime.fx.recording import fx_flag, fx_invoke, fx_tracer_in


def truth(test: Any) -> Any:
    """Return `bool(test)`, or a 0-d bool tensor if `test` is traced."""
    if isinstance(test, bool):
        return True if test else False  # Under dynamo this also turns a symbolic bool into a real one.
    if isinstance(test, Proxy):
        test = test.as_test()
    if not is_abstract(test):
        return True if test else False
    if not isinstance(test, torch.Tensor):
        return fx_flag(test)
    test = test if test.dtype == torch.bool else test != 0
    return test if test.dim() == 0 else test.reshape(())


def negate_truth(taken: Any) -> Any:
    """Negate a result of `truth`: a Python bool in eager mode, or a 0-d bool tensor while tracing."""
    return not taken if isinstance(taken, bool) else torch.logical_not(taken)


def negate(test: Any) -> Any:
    """Return `not test`, or a proxy for that bool if `test` is traced."""
    taken = negate_truth(truth(test))
    return taken if isinstance(taken, bool) else Number(taken)


def identical(value: Any, flag: bool) -> Any:
    """Return `value is flag`, or a proxy for that bool if `value` was read from a traced tensor."""
    if not isinstance(value, Number) or bool not in value.types():
        return value is flag
    is_equal = value.tensor.to(torch.int64) == int(flag)
    return Number(is_equal & (value.category == 0) if isinstance(value, MixedNumber) else is_equal)


def contains(container: Any, item: Any) -> Any:
    """Return `item in container`, or a proxy for that bool if either holds traced values."""
    if fx_tracer_in(container, item) is not None:
        return fx_invoke("operator.contains", (container, item), {})
    if isinstance(container, Operand):
        return container.has_member(item)
    if isinstance(container, (list, tuple)) and holds_proxy(container) and isinstance(item, (bool, int, float)):
        item = scalar_tensor(item, proxies_in(container)[0].plain().device)
    if isinstance(item, Operand):
        item = item.plain()
    if is_abstract(container):
        return Number((container == item).any())
    if not is_abstract(item):
        return item in container
    if isinstance(container, torch.Tensor):
        return Number((container.to(item.device) == item).any())
    found = torch.zeros((), dtype=torch.bool, device=item.device)
    for member in container:
        found = found | truth(item == (member.tensor if isinstance(member, Number) else member))
    return Number(found)
