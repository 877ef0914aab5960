"""Tries a rewrite under its tracers, and takes back the edits that make the model worse than it was."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from rewriter.checker.results import TracerResult
from rewriter.checker.trials import Trials
from rewriter.delivery.plans.failures import refusal_for
from rewriter.delivery.plans.plan import Plan
from rewriter.engine.options import Options
from rewriter.findings import Finding
from rewriter.tracers import CHECKED_BY_DEFAULT

Rewrite = Callable[[Options], Plan]
"""Rewrites the model anew, and gives the plan."""


def verify_by_tracing(
    model: torch.nn.Module, plan: Plan, options: Options, trials: Trials, rewrite_with: Rewrite
) -> tuple[Plan, Options]:
    """Run the trials. Return the plan to keep, with their results and a refusal for each failure, and its options."""
    tracers = [options.target] if options.target else list(CHECKED_BY_DEFAULT)
    results = {name: trials.run(name, model) for name in tracers}
    failed = [name for name in tracers if results[name].failed]
    dropped: list[Finding] = []
    if broken := [name for name in failed if not trials.run(name, trials.original).failed]:
        fault = _refusal(trials.original, plan, broken[0], results[broken[0]])
        edited = dict.fromkeys(finding.function for finding in plan.findings if finding.status == "fixed")
        suspects = [(fault.function,)] if fault.function in edited else []
        for skip in dict.fromkeys([*suspects, tuple(edited)]):
            fewer = dataclasses.replace(options, skip=(*options.skip, *skip))
            other = rewrite_with(fewer)
            retried = {name: trials.run(name, model) for name in tracers}
            if {name for name in tracers if retried[name].failed} < set(failed):
                reason = f"The edits in {', '.join(skip)} were dropped, as the original traces. {fault.reason}"
                dropped.append(dataclasses.replace(fault, reason=reason, advice="Please report this.", blocks=()))
                plan, options, results = other, fewer, retried
                break
    refusals = [_refusal(trials.original, plan, name, result) for name, result in results.items() if result.failed]
    outcomes = tuple((name, result.status, result.detail) for name, result in results.items())
    return dataclasses.replace(plan, findings=(*plan.findings, *dropped, *refusals), trials=outcomes), options


def _refusal(original: torch.nn.Module, plan: Plan, tracer: str, result: TracerResult) -> Finding:
    failure = f"{'gives other results' if result.status == 'wrong' else 'fails'}: {result.detail.rstrip('.')}"
    return refusal_for(original, plan, tracer, failure, result.place)
