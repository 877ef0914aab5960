"""Whether code can be added to the construction of a method's instances."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import in_scope
from rewriter.analysis.program import Program, Unit
from rewriter.sources.module import SourceFunction


def initialiser_of(source: SourceFunction) -> SourceFunction | None:
    """The `__init__` beside a method, if it runs to its end for every instance that this module can build."""
    body = source.owner.body if source.owner is not None else []
    found = next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
    if found is None or source.owner is None or [parameter.arg for parameter in found.args.args[:1]] != ["self"]:
        return None
    if any(isinstance(node, ast.Return) for node in in_scope(found.body)):
        return None
    for other in source.module.functions.values():
        bases = [] if other.owner is None else [ast.unparse(base) for base in other.owner.bases]
        if other.node.name == "__init__" and source.owner.name in bases and not _calls_base(other.node):
            return None
    return source.module.functions[found]


def _calls_base(initialiser: ast.FunctionDef) -> bool:
    return any(isinstance(n, ast.Attribute) and ast.unparse(n) == "super().__init__" for n in ast.walk(initialiser))


def _methods_named(cls: type, name: str) -> set[object]:
    found, member = set(), vars(cls).get(name)
    while callable(member := getattr(member, "fget", member)):
        found.add(member)
        member = getattr(member, "__wrapped__", None)
    return found


def can_set_up(program: Program, unit: Unit) -> bool:
    receivers = unit.receivers()
    if program.world.is_live:
        built = program.world.modules  # type: ignore[attr-defined]
        own = {layer.live for layer in unit.layers}
        # Every class that has the method gets its edited form, whether or not its forward pass calls it.
        holders = {
            cls for cls in built if any(own & _methods_named(base, unit.source.node.name) for base in cls.__mro__)
        }
        classes = {receiver.cls for receiver in receivers}
        return bool(classes) and classes <= built.keys() and holders <= classes
    return bool(receivers) and all(r.is_module for r in receivers) and initialiser_of(unit.source) is not None
