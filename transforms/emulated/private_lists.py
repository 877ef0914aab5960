"""Lists that may be replaced by a proxy under their name, because nothing else refers to them."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import Kind
from rewriter.engine.subject import Subject


def appends_to(node: ast.AST, method: str = "append") -> str | None:
    """Return the list's name for the statement `name.append(item)`, or for another `method`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), called), [argument], [])) if called == method:
            return None if isinstance(argument, ast.Starred) else name
    return None


def has_one_name(subject: Subject, at: ast.stmt, name: str) -> bool:
    """Return whether `name` is a list of this scope that has no other name."""
    variables, scope = subject.facts.before[at], subject.scope_of(at)
    value = variables.get(name)
    if value is None or not value.may_be(Kind.CONTAINER) or name not in assigned_names(scope.body):
        return False
    if any(isinstance(token, str) for token in value.storage):
        return False
    return not any(
        other != name and held.may_be(Kind.CONTAINER) and held.storage & value.storage
        for other, held in variables.items()
    )


def is_private_list(subject: Subject, statement: ast.stmt, name: str) -> bool:
    """Return whether the list has one name, and `statement` only appends to it."""
    mentions = [inner for inner in ast.walk(statement) if is_name(inner, name)]
    appends = sum(appends_to(inner) == name for inner in in_scope([statement]))
    return has_one_name(subject, statement, name) and len(mentions) == appends
