"""Extends a rewrite when the model first enters training mode, or first trains with gradient checkpointing."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from rewriter.analysis.live_resolver import switches_of
from rewriter.analysis.program import Evidence
from rewriter.delivery.live.grafting import graft, rolled_back_on_error
from rewriter.delivery.live.reuse import plan_for
from rewriter.delivery.live.torch_releases import torch_release
from rewriter.engine.options import Options
from rewriter.reporting import Report, warn_of


@dataclasses.dataclass(frozen=True)
class RewriteForTraining:
    """Repeats a call of `rewrite`. For a model in training mode, the analysis covers both modes."""

    options: Options
    evidence: Evidence | None
    cache: bool
    switches: frozenset[str]
    """Those that the present rewrite covers."""

    def __call__(self, model: torch.nn.Module) -> None:
        if (switches := switches_of(model)) <= self.switches:
            return
        with rolled_back_on_error(model) as earlier:
            plan = plan_for(model, self.evidence, self.options, self.cache)
            graft(model, plan, dataclasses.replace(self, switches=switches))
        known = {finding.place for _, old in earlier for finding in Report(old.findings).refusals}
        warn_of([finding for finding in Report(plan.findings).refusals if finding.place not in known])

    def __deepcopy__(self, memo: Any) -> RewriteForTraining:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep plain data only, which leaves out the kinds of arguments that the example run showed."""
        seen = self.evidence and dataclasses.astuple(dataclasses.replace(self.evidence, arguments={}))[1:]
        options = dataclasses.asdict(dataclasses.replace(self.options, torch=None))
        return from_data, (options, seen, self.cache, self.switches)


def from_data(options: dict[str, Any], seen: Any, cache: bool, switches: frozenset[str]) -> RewriteForTraining:
    """Rebuild a `RewriteForTraining`. Pickles name this function, so it must not move."""
    current = dataclasses.replace(Options(**options), torch=torch_release())
    return RewriteForTraining(current, seen and Evidence({}, *seen), cache, switches)
