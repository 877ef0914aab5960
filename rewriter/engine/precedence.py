"""Where an expression needs parentheses."""

from __future__ import annotations

import ast

_TIGHTEST = 15
_LEVELS: dict[type, int] = {
    **dict.fromkeys((ast.Yield, ast.YieldFrom, ast.NamedExpr, ast.Tuple), 0),
    ast.Lambda: 1,
    ast.IfExp: 2,
    ast.Or: 3,
    ast.And: 4,
    ast.Not: 5,
    ast.Compare: 6,
    ast.BitOr: 7,
    ast.BitXor: 8,
    ast.BitAnd: 9,
    **dict.fromkeys((ast.LShift, ast.RShift), 10),
    **dict.fromkeys((ast.Add, ast.Sub), 11),
    **dict.fromkeys((ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.MatMult), 12),
    **dict.fromkeys((ast.UAdd, ast.USub, ast.Invert), 13),
    ast.Pow: 14,
}


def _level(node: ast.AST) -> int:
    return _LEVELS.get(type(node.op if isinstance(node, (ast.BoolOp, ast.BinOp, ast.UnaryOp)) else node), _TIGHTEST)


def needs_parentheses(parent: ast.AST, slot: ast.AST | None, child: ast.expr) -> bool:
    """Return whether `child` needs them to take the place of `slot` in `parent`."""
    level = _level(child)
    if isinstance(parent, (ast.Attribute, ast.Subscript, ast.Call, ast.Await, ast.Starred)):
        if slot is (parent.func if isinstance(parent, ast.Call) else parent.value):
            return level < _TIGHTEST or (isinstance(child, ast.Constant) and isinstance(child.value, int))
    if isinstance(parent, (ast.BoolOp, ast.UnaryOp)):
        return level < _level(parent)
    if isinstance(parent, ast.BinOp):
        if isinstance(parent.op, ast.BitOr) and level == _LEVELS[ast.BitAnd]:
            return True  # For the reader.
        groups_freely = slot is (parent.right if isinstance(parent.op, ast.Pow) else parent.left)
        return level < _level(parent) or (level == _level(parent) and not groups_freely)
    if isinstance(parent, (ast.Compare, ast.IfExp)):
        return level <= _level(parent)
    if isinstance(parent, (ast.comprehension, ast.FormattedValue)):
        return level <= _LEVELS[ast.IfExp]
    if isinstance(child, ast.Tuple):
        return not isinstance(parent, (ast.Assign, ast.Return, ast.For, ast.Subscript, ast.Expr))
    return level == 0 and not (isinstance(child, ast.NamedExpr) and isinstance(parent, (ast.If, ast.While)))
