"""Reads assignments, variables and the arguments of calls, in whichever way they are spelled."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from rewriter.analysis.facts import CallSite
from rewriter.engine.code import Template, call


def assignments_of(node: ast.AST | None) -> list[tuple[ast.expr, ast.expr]]:
    """Return each target of a plain or an annotated assignment with its value, and nothing for any other node."""
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


def variables_in(nodes: Iterable[ast.AST], context: type[ast.expr_context] = ast.expr_context) -> list[ast.Name]:
    """Return the variables in the code, nested scopes included. `ast.Load` or `ast.Store` selects reads or writes."""
    parts = [part for node in nodes for part in ast.walk(node)]
    return [part for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, context)]


def keywords_of(node: ast.Call) -> dict[str, ast.expr]:
    """Return the keyword arguments of a call. The key for `**kwargs` is `"**"`."""
    return {keyword.arg or "**": keyword.value for keyword in node.keywords}


def named_arguments(site: CallSite, *parameters: str) -> dict[str, ast.expr]:
    """Return a call's arguments by name, in their order, or nothing if `parameters` does not name them all.

    A method's receiver comes first, so that `x.sum(1)` and `torch.sum(x, dim=1)` give the same answer.
    """
    node = site.node
    given = [node.func.value, *node.args] if isinstance(node.func, ast.Attribute) and not site.name else node.args
    if site.open_ended or len(given) > len(parameters):
        return {}
    return dict(zip(parameters, given, strict=False)) | keywords_of(node)


def without_keyword(node: ast.Call, name: str) -> Template:
    """Return the code of a call with one keyword argument left out. The call must have no `**kwargs`."""
    return call(node.func, *node.args, **{key: value for key, value in keywords_of(node).items() if key != name})
