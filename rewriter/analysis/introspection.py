"""Finds code that asks about itself, and so would notice a rewrite: about its variables, or about an exact class."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from rewriter.analysis.contracts import words
from rewriter.analysis.liveness import read_names
from rewriter.analysis.syntax import attribute_of, name_of

_UNBOUND_ERRORS = ("NameError", "UnboundLocalError")
_WAYS_TO_ASK = words("locals vars dir eval exec sys inspect currentframe _getframe").union(_UNBOUND_ERRORS)


def variable_questions(function: ast.FunctionDef, nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Describe each way in which `function` can see what `nodes` bind, other than by reading a variable."""
    if _WAYS_TO_ASK.isdisjoint(read_names(function.body)):
        return
    names = [node for node in nodes if isinstance(node, ast.Name)]
    if not names:
        return
    bound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    first_line = min(name.lineno for name in names)
    keys: dict[ast.AST, object] = {}
    for node in ast.walk(function):
        match node:
            case (
                ast.Compare(left=ast.Constant(key), ops=[ast.In() | ast.NotIn()], comparators=[table])
                | ast.Subscript(value=table, slice=ast.Constant(key))
                | ast.Call(func=ast.Attribute(value=table, attr="get"), args=[ast.Constant(key), *_])
            ):
                keys[table] = key
            case (
                ast.Call(func=ast.Name("locals" | "vars" | "dir"), args=[])
                | ast.Call(func=ast.Name("eval" | "exec"), args=[_])
                | ast.Attribute(attr="f_locals")
            ):
                is_seen = keys[node] in bound if node in keys else node.lineno >= first_line
                if is_seen:
                    yield f"changes the variables that `{ast.unparse(node)}` sees"
            case ast.Try(body=body, handlers=handlers) if any(map(_catches_unbound, handlers)):
                read = {part.id for statement in body for part in ast.walk(statement) if isinstance(part, ast.Name)}
                yield from (f"binds `{name}`, whose absence a `try` catches" for name in sorted(bound & read))


def _catches_unbound(handler: ast.ExceptHandler) -> bool:
    parts = ast.walk(handler.type) if handler.type else ()
    return any(name_of(part) in _UNBOUND_ERRORS for part in parts)


def class_reads(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Find each `type(x)`, `x.__class__` or `cls` for which a subclass would not do, and its parent."""
    is_of_class = any(ast.unparse(decorator) == "classmethod" for decorator in function.decorator_list)
    receiver = function.args.args[0].arg if is_of_class and function.args.args else ""
    for parent in ast.walk(function):
        match parent:
            case ast.Call(ast.Name("map"), [ast.Name("type") as asking, _]) | ast.keyword(
                "key", ast.Name("type") as asking
            ):
                yield asking, parent
        # A subclass inherits its attributes, but a write to one stays with the subclass.
        is_read = isinstance(parent, ast.Attribute) and isinstance(parent.ctx, ast.Load)
        if not is_read or attribute_of(parent) in ("__mro__", "__base__", "__bases__", "__dict__"):
            yield from ((node, parent) for node in ast.iter_child_nodes(parent) if _is_class(node, receiver))  # type: ignore[misc]


def _is_class(node: ast.AST, receiver: str) -> bool:
    match node:
        case ast.Call(func=ast.Name("type"), args=[_]) | ast.Attribute(attr="__class__", ctx=ast.Load()):
            return True
        case ast.Name(id=name, ctx=ast.Load()):
            return name == receiver
    return False
