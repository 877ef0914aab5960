"""Run a scenario on fresh copies of both models, step by step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

import torch

from rewriter.checker.call_results import CallResult, OutOfTime, judge, perform, seed_all
from rewriter.checker.coverage import Coverage
from rewriter.checker.numbers import FULL, HALF, Tolerance, compare
from rewriter.checker.results import Comparison
from rewriter.checker.steps import Scenario, Step, forward
from rewriter.errors import UsageError
from rewriter.models.cloning import clone
from rewriter.models.failures import one_line


@dataclasses.dataclass(frozen=True)
class Run:
    comparison: Comparison
    steps: tuple[Step, ...] = ()
    """The steps that were taken. After a mismatch, the last one shows it."""
    tolerance: Tolerance = FULL
    fault: str = ""


def prepared(model: torch.nn.Module, scenario: Scenario) -> torch.nn.Module:
    copy = clone(model)
    seed_all(0)
    with torch.no_grad():
        for change in scenario.changes:
            change(copy)
    return copy


@dataclasses.dataclass
class Lockstep:
    original: torch.nn.Module
    rewritten: torch.nn.Module
    coverage: Coverage
    precision: torch.dtype
    seconds: float
    """The CPU time that one step may take."""
    identical: bool = True
    """No float32 output has differed by a single bit so far, so both models do the same arithmetic."""

    def tolerance(self, precision: torch.dtype) -> Tolerance:
        # The same arithmetic rounds the same way. A stray cast moves a half-precision result by a bit or two, which
        # any tolerance fit for reordered sums would let through.
        return FULL if self.identical else HALF.get(precision, FULL)

    def run(self, scenario: Scenario) -> Run:
        """Run a scenario. After a mismatch, rule out that the original is at odds with itself, and rounding noise."""
        if scenario.only_if_identical and not self.identical:
            return Run(Comparison(scenario.name, "not run", detail="the models round differently"))
        # The search for uncovered sites makes its steps as it goes, so they cannot be listed beforehand.
        first, second = itertools.tee(scenario.steps)
        run = self._attempt(scenario, first, controlled=False)
        if not (run.fault and run.steps):
            return run
        if not self._repeats(scenario, run.steps, run.tolerance):
            detail = f"stopped where the original does not repeat its own result: {run.steps[-1].label}"
            return Run(Comparison(scenario.name, "not run", detail=detail))
        if self.identical and (scenario.precision or self.precision) in HALF:
            return run
        # Some inputs blow rounding up. A copy of the original with its last bits changed shows by how much.
        return self._attempt(scenario, second, controlled=True)

    def _attempt(self, scenario: Scenario, steps: Iterable[Step], controlled: bool) -> Run:
        """Run the steps on both models. If `controlled`, allow for as much as a jittered original moves by."""
        precision = scenario.precision or self.precision
        tolerance = self.tolerance(precision)
        original = None
        try:
            original = prepared(self.original, scenario)
            rewritten = prepared(self.rewritten, scenario)
        except UsageError:
            raise
        except Exception as error:
            if original is None:
                return Run(Comparison(scenario.name, "not run", detail=f"the original raises {one_line(error, 120)}"))
            fault = f"raises {one_line(error, 120)}, and the original does not"
            return Run(Comparison(scenario.name, "differs", detail=fault), fault=fault)
        control = prepared(self.original, scenario) if controlled else None
        if control is not None:
            _jitter(control)

        taken: list[Step] = []
        calls = rejected = 0
        difference, detail, fault = 0.0, "", ""
        earlier: tuple[CallResult, CallResult, CallResult | None] | None = None
        for seed, step in enumerate(steps):
            taken.append(step)
            with self.coverage.watching() as reached:
                expected = perform(step, original, seed, self.seconds)
            if isinstance(expected.error, OutOfTime):
                detail = f"stopped where the original did not return: {step.label}"
                break
            got = perform(step, rewritten, seed, 4 * self.seconds)
            second = None if control is None else perform(step, control, seed, self.seconds)
            if failure := (step.needs != "nothing" and expected.error) or (step.needs == "both" and got.error):
                detail = f"{step.label} could not be tried: {one_line(failure, 120)}"
                continue
            verdict = judge(expected, got, tolerance, second)
            fault = verdict.fault or _overwritten(earlier, tolerance)
            calls, rejected = calls + 1, rejected + (expected.error is not None and not fault)
            difference, earlier = max(difference, verdict.difference), (expected, got, second)
            if fault:
                comparison = Comparison(scenario.name, "differs", calls, rejected, difference, step.label)
                return Run(comparison, tuple(taken), tolerance, fault)
            self.coverage.count(reached)
            if verdict.difference and precision not in HALF and step.action is forward:
                self.identical = False
        return Run(Comparison(scenario.name, "equal" if calls else "not run", calls, rejected, difference, detail))

    def _repeats(self, scenario: Scenario, steps: Iterable[Step], tolerance: Tolerance) -> bool:
        """Return whether the original agrees with itself. It does not if it reads uninitialised memory, say."""
        first, second = prepared(self.original, scenario), prepared(self.original, scenario)
        for seed, step in enumerate(steps):
            outcomes = [perform(step, model, seed, self.seconds) for model in (first, second)]
        return not judge(outcomes[0], outcomes[1], tolerance).fault


def _overwritten(earlier: tuple[CallResult, CallResult, CallResult | None] | None, tolerance: Tolerance) -> str:
    """Return a fault if the previous call's result has changed, as when a model hands out its own buffer."""
    if earlier is None:
        return ""
    expected, got, control = earlier
    fault = compare(expected.leaves, got.leaves, tolerance, control.leaves if control else None).fault
    return fault and f"changes the result of the call before it: {fault}"


def _jitter(model: torch.nn.Module) -> None:
    """Move each weight by at most one rounding step."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                shift = torch.randint(-1, 2, weight.shape, generator=generator, dtype=torch.int8).to(weight)
                weight.add_(weight * shift * torch.finfo(weight.dtype).eps)
