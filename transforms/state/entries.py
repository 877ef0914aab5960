"""Where state is written, and the methods at which a call starts, which get the decorator for it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from rewriter.analysis.effects import effects_of
from rewriter.analysis.kept_objects import is_read_from_outside, kept_objects
from rewriter.analysis.references import Instance
from rewriter.analysis.state import HAS_EXPORTED_FORM
from rewriter.analysis.syntax import callee_of, name_of
from rewriter.analysis.values import Kind, Value
from rewriter.engine.code import Template, literal, tuple_of
from rewriter.engine.rule import Refusal
from rewriter.engine.subject import Subject
from rewriter.transforms.state.attributes import built_instances

NOT_SHARED = 'Two exported programs do not share state: to serve requests, pass `state="fresh"`.'


def methods_in(subject: Subject) -> Iterator[tuple[ast.FunctionDef, str, set[Instance]]]:
    """Yield the function and each one nested in it that takes a module, with its name for it and what it may be."""
    for scope in (subject.node, *subject.find(ast.FunctionDef)):
        own = scope.args.args[0].arg if scope.args.args else ""
        if own and subject.receiver_name(scope) == own:
            references = subject.facts.before[scope.body[0]][own].references
            yield scope, own, {target for target in references if isinstance(target, Instance)}


def has_state_decorator(scope: ast.FunctionDef) -> bool:
    names = [ast.unparse(callee_of(decorator)) for decorator in scope.decorator_list]
    return any(name.endswith((".stateful", ".stateless")) for name in names)


def is_entry(subject: Subject, scope: ast.FunctionDef, own: str) -> bool:
    """Return whether a call of the module may start here, and not in another method that gets the decorator."""
    if has_state_decorator(scope):
        return False
    if scope is not subject.node:
        called = {name_of(node.func) for node in subject.find(ast.Call, guarded=True)}
        return scope.name not in called and own not in subject.facts.before[scope]
    unit = subject.unit
    for caller in unit.callers:
        if caller is unit or not caller.facts or set(caller.receivers()).isdisjoint(unit.receivers()):
            continue
        if subject.program.editable(caller.source) and scope.name != "forward":
            if unit in effects_of(subject.program, caller.facts, caller.source.node.body).units:
                return False
    return True


def holds_container(subject: Subject, modules: set[Instance], names: tuple[str, ...]) -> bool:
    """Return whether one of these attributes may be a list, a tuple or a NumPy array."""
    instances = built_instances(subject, modules)
    if any(type(getattr(instance, name, None)).__name__ == "ndarray" for instance in instances for name in names):
        return True
    return any(value is not None and value.may_be(Kind.CONTAINER) for value in values_of(subject, modules, names))


def values_of(subject: Subject, modules: set[Instance], names: tuple[str, ...]) -> list[Value | None]:
    """Return what each attribute with a fixed name may hold, and `None` where it is missing."""
    return [subject.program.attribute(subject.unit, m, name) for m in modules for name in names if "*" not in name]


def tuple_of_names(names: Sequence[str]) -> Template | None:
    """Return the code for a tuple of strings, or `None`, for which `call` leaves the keyword out, if it is empty."""
    return tuple_of([literal(name) for name in names]) if names else None


def reads_of(subject: Subject, scope: ast.FunctionDef, own: str, names: tuple[str, ...]) -> list[ast.AST]:
    """Return the reads of state in a method that another module calls. A `forward` may be inside a decorator."""
    receivers = set(subject.unit.receivers())
    if scope.name == "forward" or all(receivers & set(caller.receivers()) for caller in subject.unit.callers):
        return []
    return [node for (node, name), owner in subject.facts.loads.items() if name in names and ast.unparse(owner) == own]


def read_too_early(subject: Subject, at: ast.AST, modules: set[Instance], names: tuple[str, ...]) -> Refusal | None:
    """Refuse state that a caller reads first: the decorator sets it on entry, which is too late for that."""
    for name in names:
        if any(is_read_from_outside(subject.program, module, name) for module in modules):
            reason = f"`{name}` is kept for the next call, and another module reads it before this runs."
            return Refusal(at, reason, "Read it in a method of its own module.")
    return None


def kept_here(subject: Subject, is_container: bool) -> Iterator[tuple[ast.AST, str]]:
    """Yield each statement of the function that writes state outside the modules' attributes, and that state."""
    kept = {found.place: found.text for found in kept_objects(subject.program) if found.is_container == is_container}
    if not kept:
        return
    for node in subject.find(ast.Assign, ast.AugAssign, ast.Delete, ast.Call, guarded=True):
        if subject.place(node) in kept and subject.place(node) not in subject.program.memo.get(HAS_EXPORTED_FORM, ()):
            yield node, kept.pop(subject.place(node))
