"""Calls that change the shape of a tensor in place, and whether any other holder of that tensor could tell."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import in_scope
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.traits import Traits
from rewriter.analysis.values import ARRAYS, UNSURE
from rewriter.sources.module import parents_in


def reshapes_in_place(facts: Facts, node: ast.Call) -> bool:
    site = facts.calls.get(node)
    is_method = site is not None and site.receiver is not None and site.receiver.may_be(ARRAYS | UNSURE)
    return is_method and attribute_of(node.func) in contracts.RESHAPING_IN_PLACE


def reshapes_own_tensor(facts: Facts, node: ast.Call) -> bool:
    """Return whether the call reshapes a new tensor that at most one variable holds, so that a view does as well."""
    if not reshapes_in_place(facts, node):
        return False
    parents = parents_in(facts.function)
    traits, tensor = Traits(facts, parents), node.func.value  # type: ignore[attr-defined]
    if not isinstance(tensor, ast.Name):
        return _is_new_object(traits, tensor)
    statement, sources = parents[node], traits.definitions(tensor)
    is_rebound = isinstance(statement, ast.Assign) and list(map(ast.unparse, statement.targets)) == [tensor.id]
    if not (isinstance(statement, (ast.Expr, ast.Return)) or is_rebound) or not sources:
        return False
    if not all(
        source is not None and _is_new_object(traits, source) and _has_one_target(parents[source])
        for source in sources
    ):
        return False
    start = min(source.end_lineno or 0 for source in sources if source is not None)
    loops = [outer for outer in ast.walk(facts.function) if isinstance(outer, (ast.For, ast.While))]
    end = max([node.lineno, *(loop.end_lineno or 0 for loop in loops if start < loop.lineno <= node.lineno)])
    uses = [use for use in ast.walk(facts.function) if isinstance(use, ast.Name) and use.id == tensor.id]
    scope = set(in_scope(facts.function.body))
    between = [
        use for use in uses if start < use.lineno <= end and isinstance(use.ctx, ast.Load) and use is not tensor
    ]
    return scope.issuperset(uses) and all(_only_reads(traits, parents, use) for use in between)


def _has_one_target(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Assign) and len(statement.targets) == 1


def _is_new_object(traits: Traits, node: ast.expr) -> bool:
    """Return whether `node` makes a tensor object. A view is one, but a conversion may return its argument."""
    operation, arguments = traits.operation(node)
    if operation in contracts.RESHAPING_IN_PLACE | contracts.MAY_RETURN_SELF:
        return not isinstance(arguments[0], ast.Name) and _is_new_object(traits, arguments[0])
    is_item = isinstance(node, ast.Subscript) and traits.facts.value(node.value).only(ARRAYS)
    is_fresh = bool(operation) and not traits.facts.value(node).storage
    return traits.is_new(node) or operation in contracts.VIEWS or is_item or is_fresh


def _only_reads(traits: Traits, parents: dict[ast.AST, ast.AST], use: ast.Name) -> bool:
    """Return whether this use gives the tensor itself to nothing that could keep it."""
    parent = parents[use]
    if isinstance(parent, ast.Attribute):
        may_be_kept = parent.attr in contracts.MAY_RETURN_SELF or parent.attr.endswith("_")
        return not may_be_kept or isinstance(parents[parents[parent]], ast.Expr)
    return isinstance(parent, (ast.BinOp, ast.Compare, ast.Subscript)) or (
        isinstance(parent, ast.Call) and traits.is_new(parent)
    )
