"""Traces a rewritten model on its example, and compares it with the original: `verify="trace"` and `strict=True`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from rewriter.checker.call_results import random_state_kept
from rewriter.checker.calls import Call
from rewriter.checker.plan.profile import SLOW, profile_of
from rewriter.checker.plan.traced_calls import accepts, traced_calls, traced_changes
from rewriter.checker.plan.variations import other_values
from rewriter.checker.results import TracerResult
from rewriter.checker.steps import Change
from rewriter.checker.torch_models import quiet
from rewriter.checker.tracing.isolation import UNSENT, run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.checker.tracing.tracers import TRACERS
from rewriter.errors import UsageError
from rewriter.models.cloning import clone

TIMEOUT, _VARIATIONS = 1800, 8


class Trials:
    def __init__(self, model: torch.nn.Module, example: Call | None, makes_calls: bool) -> None:
        """Copy `model`, which is still the original. With `makes_calls`, the checker adds calls of its own."""
        self.obstacle, self.example = "", example
        self.own: tuple[list[Call], list[Change]] | None = None
        try:
            if any(tensor.is_meta for tensor in model.parameters()):
                raise UsageError("a model on the meta device has no values to compare")
            self.original = clone(model, share_weights=True)
            with random_state_kept(), quiet():
                if example and not accepts(clone(model, share_weights=True), example):
                    raise UsageError("the model does not run on the example without gradients")
                self.variations = _variations(self.original, example) if example else []
                with contextlib.suppress(UsageError) if example else contextlib.nullcontext():
                    if makes_calls:
                        profile = profile_of(self.original, self.original, None)
                        self.own = traced_calls(profile, profile.cost > SLOW), traced_changes(profile)
        except UsageError as error:
            self.obstacle = str(error).replace("pass calls", "pass example_inputs")

    def run(self, name: str, model: torch.nn.Module) -> TracerResult:
        """Judge `model` under one tracer, in a process of its own."""
        tracer = TRACERS[name]
        if self.obstacle or tracer.missing_package:
            return TracerResult("not run", self.obstacle or f"{tracer.missing_package} is not installed")
        batches: list[tuple[Sequence[Call], Sequence[Change]]] = []
        if self.example is not None:  # Other runtimes round in their own way, which extreme values would show.
            batches.append(([self.example, *(self.variations if tracer.in_torch else ())], ()))
        results = []
        for calls, changes in [*batches, self.own] if self.own else batches:
            job = Job(name, "eager", self.original, model, calls, changes, names_fixed_sizes=True)
            results.append(result := run_isolated(job, TIMEOUT))
            if result.failed:
                return TracerResult("not run", result.detail) if result.detail.startswith(UNSENT) else result
        return results[0]


def _variations(model: torch.nn.Module, example: Call) -> list[Call]:
    """Make calls of the same sizes with other values. An object such as a cache is used up by one call."""
    if not _is_plain((example.args, dict(example.kwargs))):
        return []
    calls = [step.call for step in itertools.islice(other_values(example), 200)]
    chosen = calls[:: max(1, len(calls) // _VARIATIONS)][:_VARIATIONS]
    return [*(call for call in chosen if accepts(clone(model, share_weights=True), call)), example]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (torch.Tensor, bool, int, float, str))
