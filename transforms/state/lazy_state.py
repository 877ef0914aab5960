from __future__ import annotations

import ast

from rewriter.analysis.state import absence_test, modules_of, state_of
from rewriter.analysis.unset_state import other_absence_test
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Replace, Template, call, expression, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

_BLOCKS = ("export",)


@rule(
    Stage.OPTIONAL,
    ("export", "compile"),
    fixes=[
        Example(
            "if self.centre is None:\n    self.centre = x.detach().mean(0)\nreturn x - self.centre",
            "self.centre = None",
        ),
        Example("y = x if self.last is None else x - self.last\nself.last = x.detach()\nreturn y", "self.last = None"),
    ],
    leaves=[
        Example("if self.ramp is None:\n    self.ramp = torch.arange(4)\nreturn x + self.ramp", "self.ramp = None")
    ],
)
def lazy_state(subject: Subject) -> Outcomes:
    """An attribute that the first call sets is tested in the exported program's state, and not on the module.

    Without that, an exported model takes each call for its first. A cache that no input's values fill needs nothing.
    For `torch.compile`, a plain alternative to the test is asked first, which spares a recompile.
    """
    exports = "export" in subject.options.tracers
    for node in subject.find(ast.Compare, ast.Call):
        if exports and (standard := _as_standard_test(subject, node)) is not None:
            reason = "An exported program would not see that an earlier call set this."
            yield Edit(node, reason, [Replace(node, standard)], prepares=[node], blocks=_BLOCKS)
        owner, name, when_unset = absence_test(node) or (node, "", False)
        modules = modules_of(subject.facts, owner) if name else set()
        if not modules or name not in state_of(subject.program, modules).carried:
            continue
        values = [subject.program.attribute(subject.unit, module, name) for module in modules]
        reason = f"An exported program would not see that an earlier call set `{name}`."
        if not exports:
            if (other := _plain_alternative(subject, node)) is not None:
                change = Replace(subject.parent(node), expression("{other} or {test}", other=other, test=node))
                reason = f"The second call would compile again, since `{name}` is then set."
                yield Edit(node, reason, [change], blocks=())
        elif isinstance(subject.parent(node), ast.BoolOp) and len(subject.parent(node).values) > 2:
            yield Refusal(node, reason, "Pass it in as an argument, or keep it in a buffer.", _BLOCKS)
        elif not (isinstance(node, ast.Call) and any(value and value.may_be(Kind.NONE) for value in values)):
            subject.program.memo["lazy", frozenset(modules)] = True
            test, whole = call("{rt}.is_unset", owner, literal(name)), node
            if absence_test(subject.parent(node)):
                whole, when_unset = subject.parent(node), not when_unset
            code = test if when_unset else expression("not {test}", test=test)
            if (other := _plain_alternative(subject, whole)) is not None:
                whole = subject.parent(whole)
                code = expression("{other} or {test}", other=other, test=code)
            yield Edit(node, reason, [Replace(whole, code)], prepares=[node], blocks=_BLOCKS)


def _as_standard_test(subject: Subject, node: ast.AST) -> Template | None:
    """Rewrite any other test of state that starts unset as one with `is None` or `hasattr`."""
    found = other_absence_test(subject.program, subject.facts, node)
    if found is None:
        return None
    owner, name = found
    if name not in state_of(subject.program, modules_of(subject.facts, owner)).carried:
        return None
    held = expression("{owner}.{name}", owner=owner, name=name)
    match node:
        case ast.Call(ast.Name("getattr"), [_, key, default]):
            return expression(
                "{held} if hasattr({owner}, {key}) else {default}", held=held, owner=owner, key=key, default=default
            )
    return expression("{held} is not None", held=held)


def _plain_alternative(subject: Subject, test: ast.expr) -> ast.expr | None:
    """Return the comparison in `test or length == 0`. If it comes first, an exported program may need no state."""
    match subject.parent(test):
        case ast.BoolOp(ast.Or(), [first, ast.Compare(ast.Name(), [ast.Eq()], [ast.Constant()]) as other]):
            is_bound = not subject.value(other.left).may_be(Kind.UNBOUND)
            return other if first is test and is_bound and not subject.value(other).may_be(DATA) else None
    return None
