"""Reads and builds `and`, `or`, `not` and comparisons, for the rules that lower them for torch, torch.fx and jax."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.engine.code import chained, expression
from rewriter.engine.subject import Subject

SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def negated(node: ast.AST | None) -> ast.expr | None:
    """Return `x` for `not x`, and `None` for anything else."""
    return node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not) else None


def is_identity_test(node: ast.Compare) -> bool:
    return isinstance(node.ops[0], (ast.Is, ast.IsNot))


def is_test_of(parent: ast.AST | None, node: ast.AST) -> bool:
    return isinstance(parent, (ast.If, ast.IfExp, ast.While, ast.Assert)) and parent.test is node


def is_tested(subject: Subject, node: ast.AST) -> bool:
    """Return whether `node` is a whole test or the operand of `not`, so that only its truth counts."""
    parent = subject.parent(node)
    return is_test_of(parent, node) or negated(parent) is node


def conjuncts(test: ast.expr) -> list[ast.expr]:
    """Return the operands of an `and`, or else the test itself."""
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def joined(operator: ast.boolop, parts: list[Any]) -> Any:
    return chained(" and " if isinstance(operator, ast.And) else " or ", parts)


def unchained(node: ast.Compare) -> Any:
    """Return `a < b and b < c` for `a < b < c`, or `None` if the chain holds `is` or `in`. It evaluates `b` twice."""
    if not all(type(op) in SYMBOLS for op in node.ops):
        return None
    links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
    return chained(" and ", [expression(f"{{a}} {SYMBOLS[type(op)]} {{b}}", a=a, b=b) for a, op, b in links])
