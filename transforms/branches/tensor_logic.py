from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Moved, Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable, explicit_super, require_traceable
from rewriter.transforms.branches.logic import is_tested, joined, unchained

_TESTING_HELPERS = ("truth", "negate", "emulated_assert_false", "emulated_assert_true", "cond", "where", "select")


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
            code = _lowered(subject, node)
        except Unlowerable as error:
            yield error.refusal(node, "condition")
            continue
        if code is not None:
            statement = subject.statement_of(node)
            at, prepared = (statement, statement.test) if isinstance(statement, (ast.If, ast.While)) else (node, node)
            yield Edit(at, "Python asks for the truth of a tensor.", [Replace(node, code)], prepares=[prepared])


def _lowered(subject: Subject, node: Any) -> Any:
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
    reads_values = is_guess or any(subject.value(operand).may_be(DATA) for operand in operands[:-1])
    return unchained(node) if reads_values and not (effects.draws or effects.writes) else None


def _short_circuit(subject: Subject, node: ast.BoolOp) -> Any:
    """Replace the operands from the first that tensor values decide by a call of `rt.both` or `rt.either`."""
    index = next((i for i, part in enumerate(node.values[:-1]) if subject.decides(part)), None)
    if index is None:
        return None
    helper = "{rt}.both" if isinstance(node.op, ast.And) else "{rt}.either"
    rest = node.values[index + 1 :]
    effects = subject.effects(rest)
    if effects.writes or any(isinstance(inner, ast.NamedExpr) for part in rest for inner in ast.walk(part)):
        raise Unlowerable("assigns in a later operand", "Split it into nested `if` statements.")
    effects.blockers = []  # Those of later operands are this rule's to fix, in its next round.
    require_traceable(subject, node, rest, effects)
    wants_value = not _is_only_tested(subject, node)
    is_safe = effects.may_run_needlessly if wants_value else not (effects.risky or effects.draws)
    later = joined(node.op, [Moved(part, explicit_super(subject, [part])) for part in rest])
    keywords = {"guarded": None if is_safe else "True", "value": "True" if wants_value else None}
    lowered = call(helper, node.values[index], expression("lambda: {later}", later=later), **keywords)
    return joined(node.op, [*node.values[:index], lowered])


def _is_only_tested(subject: Subject, node: ast.AST) -> bool:
    """Return whether only the truth of `node` counts, to Python or to a helper that an earlier round wrote."""
    parent = subject.parent(node)
    if subject.helper(parent) in ("both", "either"):
        return "value" not in [keyword.arg for keyword in parent.keywords]
    if subject.helper(parent) in _TESTING_HELPERS:
        return parent.args[0] is node
    return is_tested(subject, node) or (
        isinstance(parent, (ast.BoolOp, ast.Lambda)) and _is_only_tested(subject, parent)
    )
