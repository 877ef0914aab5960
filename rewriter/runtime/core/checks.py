"""Input checks that stay in the graph. ONNX and jax have no assertions, and drop them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import as_predicate, is_abstract, under_jax


def assert_true(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a traced tensor, assert it in the graph and return `True`."""
    if not is_abstract(test):
        return True if test else False
    if not hasattr(type(test), "jax"):  # jax has no assertions.
        torch._assert_async(as_predicate(test), message)
    return True


def assert_false(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a traced tensor, assert its negation in the graph and return `False`."""
    if not is_abstract(test):
        return True if test else False
    if not hasattr(type(test), "jax"):  # jax has no assertions.
        torch._assert_async(as_predicate(test).logical_not(), message)
    return False


def traced_check(check: Callable[..., None], position: int = 0) -> Callable[..., None]:
    """Wrap a `torch._check` function so that a traced condition, at `position`, is asserted in the graph."""

    def run(*args: Any, **kwargs: Any) -> None:
        condition = args[position]
        if is_abstract(condition):
            tensor = condition if isinstance(condition, torch.Tensor) else (condition != 0) & torch.tensor(True)
            assert_true(tensor.all(), "an input check failed")
        elif isinstance(condition, torch.Tensor) and under_jax():
            check(*args[:position], torch.tensor(bool(condition.all())), *args[position + 1 :], **kwargs)
        elif isinstance(condition, (bool, torch.SymBool, torch.Tensor)):
            check(*args, **kwargs)
        else:  # An object that holds its truth value in a tensor offers it as `as_test()`.
            test = condition.as_test() if hasattr(type(condition), "as_test") else condition
            assert_true(test, "an input check failed")

    return run
