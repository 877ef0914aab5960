from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, call, expression, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import SYMBOLS, is_test_of, joined, unchained
from rewriter.transforms.fx.symbolic import FX, Symbolic, can_be_deferred, is_shape

REASON = "Python's logic asks torch.fx for the truth of a size."
_LOOKUPS = {ast.In: "in", ast.NotIn: "not in"}


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("wide = x.shape[1] > 2 and not x.shape[0] == 1\nreturn x * wide"),
        Example("return x * (1 < x.shape[0] <= 8) + (x.dtype in (torch.float16, torch.bfloat16))"),
    ],
    leaves=[Example("return x * (self.on and x.shape[0] > 1)", "self.on = True")],
)
def fx_logic(subject: Subject) -> Outcomes:
    """`and`, `or`, `not`, `in` and chained comparisons of sizes become nodes of an fx graph."""
    symbolic = Symbolic.of(subject)
    for node in subject.find(ast.BoolOp, ast.UnaryOp, ast.Compare):
        if isinstance(node, ast.BoolOp):
            code = _connected(subject, symbolic, node)
        elif isinstance(node, ast.Compare):
            code = _compared(subject, node) if symbolic.may_fail_as_test(node) else None
        else:
            is_asked = is_test_of(subject.parent(node), node)  # `fx-question` answers the operand.
            is_open = (
                isinstance(node.op, ast.Not)
                and not is_asked
                and symbolic.may_be_number(node)
                and symbolic.may_fail_as_test(node)
            )
            code = call("{rt}.fx_not", node.operand) if is_open else None
        if code is not None:
            yield Edit(node, REASON, [Replace(node, code)])


def _connected(subject: Subject, symbolic: Symbolic, node: ast.BoolOp) -> Any:
    word = "and" if isinstance(node.op, ast.And) else "or"
    for index, part in enumerate(node.values[:-1]):
        rest = node.values[index + 1 :]
        if symbolic.may_be_number(part) and symbolic.may_fail_as_test(part) and can_be_deferred(subject, rest):
            lowered = call(f"{{rt}}.fx_{word}", part, expression("lambda: {rest}", rest=joined(node.op, rest)))
            return joined(node.op, [*node.values[:index], lowered])
    return None


def _compared(subject: Subject, node: ast.Compare) -> Any:
    operands, kinds = [node.left, *node.comparators], [type(op) for op in node.ops]
    if len(kinds) > 1:
        return unchained(node) if can_be_deferred(subject, operands[1:-1]) else None
    # Python compares the items of two tuples itself, and asks for the truth of each result.
    is_itemwise = all(subject.value(o).may_be(Kind.CONTAINER) and not is_shape(o) for o in operands)
    symbol = _LOOKUPS.get(kinds[0]) or (SYMBOLS.get(kinds[0]) if is_itemwise else None)
    return call("{rt}.fx_operate", operands[0], literal(symbol), operands[1]) if symbol else None
