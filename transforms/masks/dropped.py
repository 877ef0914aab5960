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


Carried: TypeAlias = "Dropped | tuple[Carried, ...] | None"
"""How a value differs between the runs. `None` if it does not."""
Variables: TypeAlias = "dict[str, Carried]"


def either(first: Carried, second: Carried) -> Carried:
    if first is None or second is None:
        return first or second
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(either, first, second))
    if isinstance(first, Dropped) and isinstance(second, Dropped) and first.fill == second.fill:
        return Dropped(first.fill, first.conditions & second.conditions)
    raise Differs


def merged(*paths: Variables | None) -> Variables | None:
    """The variables where paths meet. `None` stands for a path that does not get there."""
    arriving = [variables for variables in paths if variables is not None]
    found: Variables = {}
    for variables in arriving:
        found |= {name: either(found.get(name), carried) for name, carried in variables.items() if carried}
    return found if arriving else None


def with_conditions(
    carried: Carried, change: Callable[[frozenset[Condition]], frozenset[Condition] | None]
) -> Carried:
    """Where `change` gives `None`, the conditions cannot hold, so the value is the same in both runs."""
    if isinstance(carried, tuple):
        parts = tuple(with_conditions(part, change) for part in carried)
        return parts if any(parts) else None
    conditions = None if carried is None else change(carried.conditions)
    return None if carried is None or conditions is None else Dropped(carried.fill, conditions)


def narrowed(variables: Variables, condition: Condition) -> Variables:
    def change(known: frozenset[Condition]) -> frozenset[Condition] | None:
        return None if any(map(condition.contradicts, known)) else known | {condition}

    return {name: kept for name, carried in variables.items() if (kept := with_conditions(carried, change))}


def renamed(carried: Carried, names: dict[str, str]) -> Carried:
    """With the conditions on the owners in `names` alone, under their new names."""
    return with_conditions(
        carried, lambda known: frozenset(c._replace(owner=names[c.owner]) for c in known if c.owner in names)
    )


def rebound(variables: Variables, name: str, carried: Carried) -> Variables:
    """The variables after an assignment. What was known of the old object of that name no longer holds."""
    kept = {
        other: with_conditions(value, lambda known: frozenset(c for c in known if c.owner != name))
        for other, value in (variables | {name: carried}).items()
    }
    return {other: value for other, value in kept.items() if value}
