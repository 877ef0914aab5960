"""Look for calls that reach the sides of edited branches which the plan has missed."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator

from rewriter.checker.calls import Call
from rewriter.checker.coverage import Coverage
from rewriter.checker.plan import options, own_calls, variations
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Step
from rewriter.errors import UsageError
from rewriter.models.inputs import infer_inputs


def search(profile: ModelProfile, coverage: Coverage, tries: int) -> Iterator[Step]:
    """Stack random variations until all is covered, since a condition may join tests of several arguments."""
    chooser = random.Random(0)
    pool = [*profile.given, profile.base]
    directed = list(_own_steps(profile)) if profile.given else []
    if (embeddings := options.embedded(profile, profile.base)) is not None:
        pool.append(embeddings)
    for number in range(tries):
        if coverage.complete:
            return
        if directed:
            yield directed.pop(0)
        else:
            yield Step(f"search call {number}", _mutated(profile, chooser.choice(pool), chooser))


def _own_steps(profile: ModelProfile) -> Iterator[Step]:
    """Yield the checker's own core calls, which cross limits that the user's calls may not."""
    try:
        inputs = infer_inputs(profile.original)
    except UsageError:
        return
    profile = dataclasses.replace(profile, inputs=inputs, base=Call((), inputs.make()))
    steps = [*own_calls.padding(profile), *own_calls.positions(profile)]
    steps += [step for limit in profile.limits for series in own_calls.around(profile, limit) for step in series]
    yield from (step for step in steps if step.core)


def _mutated(profile: ModelProfile, call: Call, chooser: random.Random) -> Call:
    for _ in range(chooser.randint(1, 3)):
        # Integers of the checker's own calls include sizes, and a wild size can exhaust memory.
        steps = [
            *variations.other_values(call, profile.limits if profile.given else ()),
            *variations.other_flags(call),
        ]
        call = chooser.choice(steps).call if steps else call
    return call
