"""Reaching definitions: which assignments may have given a local variable the value that it has at some place."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from rewriter.analysis.liveness import always_leaves, assigned_names
from rewriter.analysis.signatures import parameter_names
from rewriter.analysis.syntax import ancestors
from rewriter.sources.module import blocks_of

Definitions = list[ast.expr | None]
"""The expressions that were assigned. `None` stands for any other source, such as a parameter or a loop."""

_SCOPES = (ast.FunctionDef, ast.Lambda)


def definitions_of(name: str, at: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> Definitions:
    """Return what `name` may hold just before the statement or expression `at` runs."""
    found: Definitions = []
    while (parent := parents.get(at)) is not None:
        if isinstance(at, ast.stmt):
            block = next((block for block in blocks_of(parent) if at in block), None)
            if block is None or isinstance(parent, ast.Try):
                break
            if _collect(name, block[: block.index(at)], found):
                return found
        if _binds_itself(name, parent):
            break
        if isinstance(parent, (ast.For, ast.While)):
            found += _all_definitions(name, parent.body)
        elif isinstance(parent, _SCOPES) and _is_assigned_later(name, parent, parents):
            break
        at = parent
    return [*found, None]


def definitions_after(name: str, block: Sequence[ast.stmt], parents: Mapping[ast.AST, ast.AST]) -> Definitions:
    """Return what `name` may hold at the end of a block that is not empty."""
    found: Definitions = []
    return found if _collect(name, block, found) else [*found, *definitions_of(name, block[0], parents)]


def _collect(name: str, block: Sequence[ast.stmt], found: Definitions) -> bool:
    """Add the definitions that reach the end of `block`. Return whether every path through it has one."""
    for statement in reversed(block):
        if name not in assigned_names([statement]):
            continue
        if isinstance(statement, ast.If) and name not in assigned_names([statement.test]):
            arms = [
                arm for arm in (statement.body, statement.orelse) if not always_leaves(arm, (ast.Return, ast.Raise))
            ]
            complete = [_collect(name, arm, found) for arm in arms]
            if all(complete):
                return True
        elif isinstance(statement, ast.With) and not _binds_itself(name, statement):
            if _collect(name, statement.body, found):
                return True
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            found += _all_definitions(name, [statement])
            return True
        else:
            found += _all_definitions(name, [statement])
    return False


def _all_definitions(name: str, block: Sequence[ast.stmt]) -> Definitions:
    found: Definitions = []
    for statement in (statement for statement in block if name in assigned_names([statement])):
        match statement:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                found.append(_value_for(name, target, value))
            case ast.AugAssign(target=ast.Name() as target, op=op, value=value):
                found.append(ast.BinOp(target, op, value))
            case ast.If() | ast.For() | ast.While() | ast.With() if not _binds_itself(name, statement):
                found += [value for inner in blocks_of(statement) for value in _all_definitions(name, inner)]
            case _:
                found.append(None)
    return found


def _value_for(name: str, target: ast.expr, value: ast.expr | None) -> ast.expr | None:
    if isinstance(target, ast.Name):
        return value if target.id == name else None
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        pairs = zip(target.elts, value.elts, strict=True)
        return next((item for part, item in pairs if isinstance(part, ast.Name) and part.id == name), None)
    return None


def _binds_itself(name: str, node: ast.AST) -> bool:
    """Return whether the header of a compound statement, a comprehension or a function binds `name`."""
    if isinstance(node, _SCOPES):
        return name in parameter_names(node.args)
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        return name in assigned_names(loop.target for loop in node.generators)
    if not isinstance(node, ast.stmt) or not blocks_of(node):
        return False
    return name in assigned_names(child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt))


def _is_assigned_later(name: str, function: ast.FunctionDef | ast.Lambda, parents: Mapping[ast.AST, ast.AST]) -> bool:
    """Return whether `name` is assigned below a nested function, which reads it only when it is called.

    A function that is passed to a call is taken to run there.
    """
    if function not in parents or isinstance(parents[function], ast.Call):
        return False
    *_, outer = ancestors(parents, function)
    stores = [node for node in ast.walk(outer) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return any(node.id == name and node.lineno > (function.end_lineno or 0) for node in stores)
