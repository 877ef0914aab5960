"""One row of the tracer table: the original and the rewritten model under one tracer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.plan.traced_calls import rope_limit, traced_changes
from rewriter.checker.results import TracerResult, TracerRow
from rewriter.checker.settings import Settings
from rewriter.checker.tracing.generation import GenerationJob
from rewriter.checker.tracing.isolation import run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.checker.tracing.tracers import TRACERS


def trace_both(
    name: str, profile: ModelProfile, rewritten: torch.nn.Module, calls: Sequence[Call], settings: Settings
) -> TracerRow:
    tracer = TRACERS.get(name)
    if tracer and (missing := tracer.missing_package):
        result = TracerResult("not run", f"{missing} is not installed: pip install 'trace-rewriter[{tracer.extra}]'")
        return TracerRow(name, result, result)
    results, changes = [], traced_changes(profile)
    for role, model in (("original", profile.original), ("rewritten", rewritten)):
        settings.progress(f"{name}, {role}")
        job: Callable[[], TracerResult] = Job(name, settings.backend, profile.original, model, calls, changes)
        if name == "generate":
            job = GenerationJob(profile.original, model, changes, profile.traits.vocabulary, rope_limit(profile))
        results.append(run_isolated(job, settings.timeout))
    return TracerRow(name, *results)
