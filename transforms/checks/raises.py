"""Shared by the rules for checks: recognises code that only raises, and builds the parts of a traced check."""

from __future__ import annotations

import ast
import re
from typing import Any

from rewriter.analysis.liveness import always_leaves
from rewriter.engine.code import Replace, call, literal
from rewriter.transforms.branches.exits import exits_in


def only_raises(arm: list[ast.stmt]) -> bool:
    return always_leaves(arm, (ast.Raise,)) and not exits_in(arm, ast.Return, ast.Break, ast.Continue)


def check_message(error: ast.AST | None, test: ast.expr) -> Any:
    """Return the string literal that a graph raises in the place of `error`."""
    return literal(_fixed_text(error) or f"check failed: {ast.unparse(test)}")


def _fixed_text(node: ast.AST | None) -> str:
    """Return the part of a message that does not depend on values."""
    match node:
        case ast.Call(func=ast.Attribute(value=text, attr="format")):
            return re.sub(r"\{[^{}]*\}", "...", _fixed_text(text))
        case ast.Call(args=[text, *_]) | ast.BinOp(left=text):
            return _fixed_text(text)
        case ast.JoinedStr(values=parts):
            return "".join(_fixed_text(part) or "..." for part in parts)
        case ast.Constant(value=str(message)):
            return message
    return ""


def traced_check(check: ast.Call, position: int) -> Replace:
    """Wrap one of torch's `_check` functions, whose condition is the argument at `position`."""
    arguments = [check.func, literal(position)] if position else [check.func]
    return Replace(check.func, call("{rt}.traced_check", *arguments))
