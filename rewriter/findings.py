"""What the rewriter has to say about one place in the source."""

from __future__ import annotations

import dataclasses
from typing import Literal

Status = Literal["fixed", "refused", "unsafe"]
Tier = Literal["plain", "helper", "emulated", ""]


@dataclasses.dataclass(frozen=True)
class Finding:
    """An edit or a refusal. Positions are in the original file: `line` counts from 1, `column` from 0."""

    rule: str
    path: str
    line: int
    column: int
    function: str
    """The qualified name of the function that holds the place."""
    status: Status
    """`unsafe` is an edit that rests on an assumption and was therefore not made."""
    reason: str
    advice: str = ""
    note: str = ""
    """What the edit assumes, freezes or costs, and what a tracer cannot keep."""
    blocks: tuple[str, ...] = ()
    """The tracers that fail or go wrong on the original code. Empty where the edit only tidies."""
    diff: str = ""
    """A unified diff of the whole function."""
    tier: Tier = ""
    """What an edit needs: PyTorch alone, a helper on plain tensors, or the emulator. Empty where no edit was made."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def remains(self) -> bool:
        """Return whether it is a blocker that was not fixed."""
        return self.status != "fixed" and bool(self.blocks)

    @property
    def is_missing_onnx_operator(self) -> bool:
        return self.rule == "unsupported" and self.blocks == ("onnx",)

    @property
    def explanation(self) -> str:
        """Return the reason, and the tier of an edit."""
        return f"{self.reason} ({self.tier})" if self.tier else self.reason

    def __str__(self) -> str:
        advice = f" {self.advice}" if self.advice else ""
        return f"{self.place}: {self.status} [{self.rule}] in {self.function}: {self.explanation}{advice}"
