"""What a tracer cannot take: reads of an array's value, and writes that outlast a function."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator

from rewriter.analysis import contracts as common
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import in_scope, local_names, root_name
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.syntax import attribute_of, is_constant
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, UNSURE, Kind, Mark, Value
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import body_of, items_of

_COMPARING = ("builtins.bool", "builtins.max", "builtins.min", "builtins.sorted", "builtins.any", "builtins.all")


def _is_array(value: Value) -> bool:
    return value.may_be(ARRAYS) and not value.may_be(Kind.CONTAINER)


def python_read(facts: Facts, node: ast.AST) -> str:
    """Return why `node` needs the value of an array while it is traced, as a sentence. Empty if it does not."""
    if isinstance(node, ast.Subscript):
        return _subscript_read(facts, node)
    if (site := facts.calls.get(node)) is None:  # type: ignore[call-overload]
        return ""
    callee, arrays = f"`{ast.unparse(site.node.func)[-40:]}`", [v for v in site.inputs if _is_array(v)]
    if site.name.startswith("jax.numpy.") and "size" not in site.keywords:
        finds = site.operation in common.FINDERS or (site.operation == "where" and len(site.inputs) == 1)
        return f"Array values decide the shape that {callee} gives." if finds else ""
    if site.name == "builtins.range":
        arrays = [value for value in site.args if value.may_be(DATA) and not value.only(NUMBERS)]
    elif site.name in (*contracts.CONVERSIONS, *_COMPARING) or site.name.startswith(("numpy.", "math.")):
        arrays = [] if site.operation in contracts.STATIC_FUNCTIONS else arrays
    elif site.name or site.operation not in common.READERS:
        return ""
    return f"{callee} needs the value of an array." if arrays else ""


def _subscript_read(facts: Facts, node: ast.Subscript) -> str:
    parts = items_of(node.slice)
    if any(isinstance(part, ast.Slice) and facts.value(part).may_be(DATA) for part in parts):
        return "Array values decide the bounds of this slice."
    if facts.value(node.value).only(Kind.CONTAINER) and facts.value(node.slice).may_be(DATA):
        return "" if facts.value(node.slice).names() else "Array values pick an item of a Python container."
    is_masked = any(_is_array(facts.value(part)) and Mark.MASK in facts.value(part).marks for part in parts)
    is_update = attribute_of(node.value) == "at"
    return "A mask decides the shape of this selection." if is_masked and not is_update else ""


@dataclasses.dataclass(frozen=True)
class Write:
    """A change to an object, or to a variable of another scope."""

    node: ast.AST
    target: ast.expr
    value: Value

    @property
    def root(self) -> str:
        """Return the variable through which the target is reached."""
        return root_name(self.target)

    @property
    def is_to_variable(self) -> bool:
        """Return whether it is how Flax's variables are written: `v.value = x` or `v[...] = x`."""
        is_whole = isinstance(self.target, ast.Subscript) and is_constant(self.target.slice, ...)
        return is_whole or attribute_of(self.target) == "value"


def writes_in(facts: Facts, nodes: Iterable[ast.AST], outer_names: Iterable[str] = ()) -> Iterator[Write]:
    """Yield the writes that may outlast the code. `outer_names` are those declared `global` or `nonlocal`."""
    shared = set(outer_names)
    for node in in_scope(nodes):
        if isinstance(node, (ast.Attribute, ast.Subscript, ast.Name)) and not isinstance(node.ctx, ast.Load):
            if not isinstance(node, ast.Name) or node.id in shared:
                yield Write(node, node, facts.value(node))
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.target.id not in shared:
            if facts.value(node.value).only(Kind.CONTAINER) and not isinstance(node.value, ast.Tuple):
                yield Write(node, node.target, facts.value(node.value))
        elif isinstance(node, ast.Expr) and (site := facts.calls.get(node.value)):  # type: ignore[call-overload]
            is_method = site.receiver is not None and not site.name and site.operation in common.CONTAINER_WRITES
            if site.name == "builtins.setattr" and site.args:
                yield Write(node, site.node.args[0], site.args[-1])
            elif is_method and (site.receiver.may_be(Kind.CONTAINER | UNSURE) or not site.receiver.references):
                given = [value for value in site.inputs[1:] if value.holds(ARRAYS)]
                yield Write(node, site.node.func.value, given[0] if given else Value(Kind.STATIC))
        elif isinstance(node, ast.Call) and attribute_of(node.func) in ("pop", "setdefault"):
            yield Write(node, node.func.value, facts.value(node.args[1]) if node.args[1:] else Value(Kind.STATIC))  # type: ignore[attr-defined]


def outer_names(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    declared = [node for node in in_scope(body_of(function)) if isinstance(node, (ast.Global, ast.Nonlocal))]
    return [name for node in declared for name in node.names]


def own_variables(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    """Return the local variables that are not named parameters."""
    return set(local_names(function)) - {parameter.arg for parameter in parameters_of(function.args)}
