"""What the running torch.compile captures. Importing this imports dynamo."""

from __future__ import annotations

from collections.abc import Callable

import torch

from rewriter.runtime.core.internals import dynamo_shape_env


@torch.compiler.assume_constant_result
def dynamo_captures_sizes() -> bool:
    """Return whether `.item()` and `nonzero` stay in the graph that dynamo is tracing, as with `fullgraph=True`."""
    symbols = dynamo_shape_env()
    return bool(symbols.allow_scalar_outputs and symbols.allow_dynamic_output_shape_ops)


def captures_sizes() -> bool:
    """Return whether export or `fullgraph=True`, which take unbacked sizes, runs this call: `False` in eager mode."""
    return dynamo_captures_sizes() if torch.compiler.is_dynamo_compiling() else torch.compiler.is_compiling()


@torch.compiler.assume_constant_result
def run_while_tracing(function: Callable[..., None], module: torch.nn.Module) -> None:
    """Call `function(module)`. Dynamo runs the call for real when it traces it, and records nothing."""
    function(module)
