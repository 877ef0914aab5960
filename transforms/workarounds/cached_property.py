from __future__ import annotations

import ast

from rewriter.analysis.effects import callee_units, unit_effects
from rewriter.analysis.program import Unit
from rewriter.analysis.state import modules_of
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Replace, call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS

_SETTINGS = """
from functools import cached_property


class Settings:
    @{decorator}
    def scale(self):
        return 2.0
"""


@rule(
    Stage.WORKAROUND,
    ("compile",),
    fixes=[
        Example(
            "return x * self.settings.scale",
            "self.settings = Settings()",
            _SETTINGS.format(decorator="cached_property"),
        )
    ],
    leaves=[
        Example("return x * self.settings.scale", "self.settings = Settings()", _SETTINGS.format(decorator="property"))
    ],
)
def cached_property(subject: Subject) -> Outcomes:
    """A `functools.cached_property` is read without its lock, which `torch.compile` cannot enter.

    If no eager call has filled the cache, a tracer computes the value and stores nothing.
    """
    for node in subject.find(ast.Attribute):
        getters = [unit for _, unit in callee_units(subject.program, subject.facts, node) if _is_cached(unit)]
        effects = [unit_effects(subject.program, unit) for unit in getters]
        is_pure = not any(found.draws or found.stores or found.obstacles for found in effects)
        is_from_inputs = any(unit.result.is_fed() and unit.result.holds(DATA | Kind.INPUT) for unit in getters)
        if is_from_inputs and modules_of(subject.facts, node.value):
            reason = f"`{node.attr}` keeps what the first call's inputs gave, which a tracer does not."
            yield Refusal(node, reason, "Keep it in a buffer.", DEFAULT_TRACERS)
        elif getters and is_pure and isinstance(node.ctx, ast.Load):
            code = call("{rt}.read_cached_property", node.value, literal(node.attr))
            yield Edit(node, f"The first read of `{node.attr}` takes a lock.", [Replace(node, code)])


def _is_cached(unit: Unit) -> bool:
    return "functools.cached_property" in map(unit.source.module.dotted, unit.source.node.decorator_list)
