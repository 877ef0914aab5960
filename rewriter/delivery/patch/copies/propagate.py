"""Carries the edit of one function to its origin and to all the copies of that."""

from __future__ import annotations

import dataclasses

from rewriter.delivery.patch.copies.apply import Hunk, hunks_between, transplanted
from rewriter.delivery.patch.copies.find import Relatives, model_name
from rewriter.engine.draft import Draft
from rewriter.sources.module import SourceFunction


@dataclasses.dataclass
class Family:
    members: dict[SourceFunction, list[str]] = dataclasses.field(default_factory=dict)
    """The new lines of each, the first function's included."""
    origin: SourceFunction | None = None
    """Where the edited code comes from, if that is another model."""
    missed: list[SourceFunction] = dataclasses.field(default_factory=list)
    """Modular definitions that the edit did not fit."""

    @property
    def files(self) -> int:
        return len({function.module for function in self.members})


def family_of(function: SourceFunction, lines: list[str], relatives: Relatives, limit: int | None = None) -> Family:
    """With `limit`, the search stops once the code has shown to come from elsewhere and to be in more files."""
    family, pending = Family({function: lines}), [function]
    while pending and (limit is None or family.origin is None or family.files <= limit):
        source = pending.pop(0)
        old = Draft.of(source).own_lines
        hunks = hunks_between(old, family.members[source])
        inherited, recipe = hunks, None
        for relative in relatives.of(source):
            target = relative.function
            if relative.role == "recipe":  # What fits it is this model's own, and is not looked for further up.
                new, inherited = _applied(source, hunks, target)
                recipe = target
                if inherited != hunks:
                    family.members.setdefault(target, new)
                continue
            wanted = inherited if relative.role == "origin" else hunks
            new, left = _applied(source, wanted, target)
            if left or not wanted:
                continue
            if relative.role == "origin":
                inherited = []
                family.origin = target if source in (function, family.origin) else family.origin
            if target not in family.members:
                family.members[target] = new
                pending.append(target)
        if recipe is not None and inherited:
            family.missed.append(recipe)
    return family


def _applied(source: SourceFunction, hunks: list[Hunk], target: SourceFunction) -> tuple[list[str], list[Hunk]]:
    models = {model_name(source.module), model_name(target.module)}
    return transplanted(Draft.of(source).own_lines, hunks, Draft.of(target).own_lines, models)
