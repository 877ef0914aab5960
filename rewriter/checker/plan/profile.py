"""What the plan knows about the pair of models."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan.limits import find_limits
from rewriter.errors import UsageError
from rewriter.models.cloning import clone
from rewriter.models.failures import one_line
from rewriter.models.inputs import Inputs, Traits, infer_inputs

SLOW = 1e9
"""Multiplications in one call, above which a model gets the core of the plan alone."""
_LONG_CALL = 1e11
_LONGEST = 4200


@dataclasses.dataclass(frozen=True)
class ModelProfile:
    original: torch.nn.Module
    rewritten_class: type
    traits: Traits
    inputs: Inputs | None
    """The recipe for the checker's own calls, if the user gave none."""
    given: tuple[Call, ...]
    base: Call
    """An ordinary call, which the original accepts."""
    limits: tuple[int, ...]
    shared_weights: tuple[str, ...]
    """The parameters that both models have under one name."""
    precision: torch.dtype
    cost: float
    seconds: float

    def make(self, batch: int = 0, length: int = 0, seed: int = 0, turned: bool = False) -> Call:
        assert self.inputs is not None
        return Call((), self.inputs.make(batch, length, seed, turned))

    @property
    def longest(self) -> int:
        """Return the longest sequence that is affordable."""
        tokens = self.inputs.batch * self.inputs.length if self.inputs else 24
        return max(64, min(_LONGEST, int(_LONG_CALL * tokens / max(self.cost, 1))))

    @property
    def pad_token(self) -> int | None:
        token = self.traits.special_tokens.get("pad_token_id")
        return token if token is not None and 0 <= token < self.traits.vocabulary else None


def profile_of(original: torch.nn.Module, rewritten: torch.nn.Module, given: list[Call] | None) -> ModelProfile:
    """Measure the original on the first call that it accepts. Without `given`, work out a call."""
    inputs = None if given else infer_inputs(original)
    candidates = [Call((), inputs.make())] if inputs else given or []
    errors = []
    for base in candidates:
        try:
            cost, seconds = _measure(original, base)
            break
        except UsageError:
            raise
        except Exception as error:
            errors.append(error)
    else:
        raise UsageError(f"the original rejects every call: {one_line(errors[0])}") from errors[0]
    theirs = dict(rewritten.named_parameters(remove_duplicate=False))
    floats = (t.dtype for t in (*original.parameters(), *base.tensors) if t.is_floating_point())
    return ModelProfile(
        original,
        type(rewritten),
        Traits(original),
        inputs,
        tuple(given or ()),
        base,
        find_limits(original, rewritten),
        tuple(name for name, _ in original.named_parameters() if name in theirs),
        next(floats, torch.float32),
        cost,
        seconds,
    )


def _measure(model: torch.nn.Module, call: Call) -> tuple[float, float]:
    """Count the multiplications of one call. Unlike its duration, that gives the same plan on every machine."""
    counts = []

    def count(module: torch.nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.dim():
            width = output.shape[1 if hasattr(module, "kernel_size") and output.dim() > 1 else -1]
            counts.append(module.weight.numel() * output.numel() / max(width, 1))

    model = clone(model)
    for module in model.modules():
        weight = module._parameters.get("weight") if type(module._parameters) is dict else None
        if weight is not None and weight.dim() > 1 and not isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(count)
    started = time.process_time()
    with torch.no_grad():
        call.fresh().on(model)
    return sum(counts), time.process_time() - started
