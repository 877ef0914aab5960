"""One row of the tracer table: the original and the rewritten model under one tracer."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence

import torch

from rewriter.checker.calls import Call
from rewriter.checker.plan.subject import Subject
from rewriter.checker.plan.traced_calls import rope_limit, traced_changes
from rewriter.checker.results import Cell, TracerRow
from rewriter.checker.settings import Settings
from rewriter.checker.tracing.generation import GenerationJob
from rewriter.checker.tracing.isolation import run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.checker.tracing.tracers import TRACERS


def trace_both(
    name: str, subject: Subject, rewritten: torch.nn.Module, calls: Sequence[Call], settings: Settings
) -> TracerRow:
    tracer = TRACERS.get(name)
    if tracer and (missing := [package for package in tracer.packages if importlib.util.find_spec(package) is None]):
        cell = Cell("not run", f"{missing[0]} is not installed: pip install 'trace-rewriter[{tracer.extra}]'")
        return TracerRow(name, cell, cell)
    cells, changes = [], traced_changes(subject)
    for role, model in (("original", subject.original), ("rewritten", rewritten)):
        settings.progress(f"{name}, {role}")
        job: Callable[[], Cell] = Job(name, settings.backend, subject.original, model, calls, changes)
        if name == "generate":
            job = GenerationJob(subject.original, model, changes, subject.traits.vocabulary, rope_limit(subject))
        cells.append(run_isolated(job, settings.timeout))
    return TracerRow(name, *cells)
