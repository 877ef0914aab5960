"""One row of the tracer table: the original and the rewritten model under one tracer."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

import torch

from rewriter.checker.calls import Call
from rewriter.checker.results import Cell, TracerRow
from rewriter.checker.settings import Settings
from rewriter.checker.steps import Change
from rewriter.checker.tracing.isolation import run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.checker.tracing.tracers import TRACERS


def trace_both(
    name: str,
    original: torch.nn.Module,
    rewritten: torch.nn.Module,
    calls: Sequence[Call],
    changes: Sequence[Change],
    settings: Settings,
) -> TracerRow:
    tracer = TRACERS[name]
    if missing := [package for package in tracer.packages if importlib.util.find_spec(package) is None]:
        cell = Cell("not run", f"{missing[0]} is not installed: pip install 'trace-rewriter[{tracer.extra}]'")
        return TracerRow(name, cell, cell)
    cells = []
    for role, model in (("original", original), ("rewritten", rewritten)):
        settings.progress(f"{name}, {role}")
        cells.append(run_isolated(Job(name, settings.backend, original, model, calls, changes), settings.timeout))
    return TracerRow(name, *cells)
