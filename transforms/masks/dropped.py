"""A mask that eager mode has dropped and a tracer has kept, and the conditions under which a variable holds one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from rewriter.transforms.masks.execution import Differs
from rewriter.transforms.masks.terms import Fill

CLASS = "__class__"


class Condition(NamedTuple):
    """`(owner.attribute == value) is holds`. For the attribute `CLASS` it stands for `isinstance(owner, value)`."""

    owner: str
    attribute: str
    value: Any
    holds: bool

    def contradicts(self, other: Condition) -> bool:
        if (self.owner, self.attribute) != (other.owner, other.attribute):
            return False
        if self.value == other.value:
            return self.holds != other.holds
        return self.holds and other.holds and self.attribute != CLASS


@dataclasses.dataclass(frozen=True)
class Dropped:
    """Either the same in both runs, or `None` in eager mode and a uniform tensor under the tracer."""

    fill: Fill
    conditions: frozenset[Condition] = frozenset()
    """What is true whenever it is not the same in both."""


Difference: TypeAlias = "Dropped | tuple[Difference, ...] | None"
"""How a value differs between the runs. `None` if it does not."""
Variables: TypeAlias = "dict[str, Difference]"


def either(first: Difference, second: Difference) -> Difference:
    """Return the difference of a value that may be either of two."""
    if first is None or second is None:
        return first or second
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(either, first, second))
    if isinstance(first, Dropped) and isinstance(second, Dropped) and first.fill == second.fill:
        return Dropped(first.fill, first.conditions & second.conditions)
    raise Differs


def merged(*paths: Variables | None) -> Variables | None:
    """Return the variables where paths meet. `None` stands for a path that does not get there."""
    arriving = [variables for variables in paths if variables is not None]
    found: Variables = {}
    for variables in arriving:
        found |= {name: either(found.get(name), difference) for name, difference in variables.items() if difference}
    return found if arriving else None


def with_conditions(
    difference: Difference, change: Callable[[frozenset[Condition]], frozenset[Condition] | None]
) -> Difference:
    """Apply `change` to the conditions. Where it gives `None` they cannot hold, so the runs have the same value."""
    if isinstance(difference, tuple):
        parts = tuple(with_conditions(part, change) for part in difference)
        return parts if any(parts) else None
    if difference is None or (conditions := change(difference.conditions)) is None:
        return None
    return Dropped(difference.fill, conditions)


def narrowed(variables: Variables, condition: Condition) -> Variables:
    def change(known: frozenset[Condition]) -> frozenset[Condition] | None:
        return None if any(map(condition.contradicts, known)) else known | {condition}

    return {name: kept for name, difference in variables.items() if (kept := with_conditions(difference, change))}


def renamed(difference: Difference, names: dict[str, str]) -> Difference:
    """Keep only the conditions on the owners in `names`, under their new names."""
    return with_conditions(
        difference, lambda known: frozenset(c._replace(owner=names[c.owner]) for c in known if c.owner in names)
    )


def rebound(variables: Variables, name: str, difference: Difference) -> Variables:
    """Return the variables after an assignment. What was known of the old object of that name no longer holds."""
    kept = {
        other: with_conditions(value, lambda known: frozenset(c for c in known if c.owner != name))
        for other, value in (variables | {name: difference}).items()
    }
    return {other: value for other, value in kept.items() if value}
