"""Finds the subscripts that have to stay views. With bounds from tensor values, a traced one is otherwise a copy."""

from __future__ import annotations

import ast

from rewriter.analysis.host_reads import has_value_bounds, index_parts, may_be_mask
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, Mark
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import variables_in

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


def must_be_view(subject: Subject, node: ast.Subscript) -> bool:
    """Return whether `node`, or the tensor that it is cut from, is changed in place while both are in use."""
    facts, parts = subject.facts, index_parts(node)
    if not isinstance(node.ctx, ast.Load) or any(may_be_mask(part, facts) for part in parts):
        return False
    positions = [subject.value(part) for part in parts if not isinstance(part, ast.Slice)]
    if any(
        value.may_be(ARRAYS) and Mark.MEMBER not in value.marks or value.marks & (Mark.LIST | Mark.UNEVEN)
        for value in positions
    ):
        return False  # An index tensor or list gives a copy in eager mode too.
    statement, storage = subject.statement_of(node), subject.value(node.value).storage
    # A padded slice writes itself back when it is changed. An item picked by a number is a bare tensor, and cannot.
    writes_back = any(has_value_bounds(part, facts) for part in parts)
    mutated = subject.effects(subject.scope_of(node).body).mutated
    if any(
        node in ast.walk(target) and _is_base(node, target) and not (writes_back and target is node)
        for target in mutated
    ):
        return True
    after = facts.after.get(statement, {})
    names = [name for name in assigned_names([statement]) if name in after and storage & after[name].storage]
    for target in (target for target in mutated if storage & subject.value(target).storage):
        change = subject.statement_of(target)
        if change is statement or not _may_follow(subject, change, statement):
            continue
        if any(variable.id in names for variable in variables_in([target])):
            is_whole_value = subject.parent(node) is statement and isinstance(statement, _ASSIGNMENTS)
            if not (writes_back and isinstance(target, ast.Name) and is_whole_value):
                return True
        elif set(names) & subject.liveness(change).after.get(change, frozenset(names)):
            return True
    return False


def _is_base(node: ast.expr, target: ast.AST) -> bool:
    """Return whether `target` is `node`, or is reached from it by subscripts and methods."""
    while target is not node and isinstance(target, (ast.Subscript, ast.Attribute, ast.Call)):
        if isinstance(target, ast.Call) and node in target.args:
            return True
        target = target.func if isinstance(target, ast.Call) else target.value
    return target is node


def _may_follow(subject: Subject, later: ast.stmt, earlier: ast.stmt) -> bool:
    loops = {outer for outer in subject.ancestors(earlier) if isinstance(outer, (ast.For, ast.While))}
    return later.lineno > earlier.lineno or not loops.isdisjoint(subject.ancestors(later))
