"""Recognises code that only raises an error, and reads its message."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import always_leaves
from rewriter.transforms.branches.exits import exits_in


def only_raises(arm: list[ast.stmt]) -> bool:
    return always_leaves(arm, (ast.Raise,)) and not exits_in(arm, ast.Return, ast.Break, ast.Continue)


def message_text(node: ast.AST | None) -> str:
    """The fixed part of a message."""
    if isinstance(node, ast.Call):
        is_format = isinstance(node.func, ast.Attribute) and node.func.attr == "format"
        return message_text(node.func.value if is_format else next(iter(node.args), None))  # type: ignore[attr-defined]
    if isinstance(node, ast.JoinedStr):
        return "".join(message_text(part) or "..." for part in node.values)
    if isinstance(node, ast.BinOp):
        return message_text(node.left)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
