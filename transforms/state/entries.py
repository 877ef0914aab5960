"""Where state is written, and the methods at which a call starts, which get the decorator for it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.effects import effects_of
from rewriter.analysis.kept_objects import is_read_from_outside, kept_objects
from rewriter.analysis.references import Instance
from rewriter.analysis.state import HAS_EXPORTED_FORM
from rewriter.analysis.values import Kind
from rewriter.engine.rule import Refusal
from rewriter.engine.subject import Subject

NOT_SHARED = 'Two exported programs do not share state: to serve requests, pass `state="fresh"`.'


def methods_in(subject: Subject) -> Iterator[tuple[ast.FunctionDef, str, set[Instance]]]:
    """Yield the function and each one nested in it that takes a module, with its name for it and what it may be."""
    for scope in (subject.node, *subject.find(ast.FunctionDef)):
        own = scope.args.args[0].arg if scope.args.args else ""
        if own and subject.receiver_name(scope) == own:
            references = subject.facts.before[scope.body[0]][own].references
            yield scope, own, {target for target in references if isinstance(target, Instance)}


def has_state_decorator(scope: ast.FunctionDef) -> bool:
    names = [ast.unparse(getattr(decorator, "func", decorator)) for decorator in scope.decorator_list]
    return any(name.endswith((".stateful", ".stateless")) for name in names)


def is_entry(subject: Subject, scope: ast.FunctionDef, own: str) -> bool:
    """Return whether a call of the module may start here, and not in another method that gets the decorator."""
    if has_state_decorator(scope):
        return False
    if scope is not subject.node:
        called = {getattr(node.func, "id", "") for node in subject.find(ast.Call, guarded=True)}
        return scope.name not in called and own not in subject.facts.before[scope]
    unit = subject.unit
    for caller in (
        caller for caller in unit.callers if caller.facts and set(caller.receivers()) & set(unit.receivers())
    ):
        if caller is not unit and subject.program.editable(caller.source) and scope.name != "forward":
            assert caller.facts is not None
            if unit in effects_of(subject.program, caller.facts, caller.source.node.body).units:
                return False
    return True


def holds_container(subject: Subject, modules: set[Instance], names: tuple[str, ...]) -> bool:
    """Return whether one of these attributes may be a list, a tuple or a NumPy array."""
    resolver: Any = subject.program.resolver
    instances = [instance for module in modules if resolver.is_live for instance in resolver.instances(module)]
    if any(type(getattr(instance, name, None)).__name__ == "ndarray" for instance in instances for name in names):
        return True
    values = [subject.program.attribute(subject.unit, m, name) for m in modules for name in names if "*" not in name]
    return any(value is not None and value.may_be(Kind.CONTAINER) for value in values)


def reads_of(subject: Subject, scope: ast.FunctionDef, own: str, names: tuple[str, ...]) -> list[ast.AST]:
    """Return the reads of state in a method that another module calls. A `forward` may be inside a decorator."""
    receivers = set(subject.unit.receivers())
    if scope.name == "forward" or all(receivers & set(caller.receivers()) for caller in subject.unit.callers):
        return []
    return [node for (node, name), owner in subject.facts.loads.items() if name in names and ast.unparse(owner) == own]


def read_too_early(subject: Subject, at: ast.AST, modules: set[Instance], names: tuple[str, ...]) -> Refusal | None:
    """The decorator sets the attributes on entry, which is too late for a caller that reads them first."""
    for name in names:
        if any(is_read_from_outside(subject.program, module, name) for module in modules):
            reason = f"`{name}` is kept for the next call, and another module reads it before this runs."
            return Refusal(at, reason, "Read it in a method of its own module.")
    return None


def kept_here(subject: Subject, is_container: bool) -> Iterator[tuple[ast.AST, str]]:
    """Yield each statement of the function that writes state outside the modules' attributes, and that state."""
    kept = {found.place: found.text for found in kept_objects(subject.program) if found.is_container == is_container}
    for node in subject.find(ast.Assign, ast.AugAssign, ast.Delete, ast.Call, guarded=True) if kept else ():
        if subject.place(node) in kept and subject.place(node) not in subject.program.memo.get(HAS_EXPORTED_FORM, ()):
            yield node, kept.pop(subject.place(node))
