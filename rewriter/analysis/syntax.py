"""Small questions about `ast` nodes, which any node or `None` may be asked."""

from __future__ import annotations

import ast


def name_of(node: ast.AST | None) -> str:
    """Return the identifier of a plain name, and `""` for anything else."""
    return node.id if isinstance(node, ast.Name) else ""


def is_name(node: ast.AST | None, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def attribute_of(node: ast.AST | None) -> str:
    """Return `name` for `owner.name`, and `""` for anything else."""
    return node.attr if isinstance(node, ast.Attribute) else ""


def callee_of(node: ast.expr) -> ast.expr:
    """Return the function of a call, and any other expression as it is."""
    return node.func if isinstance(node, ast.Call) else node


def is_constant(node: ast.AST | None, value: object) -> bool:
    """Return whether `node` is the literal `value`. `1`, `1.0` and `True` are three literals."""
    return isinstance(node, ast.Constant) and type(node.value) is type(value) and node.value == value
