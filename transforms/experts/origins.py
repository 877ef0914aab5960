"""Follows a value back to the expression that made it, and a list on to its uses."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.subject import Subject

_SAME_VALUES = contracts.VIEWS | contracts.READERS | {"clone"}


def integer(node: ast.AST) -> int | None:
    """The value of an integer literal."""
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
        case ast.Constant(value=int(value)):
            return value
    return None


def origin(subject: Subject, node: ast.expr) -> ast.expr:
    """The expression that a variable was assigned, if there is only one."""
    while isinstance(node, ast.Name):
        definitions = subject.traits.definitions(node)
        if len(definitions) != 1 or definitions[0] not in subject.facts.values:
            break
        node = definitions[0]
    return node


def operation_of(subject: Subject, node: ast.expr) -> tuple[str, list[ast.expr]]:
    """The name of a library function or a method, and its arguments: the receiver first, keywords last."""
    site = subject.facts.calls.get(node) if isinstance(node, ast.Call) else None
    if site is None or site.open_ended or site.node in subject.facts.callees:
        return "", []
    receiver = [site.node.func.value] if isinstance(site.node.func, ast.Attribute) and not site.name else []
    return site.operation, [*receiver, *site.node.args, *(keyword.value for keyword in site.node.keywords)]


def is_same(subject: Subject, first: ast.expr, second: ast.expr, until: ast.stmt | None = None) -> bool:
    """Whether `second` gives the values that `first` gave earlier: to the end of its loops, or of `until`."""
    if ast.unparse(first) != ast.unparse(second):
        return False
    names = [node for node in ast.walk(first) if isinstance(node, ast.Name)]
    loops = [outer for outer in subject.ancestors(second) if isinstance(outer, ast.For)]
    end = max(node.end_lineno or 0 for node in (until or second, *loops))
    # The statement that holds `first` may bind its variables again.
    start = subject.statement_of(first).lineno
    between = [node for node in subject.facts.before if start <= node.lineno <= end]
    changed = {token for target in subject.effects(between).mutated for token in subject.value(target).storage}
    return not any(name.id in assigned_names(between) or changed & subject.value(name).storage for name in names)


def _looped_over(subject: Subject, name: ast.Name) -> ast.expr | None:
    """The sequence whose items a loop variable takes, also through `enumerate` and `zip`."""
    for loop in subject.ancestors(name):
        if isinstance(loop, ast.For) and name.id in assigned_names([loop.target]):
            if name.id in assigned_names(loop.body):
                return None
            if isinstance(loop.target, ast.Name):
                return loop.iter
            operation, arguments = operation_of(subject, loop.iter)
            sources = (
                [None, *arguments[:1]] if operation == "enumerate" else [*arguments] if operation == "zip" else []
            )
            parts = loop.target.elts if isinstance(loop.target, ast.Tuple) else []
            return next((s for part, s in zip(parts, sources, strict=False) if ast.unparse(part) == name.id), None)
    return None


def is_nonnegative(subject: Subject, node: ast.expr) -> bool:
    """Whether it is a mask, or counts."""
    if subject.traits.category(node) == "bool":
        return True
    node = origin(subject, node)
    if isinstance(node, ast.Name):
        items = _looped_over(subject, node)
        return items is not None and is_nonnegative(subject, items)
    if isinstance(node, ast.Subscript):
        return is_nonnegative(subject, node.value)
    if isinstance(node, ast.Attribute):
        return node.attr == "shape" or (node.attr == "T" and is_nonnegative(subject, node.value))
    operation, arguments = operation_of(subject, node)
    if operation in contracts.COUNTS:
        return True
    return operation in _SAME_VALUES | {"sum"} and is_nonnegative(subject, arguments[0])


def is_only_joined(subject: Subject, items: ast.expr) -> bool:
    """Whether `items` is a local list that is only appended to and concatenated, so that an empty piece is idle."""
    if not isinstance(items, ast.Name) or ast.unparse(origin(subject, items)) != "[]":
        return False
    uses = [use for use in subject.find(ast.Name) if use.id == items.id and isinstance(use.ctx, ast.Load)]
    return all(_appends_or_joins(subject, use) for use in uses)


def _appends_or_joins(subject: Subject, use: ast.Name) -> bool:
    parent = subject.parent(use)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "append" and subject.value(subject.parent(parent).args[0]).may_be(ARRAYS | Kind.UNKNOWN)
    if operation_of(subject, parent)[0] in contracts.JOINERS:
        return True
    # As in `torch.cat(pieces) if pieces else x.new_empty(0)`.
    choice = next((outer for outer in subject.ancestors(use) if isinstance(outer, ast.IfExp)), None)
    if choice is None or ast.unparse(choice.test) not in (use.id, f"len({use.id})", f"len({use.id}) > 0"):
        return False
    operation, arguments = operation_of(subject, choice.orelse)
    is_empty = operation in contracts.FILLERS and any(integer(size) == 0 for size in arguments[:2])
    return is_empty and operation_of(subject, choice.body)[0] in contracts.JOINERS
