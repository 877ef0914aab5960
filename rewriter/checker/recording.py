"""Records eager results, for a comparison between two processes that cannot hold both models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.checker.call_results import seed_all
from rewriter.checker.calls import Call
from rewriter.checker.tracing.flat import tensors_in


def record(function: Callable[..., Any], calls: Sequence[Call]) -> list[list[torch.Tensor]]:
    """Run the calls in order, each from the same seed, and return the tensors that each gives."""
    results = []
    with torch.no_grad():
        for call in calls:
            seed_all(0)
            results.append([tensor.clone() for tensor in tensors_in(call.fresh().on(function))])
    return results
