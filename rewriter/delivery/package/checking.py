"""Compares a package, loaded in a fresh process, with the model that it was made from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rewriter.checker.call_results import random_state_kept
from rewriter.checker.calls import Call
from rewriter.checker.numbers import FULL, HALF, Tolerance, compare, leaves_of
from rewriter.checker.plan.profile import SLOW, ModelProfile
from rewriter.checker.plan.traced_calls import traced_calls
from rewriter.checker.results import TracerResult
from rewriter.delivery.package import probe
from rewriter.delivery.package.code import ENTRY
from rewriter.errors import MismatchError
from rewriter.models.cloning import clone
from rewriter.processes import ProcessError, ProcessTimeout, run_fresh
from rewriter.reporting import counted

_NEW_TOKENS = 6


@dataclasses.dataclass(frozen=True)
class Location:
    """How the fresh process gets the model."""

    folder: Path
    module: str
    loaders: list[str]
    """Names in `module` that have a `from_pretrained`. The first is compared, and the others are only loaded."""
    path: list[Path]
    """Additions to `sys.path`."""


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


def check_package(
    profile: ModelProfile, location: Location, targets: Sequence[str], scratch: Path, timeout: float
) -> list[Result]:
    """Return the results, a tracer's failure included. Raise unless the package loads and agrees in eager mode."""
    model, calls = profile.original, traced_calls(profile, brief=profile.cost > SLOW)
    # Users export with the default arguments, and so get a cache among the outputs.
    traced = {"export": calls if profile.given else [call.without("use_cache") for call in calls]}
    job: dict[str, Any] = {
        "folder": str(location.folder),
        "module": location.module,
        "loaders": location.loaders,
        "path": [str(path) for path in location.path],
        "entry": ENTRY,
        "calls": calls,
        "recorded": [calls[0].given(output_hidden_states=True)],
        "prompts": _prompts(profile),
        "traced": {name: traced.get(name, calls) for name in targets},
    }
    found = _run_probe(job, scratch, timeout)
    if found["missing"]:
        raise MismatchError(f"the checkpoint lacks {len(found['missing'])} weight(s), such as {found['missing'][0]}")
    results = []
    with random_state_kept():
        for name, expected in probe.observe(clone(model, share_weights=True), job).items():
            if expected and not isinstance(expected, str):
                results.append(_compared(name, expected, found[name], HALF.get(profile.precision, FULL)))
            elif name == "outputs":
                raise MismatchError(f"the original fails on the inputs of the check: {expected}")
        if fault := next((result for result in results if not result.passed), None):
            raise MismatchError(f"the package differs from the original in its {fault.name}: {fault.detail}")
    for name in targets:
        result = TracerResult(**found[name])
        is_compared = result.status in ("ok", "pinned")
        detail = _agreement(len(calls), "call", result.difference or 0.0) if is_compared else result.detail
        results.append(Result(name, not result.failed, detail))
    return [dataclasses.replace(result, detail=result.detail.replace(str(scratch), "")) for result in results]


def _prompts(profile: ModelProfile) -> list[Call]:
    if profile.base.args or not profile.original.can_generate():
        return []
    settings = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": profile.pad_token or 0}
    return [profile.base.without("decoder_input_ids", "decoder_attention_mask", "position_ids").given(**settings)]


def _compared(name: str, expected: Any, got: Any, tolerance: Tolerance) -> Result:
    if isinstance(got, str):
        return Result(name, False, got)
    verdict = compare(leaves_of(expected, name), leaves_of(got, name), tolerance)
    agreement = _agreement(len(expected), "tensor" if isinstance(expected, dict) else "call", verdict.difference)
    return Result(name, not verdict.fault, verdict.fault or agreement)


def _agreement(count: int, noun: str, difference: float) -> str:
    agreement = f"largest relative difference {difference:.0e}" if difference else "identical"
    return f"{counted(count, noun)}, {agreement}"


def _run_probe(job: dict[str, Any], scratch: Path, timeout: float) -> dict[str, Any]:
    environment = {"HF_MODULES_CACHE": str(scratch / "modules"), "HF_HUB_OFFLINE": "1"}
    try:
        found = run_fresh(functools.partial(probe.load_and_observe, job), timeout, environment=environment)
    except ProcessTimeout as error:
        raise MismatchError(f"the check of the package took more than {timeout:g} s: raise --timeout") from error
    except ProcessError as error:
        found = f"it {error}"
    if isinstance(found, str):
        raise MismatchError(f"the package does not load in a fresh process: {found}")
    return found
