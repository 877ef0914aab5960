"""Which names in a definition belong to the module around it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def global_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Yield each use of a name that is neither in `local` nor bound by a scope inside `node`."""
    if isinstance(node, ast.Name):
        if node.id not in local:
            yield node
        return
    inside, inner = _own_scope(node), local
    if inside:
        statements = list(_in_scope(inside))
        declared = {name for part in statements if isinstance(part, ast.Global) for name in part.names}
        parameters = ast.iter_child_nodes(node.args) if isinstance(node, _FUNCTIONS) else ()
        inner = local.union(*map(_bound_by, [*parameters, *statements])) - declared
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.comprehension) and child is node.generators[0]:  # type: ignore[attr-defined]
            yield from global_names(child.iter, local)
            yield from (name for test in child.ifs for name in global_names(test, inner))
        else:
            yield from global_names(child, inner if child in inside else local)


def _own_scope(node: ast.AST) -> list[ast.AST]:
    """Return the children that run in a scope of the node's own. Decorators, defaults and annotations do not."""
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        return [*node.body] if isinstance(node.body, list) else [node.body]
    return list(ast.iter_child_nodes(node)) if isinstance(node, _COMPREHENSIONS) else []


def _in_scope(nodes: list[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if isinstance(node, _COMPREHENSIONS):  # `:=` binds in the scope around a comprehension.
            yield from (part.target for part in ast.walk(node) if isinstance(part, ast.NamedExpr))
        elif not _own_scope(node):
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.alias(name, asname):
            return [asname or name.partition(".")[0]]
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name) | ast.MatchMapping(rest=str(name)):
            return [name]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            return [name]
    return []
