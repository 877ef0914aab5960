"""Check two torch modules: the eager plan, the search for uncovered sites, then the tracers."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch

import rewriter
from rewriter.checker.call_results import random_state_kept
from rewriter.checker.calls import Call
from rewriter.checker.coverage import Coverage
from rewriter.checker.diagnosis import diagnose
from rewriter.checker.lockstep import Lockstep
from rewriter.checker.numbers import FULL, HALF, OTHER_RUNTIME, TRACED
from rewriter.checker.plan.profile import SLOW, ModelProfile, profile_of
from rewriter.checker.plan.scenarios import Plan
from rewriter.checker.plan.search import search
from rewriter.checker.plan.traced_calls import traced_calls
from rewriter.checker.results import CheckReport, Comparison, Mismatch, TracerResult, TracerRow
from rewriter.checker.settings import Settings
from rewriter.checker.steps import Scenario
from rewriter.checker.tracer_rows import trace_both
from rewriter.errors import UsageError


def check_models(
    original: torch.nn.Module, rewritten: torch.nn.Module, given: list[Call] | None, settings: Settings
) -> CheckReport:
    """Compare two modules in eager mode, and then under each target."""
    findings = rewriter.report(rewritten).findings
    if original is rewritten and any(finding.status == "fixed" for finding in findings):
        raise UsageError("both arguments are one rewritten model; rewrite works in place, so give it a copy.deepcopy")
    coverage = Coverage(findings)
    with random_state_kept(), torch.inference_mode(False):
        with quiet():
            profile = profile_of(original, rewritten, given)
        plan = Plan(profile, settings.explore, brief=profile.cost > SLOW and not settings.thorough)
        seconds = 10 + 200 * profile.seconds
        pair = Lockstep(original, rewritten, coverage, profile.precision, seconds, not settings.allow_rounding)
        comparisons, mismatches = _compare(plan, pair, settings)
        if mismatches and not settings.keep_going:
            skipped = TracerResult("not run", "the models differ in eager mode")
            rows = [TracerRow(target, skipped, skipped) for target in settings.targets]
        else:
            with quiet():
                calls = traced_calls(profile, plan.brief) if settings.targets else []
            rows = [trace_both(target, profile, rewritten, calls, settings) for target in settings.targets]
    tolerances = {"float32": FULL.limit, "float32 gradients": FULL.gradient_limit}
    tolerances |= {str(dtype).removeprefix("torch."): pair.tolerance(dtype).limit for dtype in HALF}
    if rows:
        tolerances |= {"traced": TRACED.limit, "other runtimes": OTHER_RUNTIME.limit}
    return CheckReport(
        type(original).__name__,
        _merged(comparisons),
        tuple(mismatches),
        tuple(rows),
        coverage.sites(),
        tuple(finding for finding in findings if finding.status != "fixed"),
        tuple(_gaps(profile, plan, settings, stopped=bool(mismatches))),
        tolerances,
        {name: sys.modules[name].__version__ for name in ("torch", "transformers") if name in sys.modules},
    )


def _compare(plan: Plan, pair: Lockstep, settings: Settings) -> tuple[list[Comparison], list[Mismatch]]:
    comparisons: list[Comparison] = []
    mismatches: list[Mismatch] = []
    for scenario in itertools.chain(plan.scenarios(), _search(plan, pair.coverage)):
        if any(mismatch.comparison == scenario.name for mismatch in mismatches):
            continue
        if not comparisons or comparisons[-1].name != scenario.name:
            settings.progress(scenario.name)
        with quiet():
            run = pair.run(scenario)
            comparisons.append(run.comparison)
            if run.fault:
                mismatches.append(diagnose(pair, scenario, run, settings.save_to))
        if mismatches and not settings.keep_going:
            break
    return comparisons, mismatches


def _search(plan: Plan, coverage: Coverage) -> Iterator[Scenario]:
    if plan.explore and not coverage.complete:
        yield Scenario("search for unverified sites", search(plan.profile, coverage, 6 if plan.brief else 120))


def _merged(comparisons: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """Merge the comparisons into one row for each name."""
    groups: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault(comparison.name, []).append(comparison)
    rows = []
    for name, group in groups.items():
        worst = min(group, key=lambda c: ("differs", "equal", "not run").index(c.status))
        calls, rejected = sum(c.calls for c in group), sum(c.rejected for c in group)
        if worst.status == "equal" and calls == rejected and name not in ("rejections", "limits"):
            rows.append(Comparison(name, "not run", calls, rejected, detail="the original rejects every call"))
            continue
        unfinished = (c.detail for c in group if c.status == "not run" or c.detail.startswith("stopped"))
        detail = worst.detail if worst.status == "differs" else next(unfinished, "")
        rows.append(Comparison(name, worst.status, calls, rejected, max(c.difference for c in group), detail))
    return tuple(rows)


def _gaps(profile: ModelProfile, plan: Plan, settings: Settings, stopped: bool) -> Iterator[str]:
    if stopped and not settings.keep_going:
        yield "Everything after the first mismatch; keep_going (--keep-going) runs the rest."
    if plan.brief:
        yield "The whole plan: this model is large, and got the core calls. thorough (--thorough) runs them all."
    if profile.given:
        yield "Inputs unlike the given calls." if plan.explore else "Any input but the given calls."
    else:
        beyond = [str(limit) for limit in profile.limits if limit + 2 > profile.longest]
        if beyond and "input_ids" in profile.base.kwargs:
            yield f"Sequences of more than {profile.longest} tokens, and so the full length of {', '.join(beyond)}."
        if profile.inputs and profile.inputs.left_out:
            yield f"Calls with {profile.inputs.left_out} input: no layout that was tried fits. Pass calls."
    if not profile.shared_weights and any(True for _ in profile.original.parameters()):
        yield "Weights, their gradients and checkpoints: the models have no parameter name in common."
    if settings.targets and profile.precision in HALF:
        yield "Tracing in half precision: the tracers ran on float32 copies."


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the warnings, prints and progress bars that odd inputs and loading cause."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                yield
    finally:
        logging.disable(level)
