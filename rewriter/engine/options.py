"""What the user asked of one rewrite."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable

from rewriter.analysis.contracts import COMPILING
from rewriter.engine.registry import all_rules
from rewriter.engine.rule import Rule
from rewriter.errors import UsageError
from rewriter.sources.module import SourceFunction
from rewriter.tracers import DEFAULT_TRACERS, EVERY_TRACER

Names = Iterable[str] | str | None


@dataclasses.dataclass(frozen=True)
class Options:
    target: str | None = None
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    """Names of rules, and qualified names of functions or classes."""
    unsafe: bool = False
    tidy: bool = True
    """Whether rules that fix no blocker run too."""
    line_length: int = 119
    plain: bool = False
    """Whether to refuse what needs the emulator."""
    also: tuple[str, ...] = ()
    """Tracers to serve beside the target."""
    library_helpers: tuple[str, ...] = ()
    """The functions for tracing that the repository under edit has, and that a patch should prefer."""
    edits_users: bool = False
    """Whether the classes of other files that use a decorator get what its edit adds to `__init__`."""
    state: str = "keep"
    """With `"fresh"`, each traced call starts from the initial state and writes nothing."""
    torch: tuple[int, ...] | None = None
    """The release of torch that will run the result. Only a rewrite at load time knows it."""

    @classmethod
    def checked(
        cls,
        target: str | None = None,
        only: Names = None,
        skip: Names = None,
        unsafe: bool = False,
        tidy: bool = True,
        line_length: int = 119,
        plain: bool = False,
        state: str = "keep",
    ) -> Options:
        if target is not None and target not in EVERY_TRACER:
            raise UsageError(f"unknown target {target!r}: choose from {', '.join(EVERY_TRACER)}")
        if state not in ("keep", "fresh"):
            raise UsageError(f'state takes "keep" or "fresh", not {state!r}')
        if state == "fresh" and target == "fx":
            raise UsageError('state="fresh" does not serve the target fx')
        chosen = None if only is None else _names(only)
        options = cls(target, chosen, _names(skip or ()), unsafe, tidy, line_length, plain, state=state)
        # Whatever else is skipped may be a function, whose name cannot hold a hyphen.
        for name in (*(options.only or ()), *(name for name in options.skip if "-" in name)):
            if name not in all_rules():
                close = difflib.get_close_matches(name, all_rules(), n=1)
                raise UsageError(f"unknown rule {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
        return options

    @property
    def tracers(self) -> frozenset[str]:
        """Return the tracers to serve.

        With no target, `plain` leaves out jax, which runs no `torch.cond` and no shape that depends on data.
        """
        if self.target is not None:
            return frozenset([self.target, *self.also])
        return COMPILING if self.plain else frozenset(DEFAULT_TRACERS)

    @property
    def is_torch_only(self) -> bool:
        """Return whether all tracers are torch's compilers, which take `torch.cond`, `.item()` and unbacked sizes."""
        return self.tracers <= COMPILING

    @property
    def is_minimal(self) -> bool:
        """Return whether this is for a patch that fixes only what stops a tracer."""
        return self.edits_users and not self.tidy

    def skips(self, source: SourceFunction) -> bool:
        dotted = f".{source.module.name}.{source.qualname}.".replace(".<locals>", "")
        return any(f".{name}.".replace(".<locals>", "") in dotted for name in self.skip)

    def rules_for(self, source: SourceFunction, dialect: str = "torch") -> list[Rule]:
        if self.skips(source) or (dialect == "torch" and source.module.dialect == "jax"):
            return []
        return [rule for rule in all_rules().values() if rule.dialect == dialect and self._wants(rule)]

    def _wants(self, rule: Rule) -> bool:
        names = {rule.name, *rule.instead_of}
        if names.intersection(self.skip) or (self.only is not None and names.isdisjoint(self.only)):
            return False
        if rule.blocks:
            return bool(self.tracers & {*rule.blocks, *rule.speeds_up})
        return self.tidy or self.only is not None


def _names(given: Iterable[str] | str) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise UsageError("`only` and `skip` take names, as strings")
    spelled = [name.strip() for name in names if name.strip()]
    return tuple(name.replace("_", "-") if name.replace("_", "-") in all_rules() else name for name in spelled)
