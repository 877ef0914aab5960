from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import contracts
from rewriter.analysis.aliases import storage_of
from rewriter.analysis.borrowing import lenders
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.torchax.gaps import BLOCKS, KEEP_IDENTITY, WRITES_TO_SLICES

_REASON = "torchax loses a write through a view, with no error."
_OPERATORS: dict[type, str] = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}


@dataclasses.dataclass(frozen=True)
class _View:
    """An expression that may share the memory of the variable or attribute `base`."""

    node: ast.expr
    base: ast.expr
    steps: frozenset[str]
    wrapped: tuple[ast.expr, ...]
    """What needs `rt.torchax_share_views`: the base, and torch's functions among the steps."""


@rule(
    Stage.WORKAROUND,
    BLOCKS,
    fixes=[
        Example("y = x * 2\ny[0].zero_()\nreturn y"),
        Example("y = x * 2\ny.view(-1)[3] = 0\nreturn y"),
        Example("y = x * 2\nflat = torch.flatten(y)\nflat[3] = 0\nreturn y"),
    ],
    leaves=[
        Example("y = x * 2\ny[0].add_(1)\ny[1][2] = 0\nreturn y"),
        Example("y = x * 2\nflat = y.view(-1)\nflat[3] = 0\nreturn flat"),
    ],
)
def jax_view_write(subject: Subject) -> Outcomes:
    """A change in place through a view reaches its base under jax too, where torchax would lose it.

    `rt.torchax_share_views` gives back the tensor, except under jax.
    """
    statements = subject.find(ast.Assign, ast.For, guarded=True)
    held = [(statement, view) for statement in statements for view in _held_views(subject, statement)]
    # Following every callee is slow, and only a view that has a name can be changed without standing in the call.
    stored = _stored_views(subject)
    effects = subject.effects(subject.node.body if held or stored else _uses_of_views(subject))
    changed = [*effects.mutated, *effects.mutated_items, *_changed_by_arms(subject)]
    traced = [node for node in changed if subject.parent(node) is not None]
    mutated = [node for node in traced if "jax" not in subject.facts.excluded.get(subject.statement_of(node), ())]
    if not mutated:
        return
    lost: list[tuple[ast.expr, _View]] = []
    for target in mutated:
        view = _view(subject, target)
        if view is not None and view.steps and not _is_carried_over(subject, view, target):
            lost.append((target, view))
    for statement, view in held:
        lost += [(target, view) for target in mutated if _shows_in_both(subject, statement, view, target)][:1]
    taken_out = [target for target in mutated if _may_be_stored(subject, target)]
    for view in stored:
        lost += [(target, view) for target in taken_out if _may_follow(subject, view.node, target)][:1]
    done: set[ast.expr] = set()
    for target, view in lost:
        if parts := [part for part in view.wrapped if part not in done]:
            done.update(parts)
            changes = [Replace(part, call("{rt}.torchax_share_views", part)) for part in parts]
            yield Edit(subject.statement_of(target), _REASON, changes)


def _stored_views(subject: Subject) -> list[_View]:
    """Return the views that go into a container or an attribute, where no variable names them."""
    nodes: list[ast.expr] = []
    for node in subject.find(ast.Assign, ast.Call, guarded=True):
        if isinstance(node, ast.Assign):
            nodes += [part for target in node.targets for part in _stored_by(subject, target, node.value)]
        elif attribute_of(node.func) in ("append", "insert", "extend"):
            nodes += [part for argument in node.args for part in _items(argument)]
    return [view for node in nodes if (view := _view(subject, node)) is not None and view.steps]


def _stored_by(subject: Subject, target: ast.expr, value: ast.expr) -> list[ast.expr]:
    match target, value:
        case (ast.Tuple(targets) | ast.List(targets), ast.Tuple(values) | ast.List(values)):
            if len(targets) == len(values):
                return [part for pair in zip(targets, values, strict=True) for part in _stored_by(subject, *pair)]
        case (ast.Attribute(), _):
            return _items(value)
        case (ast.Subscript(holder), _):
            return [] if _is_tensor(subject, holder) else _items(value)
    return [item for item in _items(value) if item is not value]


def _items(node: ast.expr) -> list[ast.expr]:
    """Return what a container that is written out holds, at any depth, and any other expression itself."""
    match node:
        case ast.Dict(values=items) | ast.List(items) | ast.Tuple(items):
            return [part for item in items for part in _items(item)]
        case ast.ListComp(item) | ast.DictComp(value=item):
            return _items(item)
    return [node]


def _may_be_stored(subject: Subject, target: ast.expr) -> bool:
    """Return whether what is changed may have been taken out of a container or an attribute."""
    if subject.value(target).may_be(Kind.CONTAINER):
        return isinstance(subject.parent(target), (ast.Starred, ast.keyword, ast.Call))
    lent = any(lenders(subject.program, subject.facts, subject.facts.excluded, [target]))
    return lent or any(
        isinstance(node, ast.Attribute)
        and any(store.name == node.attr for store in subject.facts.stores.values())
        or isinstance(node, ast.Subscript)
        and subject.value(node.value).may_be(Kind.CONTAINER)
        for node in ast.walk(target)
    )


def _may_follow(subject: Subject, first: ast.AST, second: ast.AST) -> bool:
    loops = {outer for outer in subject.ancestors(first) if isinstance(outer, (ast.For, ast.While))}
    is_later = subject.statement_of(second).lineno > subject.statement_of(first).lineno
    return is_later or not loops.isdisjoint(subject.ancestors(second))


def _uses_of_views(subject: Subject) -> list[ast.AST]:
    """Return the nodes around each view, which may change it in place."""
    nodes = subject.find(ast.Subscript, ast.Call, ast.Attribute, guarded=True)
    parents = [subject.parent(node) for node in nodes if (view := _view(subject, node)) is not None and view.steps]
    return [subject.parent(node) if isinstance(node, (ast.Attribute, ast.keyword)) else node for node in parents]


def _changed_by_arms(subject: Subject) -> list[ast.expr]:
    """Return the operands that a lowered branch or loop changes in place."""
    found = []
    for node in subject.find(ast.Call, guarded=True):
        places = [ast.literal_eval(k.value) for k in node.keywords if k.arg == "mutates" and subject.helper(node)]
        if places and isinstance(node.args[-1], ast.Tuple):
            found += [node.args[-1].elts[place] for place in places[0]]
    return found


def _view(subject: Subject, node: ast.expr) -> _View | None:
    """Return `node` as a chain of views of a variable or an attribute, or `None` if it is no such thing."""
    shared = storage_of(subject.value(node))
    function: tuple[ast.expr, ...] = ()
    match node:
        case ast.Subscript(inner):
            step = "[]"
        case ast.Attribute(inner, step) if step in contracts.TENSOR_ATTRIBUTES and _is_tensor(subject, inner):
            pass
        case ast.Name() | ast.Attribute():
            return _View(node, node, frozenset(), (node,)) if _is_tensor(subject, node) else None
        case ast.Call() if node not in subject.facts.calls or subject.helper(node) or subject.helper(node.func):
            return None
        case ast.Call(ast.Attribute(inner, step)) if _is_tensor(subject, inner):
            if step not in contracts.VIEWS and not subject.value(inner).storage & shared:
                return None
        case ast.Call(args=args) if sharing := [arg for arg in args if subject.value(arg).storage & shared]:
            inner, step = sharing[0], "()"
            function = (node.func,) if subject.facts.calls[node].name.startswith("torch.") else ()
        case _:
            return None
    if (view := _view(subject, inner)) is None:
        return None
    wrapped = function if function and not view.steps else (*view.wrapped, *function)
    return _View(node, view.base, view.steps | {step}, wrapped)


def _is_tensor(subject: Subject, node: ast.expr) -> bool:
    return subject.value(node).may_be(ARRAYS | Kind.INPUT)


def _is_carried_over(subject: Subject, view: _View, target: ast.expr) -> bool:
    """Return whether torchax itself takes the change of `target` from the view to its base."""
    steps = {step for step in view.steps if step not in KEEP_IDENTITY and not step.endswith("_")}
    match subject.parent(target):
        case ast.Subscript():
            method = "[]"
        case ast.AugAssign(op=operator):
            method = "[]" if isinstance(target, ast.Subscript) else _OPERATORS.get(type(operator), "")
        case ast.Attribute(attr=method):
            pass
        case _:
            method = ""
    return not steps or steps == {"[]"} and method in WRITES_TO_SLICES


def _held_views(subject: Subject, statement: ast.Assign | ast.For) -> list[_View]:
    """Return the views that the statement binds to variables."""
    value = statement.value if isinstance(statement, ast.Assign) else statement.iter
    nodes = value.elts if isinstance(value, (ast.Tuple, ast.List)) else [value]
    if isinstance(value, ast.Call) and subject.facts.external(value.func) in ("builtins.enumerate", "builtins.zip"):
        nodes = value.args
    views = [view for node in nodes if (view := _view(subject, node)) is not None]
    is_unpacked = isinstance(statement, ast.For) or isinstance(statement.targets[0], ast.Tuple) and nodes == [value]
    if not is_unpacked:
        return views
    views = [
        view for view in views if view.steps or not subject.value(view.node).may_be(Kind.CONTAINER | Kind.UNKNOWN)
    ]
    return [dataclasses.replace(view, steps=view.steps | {"unbind"}) for view in views]


def _shows_in_both(subject: Subject, statement: ast.stmt, view: _View, target: ast.expr) -> bool:
    """Return whether `target` is changed through the view or its base, while the other is still in use."""
    change = subject.statement_of(target)
    storage, base = subject.value(target).storage, ast.unparse(view.base)
    if not _may_follow(subject, statement, target) or not storage & subject.value(view.base).storage:
        return False
    holders = {name for name, value in subject.facts.before.get(change, {}).items() if storage_of(value) & storage}
    is_seen = bool((holders - set(read_names([target]))) & subject.live_after(change))
    if base not in assigned_names([statement.target] if isinstance(statement, ast.For) else [statement]):
        written = _view(subject, target)
        if written is not None and ast.unparse(written.base) == base:
            return is_seen and not view.steps <= {"[]", *KEEP_IDENTITY}  # torchax's slices follow their base.
        is_seen |= any(isinstance(token, str) for token in storage)  # A caller or a module holds it.
    return is_seen and not _is_carried_over(subject, view, target)
