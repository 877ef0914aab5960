"""Whether code can be added to the construction of a method's instances."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import in_scope
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Instance
from rewriter.analysis.syntax import callee_of
from rewriter.sources.module import SourceFunction, SourceModule

REGISTRATION = "self.register_buffer({name}, vars(self).pop({name}), persistent=False)"
"""Makes a buffer of a plain attribute. In a file it is merged with the assignment of that attribute."""


def initialiser_of(source: SourceFunction) -> SourceFunction | None:
    """Return the `__init__` beside a method, if it runs to its end for every instance that the file can build."""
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


def initialisers_for(unit: Unit) -> list[SourceFunction | None]:
    """Return the `__init__` beside a method, or those beside the methods of its file that a decorator wraps."""
    source = unit.source
    return [initialiser_of(method) for method in ([source] if source.owner else decorated_by(source, source.module))]


def decorated_by(decorator: SourceFunction, module: SourceModule) -> list[SourceFunction]:
    """Return the methods of `module` that have the decorator."""
    dotted = f"{decorator.module.name}.{decorator.qualname}"
    names = {alias for alias, name in module.imports.items() if name == dotted}
    if module is decorator.module:
        names.add(decorator.qualname)
    return [
        function
        for function in module.functions.values()
        if function.owner is not None and any(ast.unparse(callee_of(d)) in names for d in function.node.decorator_list)
    ]


def is_buffer(resolver: Any, module: Instance, name: str) -> bool | None:
    """Return whether construction makes the attribute a buffer, or `None` for a parameter and where unknown."""
    if resolver.is_live:
        answers = {
            name in own._buffers or (False if name in vars(own) else None) for own in resolver.instances(module)
        }
        return answers.pop() if len(answers) == 1 else None
    if isinstance(module.cls, SourceFunction) or "__init__" not in (members := resolver.members(module.cls)):
        return None
    for statement in members["__init__"].body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(key), *_])) if key == name:
                return True
            case ast.Assign([ast.Attribute(attr=key)], value) if key == name:
                return None if "Parameter(" in ast.unparse(value) else "Buffer(" in ast.unparse(value)
    return None


def _calls_base(initialiser: ast.FunctionDef) -> bool:
    return any(isinstance(n, ast.Attribute) and ast.unparse(n) == "super().__init__" for n in ast.walk(initialiser))


def _methods_named(cls: type, name: str) -> set[object]:
    found, member = set(), vars(cls).get(name)
    while callable(member := getattr(member, "fget", member)):
        found.add(member)
        member = getattr(member, "__wrapped__", None)
    return found


def can_set_up(program: Program, unit: Unit) -> bool:
    """Return whether an edit of the method can add statements to `__init__`, for every instance that runs it."""
    receivers = unit.receivers()
    if program.resolver.is_live:
        built = program.resolver.modules  # type: ignore[attr-defined]
        own = {layer.live for layer in unit.layers}
        # Every class that has the method gets its edited form, whether or not its forward pass calls it.
        holders = {
            cls for cls in built if any(own & _methods_named(base, unit.source.node.name) for base in cls.__mro__)
        }
        classes = {receiver.cls for receiver in receivers}
        return bool(classes) and classes <= built.keys() and holders <= classes
    return bool(receivers) and all(r.is_module for r in receivers) and initialiser_of(unit.source) is not None
