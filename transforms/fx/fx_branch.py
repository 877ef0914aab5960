from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import Liveness, assigned_names, in_scope
from rewriter.analysis.references import External, Instance
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.code import Moved, Replace, call, expression, statements, tuple_of
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import function, is_in_try, only_expression
from rewriter.transforms.branches.exits import statements_after
from rewriter.transforms.fx.symbolic import FX, Symbolic, can_be_deferred

REASON = "torch.fx cannot decide a branch on sizes, ranks or dtypes."
NOTE = "The graph holds both arms, and runs one. If an arm calls a layer or gives None, it checks the test instead."


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("extra = -x.shape[1] % 3\nif extra > 0:\n    x = F.pad(x, (0, extra))\nreturn x"),
        Example("return x[1:] if x.size(0) > 1 else x"),
        Example("if x.dtype != torch.float32:\n    return x.float()\nreturn x * 2"),
    ],
    leaves=[Example("return x[1:] if self.trim else x", "self.trim = True")],
)
def fx_branch(subject: Subject) -> Outcomes:
    """A branch on sizes whose arms only compute tensors is kept whole in an fx graph, which then fits every size."""
    symbolic = Symbolic.of(subject)
    for node in subject.find(ast.If, ast.IfExp):
        if (
            not symbolic.may_be_number(node.test)
            or not symbolic.may_fail_as_test(node.test)
            or is_in_try(subject, node)
        ):
            continue
        change = _expression(subject, node) if isinstance(node, ast.IfExp) else _statement(subject, node)
        if change is not None:
            yield Edit(node, REASON, [change], NOTE)


def _only_computes(subject: Subject, nodes: list[Any]) -> bool:
    for node in in_scope(nodes):
        if isinstance(node, ast.stmt) and not isinstance(node, (ast.Assign, ast.If, ast.Return, ast.Pass)):
            return False
        targets = subject.value(node.func).references if isinstance(node, ast.Call) else ()
        if any(isinstance(target, Instance) or (isinstance(target, External) and target.built) for target in targets):
            return False
    return all(node in subject.facts.excluded for node in nodes) and can_be_deferred(subject, nodes)


def _expression(subject: Subject, node: ast.IfExp) -> Replace | None:
    arms = [node.body, node.orelse]
    values = [subject.value(arm) for arm in arms]
    if not any(value.holds(ARRAYS | UNSURE | Kind.SHAPE) for value in values) or not _only_computes(subject, arms):
        return None
    if any(value.only(Kind.NONE) for value in values):
        return None
    return Replace(node, call("{rt}.fx_choice", node.test, *(expression("lambda: {arm}", arm=arm) for arm in arms)))


def _statement(subject: Subject, node: ast.If) -> Replace | None:
    """Replace an `if` statement by a call of `rt.fx_choice`, with a function for each arm."""
    returns = isinstance(node.body[-1], ast.Return)
    rest = statements_after(subject, node) if returns and not node.orelse else []
    arms = [node.body, node.orelse or rest]
    exits = [inner for inner in in_scope([*arms[0], *arms[1]]) if isinstance(inner, ast.Return)]
    if exits != ([arm[-1] for arm in arms if arm] if returns else []) or (returns and len(exits) != 2):
        return None
    if (rest and subject.draft.is_elif(node)) or not _only_computes(subject, [*arms[0], *arms[1]]):
        return None
    assigned = assigned_names([*arms[0], *arms[1]])
    results = [] if returns else [name for name in assigned if name in subject.live_after(node)]
    operands = [name for name in assigned if any(name in Liveness(arm, results).at_start for arm in arms)]
    before, after = subject.facts.before[node], subject.facts.after.get(node, {})
    if any(name not in before or before[name].may_be(Kind.UNBOUND) for name in operands):
        return None
    values = [subject.value(end.value) for end in exits if end.value] + [after[n] for n in results if n in after]
    if not any(value.holds(ARRAYS | UNSURE | Kind.SHAPE) for value in values):
        return None
    shorts = [_as_expression(arm, results) for arm in arms]
    operands = operands if None in shorts else []  # A lambda assigns nothing, so it can read them from outside.
    functions: list[Any] = []
    definitions = []
    for name, arm, short in zip(("if_true", "if_false"), arms, shorts, strict=True):
        if short is None:
            functions.append(subject.fresh(name))
            definitions.append(function(functions[-1], operands, [Moved(arm, {})], results or None))
        else:
            functions.append(expression("lambda {names}: {arm}", names=operands, arm=short))
    passed = [tuple_of(operands)] if operands else []
    chosen = call("{rt}.fx_choice", node.test, *functions, *passed)
    last = statements("return {chosen}" if returns else "{results} = {chosen}", results=results, chosen=chosen)
    return Replace([node, *rest], [*definitions, last])


def _as_expression(arm: list[Any], results: list[str]) -> Any:
    """Return what the arm gives, where one expression says it all."""
    if arm:
        return only_expression(arm, results)
    return results[0] if len(results) == 1 else tuple_of(results)
