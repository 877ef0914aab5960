"""`rewriter.check`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.checker.call_files import load_calls
from rewriter.checker.calls import parse_calls
from rewriter.checker.results import CheckReport
from rewriter.checker.settings import Settings
from rewriter.checker.torch_models import check_models
from rewriter.errors import UsageError
from rewriter.tracers import CHECKED_BY_DEFAULT


def check(
    original: Any,
    rewritten: Any,
    calls: Sequence[Any] | str | os.PathLike[str] | None = None,
    *,
    targets: Sequence[str] = CHECKED_BY_DEFAULT,
    backend: str = "eager",
    timeout: float = 600,
    explore: bool = True,
    thorough: bool = False,
    allow_rounding: bool = False,
    keep_going: bool = False,
    save_to: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> CheckReport:
    """Compare two torch modules, two JAX functions or two Flax modules. Both are left as they were found.

    Args:
        calls: dicts of keyword arguments or tuples of positional ones, run in order on one instance; or the path of
            a safetensors file. Without them, the checker works out its own from a torch model.
        targets: the tracers to try, among compile, export, export.strict, saved, aoti, onnx, fx, jax, jax.export
            and generate. `()` compares in eager mode alone.
        backend: the backend of `torch.compile`.
        timeout: the seconds that one model may take under one tracer.
        explore: also try variations of the given calls, and bad input.
        thorough: run the whole plan on a large model too.
        allow_rounding: let models that agree bit for bit in float32 round differently in half precision.
        keep_going: do not stop at the first mismatch.
        save_to: the folder for the calls that reproduce a mismatch; the system's temporary folder by default.
        progress: called with the name of each part as it starts.
    """
    settings = Settings(
        tuple(dict.fromkeys([targets] if isinstance(targets, str) else targets)),
        backend,
        timeout,
        explore or calls is None,
        thorough,
        allow_rounding,
        keep_going,
        save_to,
        progress or (lambda _: None),
    )
    if isinstance(calls, (str, os.PathLike)):
        calls = load_calls(calls)
    given = None if calls is None else parse_calls(calls)
    are_torch = [isinstance(model, torch.nn.Module) for model in (original, rewritten)]
    if all(are_torch):
        return check_models(original, rewritten, given, settings)
    if any(are_torch) or any(isinstance(model, type) or not callable(model) for model in (original, rewritten)):
        kinds = " and ".join(
            f"the class {m.__name__}" if isinstance(m, type) else type(m).__name__ for m in (original, rewritten)
        )
        raise UsageError(f"check takes two torch modules, two Flax modules or two JAX functions, not {kinds}")
    if given is None:
        raise UsageError("the inputs of a JAX function or Flax module cannot be worked out; pass calls")
    if any(call.tensors for call in given):
        raise UsageError("a function on torch tensors must be wrapped in a torch.nn.Module to be checked")
    try:
        from rewriter.checker.jax_models import check_jax
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed: pip install 'trace-rewriter[flax]'") from error
    return check_jax(original, rewritten, given, settings)
