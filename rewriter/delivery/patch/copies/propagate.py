"""Carries the edit of one function to its origin and to all the copies of that."""

from __future__ import annotations

import dataclasses

from rewriter.delivery.patch.copies.apply import Hunk, apply_hunks, hunks_between
from rewriter.delivery.patch.copies.find import CopyFinder, model_name
from rewriter.engine.draft import Draft
from rewriter.sources.module import SourceFunction


@dataclasses.dataclass
class EditedCopies:
    edited: dict[SourceFunction, list[str]] = dataclasses.field(default_factory=dict)
    """The new lines of each, the first function's included."""
    origin: SourceFunction | None = None
    """Where the edited code comes from, if that is another model."""
    missed: list[SourceFunction] = dataclasses.field(default_factory=list)
    """Modular definitions that the edit did not fit."""

    @property
    def files(self) -> int:
        return len({function.module for function in self.edited})


def propagate(
    function: SourceFunction, lines: list[str], finder: CopyFinder, limit: int | None = None
) -> EditedCopies:
    """Apply an edit to all copies. With `limit`, stop once it has an origin elsewhere and is in more files."""
    copies, pending = EditedCopies({function: lines}), [function]
    while pending and (limit is None or copies.origin is None or copies.files <= limit):
        source = pending.pop(0)
        old = Draft.of(source).own_lines
        hunks = hunks_between(old, copies.edited[source])
        inherited, modular = hunks, None
        for copy in finder.of(source):
            target = copy.function
            if copy.role == "modular":  # What fits it is this model's own, and is not looked for further up.
                new, inherited = _applied(source, hunks, target)
                modular = target
                if inherited != hunks:
                    copies.edited.setdefault(target, new)
                continue
            wanted = inherited if copy.role == "origin" else hunks
            new, left = _applied(source, wanted, target)
            if left or not wanted:
                continue
            if copy.role == "origin":
                inherited = []
                copies.origin = target if source in (function, copies.origin) else copies.origin
            if target not in copies.edited:
                copies.edited[target] = new
                pending.append(target)
        if modular is not None and inherited:
            copies.missed.append(modular)
    return copies


def _applied(source: SourceFunction, hunks: list[Hunk], target: SourceFunction) -> tuple[list[str], list[Hunk]]:
    models = {model_name(source.module), model_name(target.module)}
    return apply_hunks(Draft.of(source).own_lines, hunks, Draft.of(target).own_lines, models)
