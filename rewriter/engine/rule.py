"""What a rule is, and what it can answer."""

from __future__ import annotations

import ast
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rewriter.engine.code import Change
from rewriter.tracers import EVERY_TRACER

if TYPE_CHECKING:
    from rewriter.engine.subject import Subject


class Stage(enum.IntEnum):
    """A rule runs only when no rule of an earlier stage has anything left to change."""

    GUARD = 10
    OPTIONAL = 20
    VALUES = 30
    NORMALISE = 40
    LOWER = 50
    STATE = 60
    WORKAROUND = 70
    HOIST = 80
    REPORT = 90
    # Rules of other packages use these names of release 0.1.0.
    RESPELL = WORKAROUND
    TIDY = HOIST


@dataclasses.dataclass(frozen=True)
class Edit:
    at: ast.AST
    reason: str
    """What is wrong with the code, as a sentence."""
    changes: Sequence[Change]
    note: str = ""
    setup: Sequence[Any] = ()
    """Statements about `self` for the end of `__init__`. At load time they run on each built instance."""
    assumes: str = ""
    """What must be true for the edit to be exact. An edit that assumes anything is made only on request."""
    prepares: Sequence[ast.AST] = ()
    """Code that it only readies for other rules. The edit is taken back if a rule refuses anything in there."""
    blocks: tuple[str, ...] | None = None
    """Where they are not the rule's."""


@dataclasses.dataclass(frozen=True)
class Refusal:
    at: ast.AST
    reason: str
    advice: str
    blocks: tuple[str, ...] | None = None
    is_final: bool = False
    """Whether the emulator would not help, and the code around it can still be edited."""


Outcomes = Iterable[Edit | Refusal]


@dataclasses.dataclass(frozen=True)
class Example:
    """The body of `forward(self, x)` in a small module. The tests run it on 3 by 4 inputs of both signs."""

    forward: str
    init: str = ""
    outside: str = ""
    """Module-level code. `torch`, `nn`, `F`, `math` and `np` are imported."""
    target: str | None = None
    """The tracer to rewrite for. For a rule of the plain attempt, `None` stands for export."""
    state: str = "keep"
    unsafe: bool = False

    def source(self) -> str:
        blocks = [inspect.cleandoc("\n" + code) if "\n" in code else code for code in (self.init, self.forward)]
        init, forward = ("\n".join(f"        {line}".rstrip() for line in code.split("\n")) for code in blocks)
        header = (
            "import math\n\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
        )
        outside = "\n" + inspect.cleandoc("\n" + self.outside) + "\n" if self.outside else ""
        init = f"{init}\n" if self.init else ""
        return (
            f"{header}{outside}\n\nclass Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"{init}\n    def forward(self, x):\n{forward}\n"
        )


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    explanation: str
    stage: Stage
    blocks: tuple[str, ...]
    """The tracers that the code which it fixes stops. Empty for a rule that only tidies."""
    run: Callable[[Subject], Outcomes]
    fixes: Sequence[Example] = ()
    leaves: Sequence[Example] = ()
    """Code that it has nothing to say about."""
    refuses: Sequence[Example] = ()
    dialect: str = "torch"
    attempt: Literal["plain", "emulated", "both"] = "both"
    """A function is first tried without the emulator, and rewritten again with it if a blocker is left."""
    instead_of: tuple[str, ...] = ()
    """The rules that fix the same code with the emulator. To select or skip one of them does that to this one too."""
    speeds_up: tuple[str, ...] = ()
    """Tracers that the code does not stop, and for which the rule runs all the same."""
    needs_torch: tuple[int, int] = (2, 8)
    """The oldest release of torch that traces its edits. At load time they are refused under an older one."""

    @property
    def summary(self) -> str:
        return self.explanation.partition("\n")[0]


def rule(
    stage: Stage, blocks: tuple[str, ...] = EVERY_TRACER, **details: Any
) -> Callable[[Callable[[Subject], Outcomes]], Rule]:
    """Make a rule of a function, which gives it its name and, by its docstring, its explanation."""

    def decorate(run: Callable[[Subject], Outcomes]) -> Rule:
        return Rule(run.__name__.replace("_", "-"), inspect.getdoc(run) or "", stage, blocks, run, **details)

    return decorate
