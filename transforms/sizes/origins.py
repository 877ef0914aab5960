"""Follows a value back to the expression that made it, and on to its uses."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.subject import Subject

_SAME_VALUES = contracts.VIEWS | contracts.READERS | {"clone"}
_WHEN_ZERO = {(ast.Eq, 0): True, (ast.NotEq, 0): False}
_WHEN_ZERO_COUNT = {(ast.LtE, 0): True, (ast.Lt, 1): True, (ast.Gt, 0): False, (ast.GtE, 1): False}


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
    for loop in subject.ancestors(name):
        if isinstance(loop, ast.For) and name.id in assigned_names([loop.target]):
            sequences = {item.id: items for item, items in loop_variables(subject, loop).items()}
            return None if name.id in assigned_names(loop.body) else sequences.get(name.id)
    return None


def is_nonnegative(subject: Subject, node: ast.expr) -> bool:
    """Whether it is a mask, or counts."""
    if subject.traits.category(node) == "bool":
        return True
    if isinstance(node, ast.Name):
        items = _looped_over(subject, node)
        sources = subject.traits.definitions(node) if items is None else [items]
        earlier = [s for s in sources if s is not None and s in subject.facts.values and s.lineno < node.lineno]
        return earlier == sources and all(is_nonnegative(subject, source) for source in earlier)
    if isinstance(node, ast.IfExp):
        return is_nonnegative(subject, node.body) and is_nonnegative(subject, node.orelse)
    if isinstance(node, ast.Subscript):
        return is_nonnegative(subject, node.value)
    if isinstance(node, ast.Attribute):
        return node.attr == "shape" or (node.attr == "T" and is_nonnegative(subject, node.value))
    operation, arguments = operation_of(subject, node)
    if operation in contracts.COUNTS:
        return operation != "bincount" or len(arguments) == 1 + ("minlength" in ast.unparse(node))
    if operation == "index_add":
        return [operation_of(subject, part)[0] for part in arguments[::3]] == ["new_zeros", "ones_like"]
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


def sole_loop_over(subject: Subject, node: ast.expr) -> tuple[ast.For, ast.Name] | None:
    """The loop that is the only use of a sequence, and the variable that takes its items."""
    while True:
        parent = subject.parent(node)
        if isinstance(parent, ast.Attribute) and parent.attr in ("cpu", "detach", "tolist", "numpy"):
            node = subject.parent(parent)
        elif isinstance(parent, ast.Assign) and len(parent.targets) == 1 and isinstance(parent.targets[0], ast.Name):
            others = [n for n in subject.find(ast.Name) if n.id == parent.targets[0].id and n not in parent.targets]
            loads = [name for name in others if isinstance(name.ctx, ast.Load)]
            reads = [name for name in loads if {parent.value, None} & set(subject.traits.definitions(name))]
            if len(reads) != 1 or subject.traits.definitions(reads[0]) != [parent.value]:
                return None
            node = reads[0]
        else:
            break
    loop = subject.statement_of(node)
    if not isinstance(loop, ast.For):
        return None
    return next(((loop, item) for item, items in loop_variables(subject, loop).items() if items is node), None)


def loop_variables(subject: Subject, loop: ast.For) -> dict[ast.Name, ast.expr]:
    """The sequence whose items each variable takes, also through `enumerate` and `zip`."""
    if isinstance(loop.target, ast.Name):
        return {loop.target: loop.iter}
    operation, arguments = operation_of(subject, loop.iter)
    parts = loop.target.elts if isinstance(loop.target, ast.Tuple) else []
    pairs = zip({"enumerate": parts[1:], "zip": parts}.get(operation, []), arguments, strict=False)
    return {part: items for part, items in pairs if isinstance(part, ast.Name)}


def is_layer_list(subject: Subject, node: ast.expr) -> bool:
    """Whether it is an attribute that holds layers, or their stacked weights, which the numbers from 0 index."""
    value = subject.value(node)
    is_dictionary = any("Dict" in name for name in torch_layers(value))
    is_list = bool(torch_layers(value)) and not is_dictionary
    return isinstance(node, ast.Attribute) and (value.only(Kind.TENSOR) or is_list)


def compared_with_zero(subject: Subject, test: ast.expr) -> tuple[ast.expr, bool] | None:
    """The number that `test` compares with 0, and what it gives for 0."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = compared_with_zero(subject, operand)
            return inner and (inner[0], not inner[1])
        case ast.Compare(left=count, ops=[op], comparators=[limit]):
            table = _WHEN_ZERO | _WHEN_ZERO_COUNT if is_nonnegative(subject, count) else _WHEN_ZERO
            answer = table.get((type(op), integer(limit)))  # type: ignore[arg-type]
            return None if answer is None else (count, answer)
    return (test, False) if subject.value(test).may_be(DATA) else None


def measured(subject: Subject, count: ast.expr) -> ast.expr | None:
    """The tensor of which `count` is a size or the number of elements."""
    operation, arguments = operation_of(subject, count)
    if isinstance(count, ast.Subscript) and isinstance(count.value, ast.Attribute) and count.value.attr == "shape":
        operation, arguments = "size", [count.value.value]
    is_size = operation in ("numel", "nelement", "len", "size")
    return arguments[0] if is_size and subject.value(arguments[0]).only(ARRAYS) else None
