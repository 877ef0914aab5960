"""Questions that many rules ask about a value: which expression made it, and where it is used."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.subject import Subject

_SAME_VALUES = contracts.VIEWS | contracts.READERS | {"clone"}
# The comparisons with a literal that tell 0 from every other number, or from every other count, and their truth for 0.
_ZERO_TESTS: dict[tuple[type, int | None], bool] = {(ast.Eq, 0): True, (ast.NotEq, 0): False}
ZERO_COUNT_TESTS = _ZERO_TESTS | {(ast.LtE, 0): True, (ast.Lt, 1): True, (ast.Gt, 0): False, (ast.GtE, 1): False}


def integer(node: ast.AST) -> int | None:
    """Return the value of an integer literal, and `None` for anything else."""
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
        case ast.Constant(value=int(value)):
            return value
    return None


def origin(subject: Subject, node: ast.expr) -> ast.expr:
    """Follow a variable back to the expression that it was assigned, as long as there is only one."""
    while isinstance(node, ast.Name):
        definitions = subject.traits.definitions(node)
        if len(definitions) != 1 or definitions[0] not in subject.facts.values:
            break
        node = definitions[0]
    return node


def operation_of(subject: Subject, node: ast.expr) -> tuple[str, list[ast.expr]]:
    """Return the name of a library function or a method, and its arguments: the receiver first, keywords last."""
    site = subject.facts.calls.get(node) if isinstance(node, ast.Call) else None
    if site is None or site.open_ended or site.node in subject.facts.callees:
        return "", []
    receiver = [site.node.func.value] if isinstance(site.node.func, ast.Attribute) and not site.name else []
    return site.operation, [*receiver, *site.node.args, *(keyword.value for keyword in site.node.keywords)]


def reads_of(subject: Subject, name: str) -> list[ast.Name]:
    """Return the places where traced code reads the variable."""
    return [node for node in subject.find(ast.Name) if node.id == name and isinstance(node.ctx, ast.Load)]


def is_pure(subject: Subject, nodes: Iterable[ast.AST]) -> bool:
    """Return whether the code writes nothing and draws no random numbers, so that it may be evaluated again."""
    effects = subject.effects(nodes)
    return not (effects.writes or effects.draws)


def is_same(subject: Subject, first: ast.expr, second: ast.expr, until: ast.stmt | None = None) -> bool:
    """Return whether `second` gives the values that `first` gave earlier, up to the end of its loops or of `until`."""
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
    """Return the sequence whose items the variable takes in an enclosing loop that does not assign it again."""
    for loop in subject.ancestors(name):
        if isinstance(loop, ast.For) and name.id in assigned_names([loop.target]):
            sequences = {item.id: items for item, items in loop_variables(subject, loop).items()}
            return None if name.id in assigned_names(loop.body) else sequences.get(name.id)
    return None


def is_nonnegative(subject: Subject, node: ast.expr) -> bool:
    """Return whether `node` is known to hold no negative number, since it is a mask, a size or counts."""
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
        is_weighted = operation == "bincount" and len(arguments) != (2 if "minlength" in ast.unparse(node) else 1)
        return not is_weighted
    if operation == "index_add":  # As `static-bincount` counts.
        return [operation_of(subject, part)[0] for part in arguments[::3]] == ["new_zeros", "ones_like"]
    return operation in _SAME_VALUES | {"sum"} and is_nonnegative(subject, arguments[0])


def is_only_joined(subject: Subject, items: ast.expr) -> bool:
    """Return whether `items` is a local list that is only appended to and concatenated.

    An empty tensor can then be appended without effect.
    """
    if not isinstance(items, ast.Name) or ast.unparse(origin(subject, items)) != "[]":
        return False
    return all(_appends_or_joins(subject, use) for use in reads_of(subject, items.id))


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
    """Return the loop that is the only use of a sequence, and the variable that takes its items."""
    while True:
        match parent := subject.parent(node):
            case ast.Attribute(attr="cpu" | "detach" | "tolist" | "numpy"):
                node = subject.parent(parent)
            case ast.Assign([ast.Name(name)], value):
                uses = [use for use in reads_of(subject, name) if {value, None} & set(subject.traits.definitions(use))]
                if len(uses) != 1 or subject.traits.definitions(uses[0]) != [value]:
                    return None
                node = uses[0]
            case _:
                break
    loop = subject.statement_of(node)
    if not isinstance(loop, ast.For):
        return None
    return next(((loop, item) for item, items in loop_variables(subject, loop).items() if items is node), None)


def loop_variables(subject: Subject, loop: ast.For) -> dict[ast.Name, ast.expr]:
    """Return the sequence whose items each variable of the loop takes, also through `enumerate` and `zip`."""
    if isinstance(loop.target, ast.Name):
        return {loop.target: loop.iter}
    operation, arguments = operation_of(subject, loop.iter)
    parts = loop.target.elts if isinstance(loop.target, ast.Tuple) else []
    pairs = zip({"enumerate": parts[1:], "zip": parts}.get(operation, []), arguments, strict=False)
    return {part: items for part, items in pairs if isinstance(part, ast.Name)}


def is_layer_list(subject: Subject, node: ast.expr) -> bool:
    """Return whether `node` is an attribute that holds a list of layers, or a tensor of their stacked weights."""
    value = subject.value(node)
    is_dictionary = any("Dict" in name for name in torch_layers(value))
    is_list = bool(torch_layers(value)) and not is_dictionary
    return isinstance(node, ast.Attribute) and (value.only(Kind.TENSOR) or is_list)


def compared_with_zero(subject: Subject, test: ast.expr) -> tuple[ast.expr, bool] | None:
    """Return the number that `test` compares with 0, and the truth of `test` when that number is 0."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            if (inner := compared_with_zero(subject, operand)) is None:
                return None
            count, answer_for_zero = inner
            return count, not answer_for_zero
        case ast.Compare(left=count, ops=[op], comparators=[limit]):
            table = ZERO_COUNT_TESTS if is_nonnegative(subject, count) else _ZERO_TESTS
            answer = table.get((type(op), integer(limit)))
            return None if answer is None else (count, answer)
    return (test, False) if subject.value(test).may_be(DATA) else None


def measured(subject: Subject, count: ast.expr) -> ast.expr | None:
    """Return the tensor of which `count` is a size or the number of elements."""
    operation, arguments = operation_of(subject, count)
    if isinstance(count, ast.Subscript) and isinstance(count.value, ast.Attribute) and count.value.attr == "shape":
        operation, arguments = "size", [count.value.value]
    is_size = operation in ("numel", "nelement", "len", "size")
    return arguments[0] if is_size and subject.value(arguments[0]).only(ARRAYS) else None
