"""The options of one check. `rewriter.check` describes each."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence

import torch

from rewriter.checker.tracing.tracers import TARGETS
from rewriter.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Settings:
    targets: tuple[str, ...]
    backend: str
    timeout: float
    explore: bool
    thorough: bool
    allow_rounding: bool
    keep_going: bool
    save_to: str | os.PathLike[str] | None
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        validate(self.targets, self.backend, self.timeout)


def validate(targets: Sequence[str], backend: str, timeout: float) -> None:
    if unknown := [target for target in targets if target not in TARGETS]:
        raise UsageError(f"unknown target {unknown[0]!r}; choose among {', '.join(TARGETS)}")
    if backend != "eager" and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UsageError(f"torch.compile has no backend {backend!r}; try eager, aot_eager or inductor")
    if not timeout > 0:
        raise UsageError(f"the timeout must be a positive number of seconds, not {timeout}")
