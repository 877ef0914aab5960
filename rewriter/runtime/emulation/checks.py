"""Input checks on proxies, which stay in the graph. ONNX and jax have no assertions, and drop them."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.emulation.predicates import negate_truth, truth


def emulated_assert_true(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a traced tensor or a proxy, assert it in the graph and return `True`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return taken
    if not under_jax():
        torch._assert_async(taken, message)
    return True


def emulated_assert_false(test: Any, message: str) -> bool:
    """Return `bool(test)`. For a traced tensor or a proxy, assert its negation in the graph and return `False`."""
    taken = truth(test)
    return taken if isinstance(taken, bool) else not emulated_assert_true(negate_truth(taken), message)
