from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Moved, Replace, call, chained, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable, explicit_super, require_traceable

_TESTING_HELPERS = (
    "truth",
    "negate",
    "emulated_assert_false",
    "emulated_assert_true",
    "cond",
    "where",
    "select",
    "both",
    "either",
)
_SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


@rule(
    Stage.NORMALISE,
    attempt="emulated",
    fixes=[
        Example("return x / (x.relu().min() or 1.0)"),
        Example("i = (x[0] * 2).long()\nif i.abs().max() < 3 and x[i].sum() > 0:\n    x = x + 1\nreturn x"),
        Example("return x * (-1 < x.mean() < 1) + (0 in (x > 0).long())"),
    ],
    leaves=[Example("return x + 1 if self.training and not x.shape[0] else x")],
)
def tensor_logic(subject: Subject) -> Outcomes:
    """`and`, `or`, `not`, `in` and chained comparisons on tensor values become helpers that stay in the graph.

    The test of a branch mostly needs none of this: `tensor-branch` writes it with `&`, `|` and `~`.
    Eager mode keeps the short circuit. Traced, an operand that may fail runs under `torch.cond`.
    """
    for node in subject.find(ast.BoolOp, ast.UnaryOp, ast.Compare):
        try:
            code = _respelled(subject, node)
        except Unlowerable as error:
            yield error.refusal(node, "condition")
            continue
        if code is not None:
            statement = subject.statement_of(node)
            part = statement.test if isinstance(statement, (ast.If, ast.While)) else statement
            at = statement if part is not statement else node
            yield Edit(
                at,
                "Python asks for the truth of a tensor.",
                [Replace(node, code)],
                prepares=[at if at is node else part],
            )


def _respelled(subject: Subject, node: Any) -> Any:
    if isinstance(node, ast.BoolOp):
        return _short_circuit(subject, node)
    if isinstance(node, ast.UnaryOp):
        is_decided = isinstance(node.op, ast.Not) and subject.decides(node.operand)
        return call("{rt}.negate", node.operand) if is_decided else None
    operands = [node.left, *node.comparators]
    is_guess = subject.decides(node) and subject.value(node).may_be(Kind.INPUT)
    if len(node.ops) == 1:
        if not isinstance(node.ops[0], (ast.In, ast.NotIn)) or not (subject.value(node).may_be(Kind.HOST) or is_guess):
            return None
        found = call("{rt}.contains", operands[1], operands[0])
        return found if isinstance(node.ops[0], ast.In) else expression("not {found}", found=found)
    effects = subject.effects(operands[1:-1])
    if (
        not (is_guess or any(subject.value(operand).may_be(DATA) for operand in operands[:-1]))
        or effects.draws
        or effects.writes
    ):
        return None
    if not all(type(op) in _SYMBOLS for op in node.ops):
        return None
    slots = {f"operand{index}": operand for index, operand in enumerate(operands)}
    links = [f"{{operand{i}}} {_SYMBOLS[type(op)]} {{operand{i + 1}}}" for i, op in enumerate(node.ops)]
    return expression(" and ".join(links), **slots)


def _short_circuit(subject: Subject, node: ast.BoolOp) -> Any:
    index = next((i for i, part in enumerate(node.values[:-1]) if subject.decides(part)), None)
    if index is None:
        return None
    word, helper = (" and ", "{rt}.both") if isinstance(node.op, ast.And) else (" or ", "{rt}.either")
    rest = node.values[index + 1 :]
    effects = subject.effects(rest)
    if effects.writes or any(isinstance(inner, ast.NamedExpr) for part in rest for inner in ast.walk(part)):
        raise Unlowerable("assigns in a later operand", "Split it into nested `if` statements.")
    effects.blockers = []  # Those of later operands are this rule's to fix, in its next round.
    require_traceable(subject, node, rest, effects)
    wants_value = not _is_only_tested(subject, node)
    is_safe = effects.may_run_needlessly if wants_value else not (effects.risky or effects.draws)
    later = chained(word, [Moved(part, explicit_super(subject, [part])) for part in rest])
    keywords = {"guarded": None if is_safe else "True", "value": "True" if wants_value else None}
    lowered = call(helper, node.values[index], expression("lambda: {later}", later=later), **keywords)
    return chained(word, [*node.values[:index], lowered])


def _is_only_tested(subject: Subject, node: ast.AST) -> bool:
    parent = subject.parent(node)
    if getattr(parent, "test", None) is node or isinstance(getattr(parent, "op", None), ast.Not):
        return True
    if isinstance(parent, ast.Call) and subject.helper(parent) in _TESTING_HELPERS:
        is_operand = subject.helper(parent) in ("both", "either")
        return "value" not in [k.arg for k in parent.keywords] if is_operand else parent.args[0] is node
    return isinstance(parent, (ast.BoolOp, ast.Lambda)) and _is_only_tested(subject, parent)
