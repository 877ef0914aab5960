"""Input checks that stay in the graph. ONNX and jax have no assertions, and drop them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.fx.recording import fx_invoke, fx_is_proxy
from rewriter.runtime.predicates import opposite, truth
from rewriter.runtime.tracers import is_abstract, under_jax


def holds(test: Any, message: str) -> bool:
    """`bool(test)`. Where that cannot be read, the graph asserts it, and the answer is `True`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return taken
    if not under_jax():
        torch._assert_async(taken, message)
    return True


def rejects(test: Any, message: str) -> bool:
    """`bool(test)`. Where that cannot be read, the graph asserts the opposite, and the answer is `False`."""
    taken = truth(test)
    return taken if isinstance(taken, bool) else not holds(opposite(taken), message)


def traced_check(check: Callable[..., None], position: int = 0) -> Callable[..., None]:
    """One of torch's `_check` functions, whose condition is the argument at `position`, for every tracer."""

    def run(*args: Any, **kwargs: Any) -> None:
        condition = args[position]
        if fx_is_proxy(condition):
            holds(fx_invoke("torch.as_tensor", (condition,), {}).all(), "an input check failed")
        elif is_abstract(condition):
            holds(condition.all(), "an input check failed")
        elif isinstance(condition, torch.Tensor) and under_jax():
            check(*args[:position], torch.tensor(bool(condition.all())), *args[position + 1 :], **kwargs)
        elif isinstance(condition, (bool, torch.SymBool, torch.Tensor)):
            check(*args, **kwargs)
        else:
            holds(condition, "an input check failed")

    return run
