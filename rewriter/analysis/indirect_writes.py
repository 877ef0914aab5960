"""Changes in place that no call shows directly: through a function that is passed around, or a plain object."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.libraries import is_in_place
from rewriter.analysis.liveness import once_for_each_node
from rewriter.analysis.references import External, Function, Instance, Nested
from rewriter.analysis.syntax import arguments_of, attribute_of, name_of, owner_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind

_TENSORS = ARRAYS | Kind.INPUT
_SWITCHES = ("inplace", "out")
_FOLLOWED = (f"{contracts.RUNTIME}.", "torch.cond", "torch.while_loop", contracts.CHECKPOINT)


def indirect_write(resolver: Any, facts: Facts, node: ast.AST) -> str:
    """Return the end of "The branch ...", if the node may change a tensor in a way that is not followed."""
    match node:
        case ast.Call() if node in facts.calls and _may_write(resolver, facts, facts.calls[node]):
            return f"calls `{ast.unparse(node.func)}`, which may change a tensor in place"
        case ast.With(items):
            entered = [item.context_expr for item in items if is_plain_object(facts, item.context_expr)]
            writing = [
                manager for manager in entered if any(map(_writes, _methods(resolver, facts, manager, "__enter__")))
            ]
            return f"enters `{ast.unparse(writing[0])}`, which may change a tensor in place" if writing else ""
        case ast.AugAssign(target) if is_plain_object(facts, target) or _is_field(facts, target):
            return f"changes `{ast.unparse(target)}` in place, inside an object that outlives it"
    return ""


def is_plain_object(facts: Facts, node: ast.AST) -> bool:
    """Return whether `node` may be an instance of a class whose source is read, and that is no module."""
    return any(isinstance(target, Instance) and not target.is_module for target in facts.value(node).references)


def _is_field(facts: Facts, node: ast.AST) -> bool:
    is_field = isinstance(node, ast.Attribute) and is_plain_object(facts, node.value)
    return is_field and facts.value(node).may_be(ARRAYS | UNSURE)


def _methods(resolver: Any, facts: Facts, owner: ast.AST, name: str) -> Iterator[ast.AST]:
    for target in facts.value(owner).references:
        if not isinstance(target, (External, Function, Nested)) and (method := resolver.attribute(target, name)):
            yield from definitions_in(method.references)


def definitions_in(references: frozenset[Any]) -> Iterator[ast.AST]:
    """Yield the `def` or the lambda of each function among the references."""
    for target in references:
        if isinstance(target, Nested):
            yield target.node
        elif isinstance(target, Function):
            yield from (layer.source.node for layer in target.layers[-1:])


def _may_write(resolver: Any, facts: Facts, site: CallSite) -> bool:
    node, callee = site.node, site.node.func
    if site.name.startswith(_FOLLOWED):
        return False
    is_followed = node in facts.callees
    if isinstance(callee, ast.Attribute) and not is_followed:
        if callee.attr == "__call__" or (
            callee.attr == "apply" and any(map(_marks_dirty, _methods(resolver, facts, callee.value, "forward")))
        ):
            return True
    if any(_is_writer(facts, argument, is_followed) for argument in arguments_of(node)):
        return True
    hidden = [keyword.value for keyword in node.keywords if keyword.arg is None and site.name.startswith("torch.")]
    if isinstance(callee, (ast.Name, ast.Call)) and not facts.value(callee).references:
        hidden.append(callee)
    return any(_stands_for_write(facts, part) for start in hidden for part in _made_of(facts, start))


def _is_writer(facts: Facts, node: ast.expr, is_followed: bool = False) -> bool:
    """Return whether `node` is a function that works in place. A callee that is read follows all but nested ones."""
    references = facts.value(node).references
    if isinstance(node, ast.Attribute) and is_in_place(node.attr):
        if facts.external(node).startswith("torch.") or facts.value(node.value).may_be(_TENSORS):
            return True
    unseen = frozenset(target for target in references if isinstance(target, Nested) or not is_followed)
    return any(map(_writes, definitions_in(unseen)))


def _made_of(facts: Facts, start: ast.expr) -> Iterator[ast.AST]:
    """Yield the parts of an expression, and those of the assignments to it if it is a variable."""
    yield from ast.walk(start)
    if isinstance(start, ast.Name) and start.id in _written_names(facts.function):
        for node in ast.walk(facts.function):
            if start.id in _holders(node):
                yield from ast.walk(node)


def _holders(node: ast.AST) -> list[str]:
    """Return the variables that an assignment binds, or whose items or attributes it sets."""
    holders = map(owner_of, node.targets) if isinstance(node, (ast.Assign, ast.Delete)) else ()
    return [holder.id for holder in holders if isinstance(holder, ast.Name)]


@once_for_each_node
def _written_names(function: ast.AST) -> list[str]:
    return [name for node in ast.walk(function) for name in _holders(node)]


def _stands_for_write(facts: Facts, node: ast.AST) -> bool:
    match node:
        case ast.keyword(name) | ast.Constant(str(name)) if name in _SWITCHES:
            return True
        case ast.Call(ast.Name("getattr"), [owner, name_node, *_]) if facts.value(owner).may_be(_TENSORS):
            return any(map(is_in_place, facts.value(name_node).names() or ["unknown_"]))
    return isinstance(node, ast.expr) and _is_writer(facts, node)


def _writes(function: Any) -> bool:
    """Return whether the text of a function may change one of its arguments in place."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(target, name)) if is_in_place(name):
                pass
            case ast.Subscript(target, _, ast.Store()) | ast.AugAssign(target):
                pass
            case ast.keyword("inplace" | "out"):
                return True
            case _:
                continue
        if any(name_of(part) in (*parameters, "torch") for part in ast.walk(target)):
            return True
    return False


def _marks_dirty(function: ast.AST) -> bool:
    return any(attribute_of(node) == "mark_dirty" for node in ast.walk(function))
