from __future__ import annotations

import ast
import contextlib
from typing import Any

from rewriter.analysis.attribute_uses import uses_around
from rewriter.analysis.state import modules_of
from rewriter.engine.code import call, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of
from rewriter.transforms.state.arms import Arm, beside_span, plain_guard, set_for_this_call

_TABLES = 'self.register_buffer("rates", torch.arange(4.0), persistent=False)\nself.short = self.rates'
_CHOICE = """
if x.max() > 2:
    if not hasattr(self, "long"):
        self.long = torch.arange(4.0) / 4
    self.register_buffer("rates", self.long, persistent=False)
else:
    self.short = self.short.to(x.device)
    self.register_buffer("rates", self.short, persistent=False)
"""


@rule(
    Stage.OPTIONAL,
    attempt="plain",
    instead_of=("tensor-branch",),
    fixes=[
        Example(f"{_CHOICE}return x * self.rates", _TABLES),
        Example(
            "if x.max() > 2:\n    self.rates = self.short / 4\nelse:\n    self.rates = self.short\n"
            "return x * self.rates",
            "self.rates = torch.ones(4)\nself.short = torch.arange(4.0)",
        ),
    ],
    leaves=[
        Example(f"x = x + self.rates{_CHOICE}return x * self.rates", _TABLES),
        Example("if x.max() > 2:\n    self.rates = self.short / 4\nreturn x * self.rates", _TABLES),
        Example(_CHOICE.replace("self.long, p", "self.rates / 4, p") + "return x * self.rates", _TABLES),
    ],
)
def chosen_table(subject: Subject) -> Outcomes:
    """A branch on tensor values that sets an attribute to one of two constant tables becomes `torch.where`.

    Both arms set the attribute before anything reads it, so no call depends on an earlier one, and an exported program
    needs no state. A table that the first call stores is computed in the graph. Eager mode keeps the branch.
    """
    if (guard := plain_guard(subject)) is None:
        return
    for node in subject.find(ast.If):
        if subject.decides(node.test) and node.orelse and subject.effects([node]).stores:
            with contextlib.suppress(NoPlainForm):
                change = beside_span(subject, [node], _traced(subject, node), guard)
                yield Edit(node, "Tensor values decide which table is used.", [change])


def _traced(subject: Subject, node: ast.If) -> list[Any]:
    first, second = (Arm(subject, [node], body, {}) for body in (node.body, node.orelse))
    writes = [*first.writes.values(), *second.writes.values()]
    if not writes or first.writes.keys() != second.writes.keys() or not all(write.is_tensor for write in writes):
        raise NoPlainForm
    modules = modules_of(subject.facts, writes[0].store.owner)
    earlier, _ = uses_around(subject.program, subject.unit, subject.facts, [node])
    if any(use.name in first.writes and use.modules & modules and use.store is None for use in earlier):
        raise NoPlainForm
    test = condition_of(subject, [node.test]).as_scalar()
    code = [*first.steps, *second.steps]
    if len(first.writes) > 1:
        code.append(statements("{name} = {test}", name=(name := subject.fresh("taken")), test=test))
        test = name
    for key, write in first.writes.items():
        other = second.writes[key]
        code.append(set_for_this_call(subject, [write, other], call("torch.where", test, write.code, other.code)))
    return code
