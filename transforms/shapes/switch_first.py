from __future__ import annotations

import ast

from rewriter.analysis.values import NUMBERS, Kind
from rewriter.engine.code import Replace, chained
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.shapes.sizes import Sizes

_SCALED = "if {}:\n    x = x * 2\nreturn x + 1"


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[
        Example(_SCALED.format("x.shape[1] > 6 and self.scales and not self.training"), "self.scales = False"),
        Example(_SCALED.format("x.shape[1] <= 6 or not self.scales"), "self.scales = False"),
    ],
    leaves=[
        Example(_SCALED.format("self.scales and x.shape[1] > 6"), "self.scales = False"),
        Example(_SCALED.format("x.shape[1] > 6 and self.scales[0]"), "self.scales = [False]"),
    ],
)
def switch_first(subject: Subject) -> Outcomes:
    """In `length > limit and self.setting`, the setting is read first, as it may make the comparison needless.

    Python would compare the length first, and the comparison alone pins an export to one side of the limit.
    """
    sizes = Sizes(subject.facts)
    for node in subject.find(ast.If, ast.IfExp, guarded=True):
        if not isinstance(test := node.test, ast.BoolOp) or subject.decides(test):
            continue
        switches = [part for part in test.values if _is_switch(subject, part, isinstance(test.op, ast.Or))]
        earlier = test.values[: test.values.index(switches[0])] if switches else []
        effects = subject.effects(earlier)
        if any(map(sizes.tests_length, earlier)) and not (effects.writes or effects.draws or effects.units):
            parts = [*switches, *(part for part in test.values if part not in switches)]
            code = chained(" or " if isinstance(test.op, ast.Or) else " and ", parts)
            reason = "The length is compared before the setting that may rule this out."
            yield Edit(node, reason, [Replace(test, code)])


def _is_switch(subject: Subject, node: ast.expr, ending: bool) -> bool:
    """Return whether it reads an attribute that is always there, and whose truth may be `ending`, ending the test."""
    read = node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not) else node
    if not isinstance(read, ast.Attribute) or read in subject.facts.callees:
        return False
    if ast.unparse(read.value).removesuffix(".config") != subject.receiver_name(node):
        return False
    value = subject.value(read)
    is_setting = value.only(NUMBERS | Kind.NONE) and not value.may_be(Kind.SHAPE)
    return is_setting and (not subject.program.resolver.is_live or subject.value(node).known_truth() is ending)
