"""Small questions about `ast` nodes, which any node or `None` may be asked."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping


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


def is_negation(node: ast.AST | None) -> bool:
    """Return whether `node` is `not operand`."""
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def owner_of(node: ast.expr) -> ast.expr:
    """Return `owner` for `owner.name` and `owner[key]`, and any other expression as it is."""
    return node.value if isinstance(node, (ast.Attribute, ast.Subscript)) else node


def arguments_of(call: ast.Call) -> list[ast.expr]:
    """Return the positional arguments, and then the values of the keywords."""
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def keyword_of(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def binding_of(node: ast.AST) -> tuple[list[ast.expr], ast.expr | None]:
    """Return the targets of an assignment or a loop, and what it assigns or runs over. Other nodes have no targets."""
    if isinstance(node, (ast.For, ast.comprehension)):
        return [node.target], node.iter
    if isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
        return [node.target], node.value
    return (node.targets, node.value) if isinstance(node, ast.Assign) else ([], None)


def without_docstring(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body if ast.get_docstring(function) is None else function.body[1:]


def ancestors(parents: Mapping[ast.AST, ast.AST], node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that hold `node`, innermost first."""
    while node in parents:
        node = parents[node]
        yield node
