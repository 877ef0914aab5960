"""Finds the rules: the built-in ones, and those that other packages offer under the `rewriter.rules` entry point."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Iterator
from typing import Any

from rewriter.engine.rule import Rule


@functools.cache
def all_rules() -> dict[str, Rule]:
    """Return the rules by name, in running order. Within a stage, those of other packages come last, by name."""
    built_in = importlib.import_module("rewriter.transforms")
    offered = [point.load() for point in importlib.metadata.entry_points(group="rewriter.rules")]
    found = {r.name: r for item in (built_in, *offered) for r in _rules_in(item)}
    rank = {name: index for index, name in enumerate(built_in.ORDER)}
    return {r.name: r for r in sorted(found.values(), key=lambda r: (r.stage, rank.get(r.name, len(rank)), r.name))}


def _rules_in(item: Any) -> Iterator[Rule]:
    """Yield the rules of what an entry point names: a rule, a module or a package."""
    if isinstance(item, Rule):
        yield item
        return
    yield from (value for value in vars(item).values() if isinstance(value, Rule))
    for module in pkgutil.iter_modules(getattr(item, "__path__", ()), f"{item.__name__}."):
        yield from _rules_in(importlib.import_module(module.name))
