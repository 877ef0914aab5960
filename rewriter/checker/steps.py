"""The units of a check: a step is one use of a model, and a scenario is a series of them on one instance."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from rewriter.checker.calls import Call
from rewriter.checker.numbers import Named

Action = Callable[[torch.nn.Module, Call], Any]
Change = Callable[[torch.nn.Module], Any]
Needs = Literal["nothing", "original", "both"]


def forward(model: torch.nn.Module, call: Call) -> Named:
    """Call the model. The arguments are part of the result, since a model may write to them."""
    return Named({"output": call.on(model), "argument": call.tensors})


@dataclasses.dataclass(frozen=True)
class Step:
    label: str
    call: Call
    action: Action = forward
    core: bool = False
    """Kept for a model that is too slow for the whole plan."""
    needs: Needs = "nothing"
    """Who must get through the step for it to count. With `nothing`, a rejection is a result like any other."""


@dataclasses.dataclass(frozen=True)
class Scenario:
    name: str
    """Scenarios of one name share a row of the report."""
    steps: Iterable[Step]
    changes: tuple[Change, ...] = ()
    """Applied to a fresh copy of each model before the first step."""
    precision: torch.dtype | None = None
    """The type that the arithmetic runs in, where it is not the model's own."""
    only_if_identical: bool = False
    """Too chaotic for models that round differently."""
