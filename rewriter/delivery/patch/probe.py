"""Runs in a process of its own: hands a reproduction's model and calls to the checker.

The run on the unpatched code saves its eager results. Those of the patched code must be the same, bit for bit.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from rewriter.checker.blame import summary
from rewriter.checker.calls import Call
from rewriter.checker.numbers import Tolerance, compare, leaves_of
from rewriter.checker.recording import record
from rewriter.checker.results import TracerResult
from rewriter.checker.tracing.isolation import run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.delivery.patch.reproduction import TIMEOUT


def probe(code: str, tracers: list[str], expected: str) -> dict[str, str]:
    """Return the verdict of eager mode and of each tracer. `expected` is the file for the eager results."""
    scope: dict[str, Any] = {}
    exec(compile(code, "<reproduction>", "exec"), scope)
    calls = [Call(tuple(args), kwargs) for args, kwargs in scope["calls"]()]
    results = {"eager": _eager(scope["build"](), calls, expected)}
    model = scope["build"]()
    for tracer in tracers:
        results[tracer] = run_isolated(Job(tracer, "eager", model, model, calls, as_it_is=True), TIMEOUT)
    return {name: _verdict(result) for name, result in results.items()}


def _eager(model: torch.nn.Module, calls: list[Call], saved: str) -> TracerResult:
    try:
        got = leaves_of(record(model, calls))
    except Exception as error:
        return TracerResult("fails", summary(error))
    if not os.path.exists(saved):
        torch.save(got, saved)
    verdict = compare(torch.load(saved), got, Tolerance(0, 0))
    return TracerResult("wrong", verdict.fault) if verdict.fault else TracerResult("ok", difference=verdict.difference)


def _verdict(result: TracerResult) -> str:
    if result.status in ("ok", "pinned"):
        return f"ok: differs by {result.difference:.2g}"
    return f"{result.status.replace('wrong', 'WRONG')}: {result.detail.partition(' Explanation:')[0]}"
