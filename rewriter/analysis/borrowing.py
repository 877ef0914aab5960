"""Variables that count as new memory, although they may hold a tensor that lives on elsewhere."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import in_scope, read_names
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.syntax import binding_of, name_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, storage_of

_Callers = tuple[Unit, ...]


def lenders(
    program: Program, facts: Facts, nodes: Iterable[ast.AST], changed: Iterable[ast.expr], inside: _Callers = ()
) -> Iterator[ast.expr]:
    """Yield the subscripts, calls and sequences among `nodes` that may have handed out what `changed` writes to."""
    names: set[str] = set()
    tokens: set[object] = set()
    for target in changed:
        if storage := facts.value(target).storage:
            tokens |= storage
        else:
            names.add(_root(target))
    if not names and not tokens:
        return
    for node in (node for node in nodes if not isinstance(node, ast.AugAssign)):
        targets, source = binding_of(node)
        bound = (name for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
        if source is None or not any(name in tokens or name.id in names for name in bound):
            continue
        if isinstance(node, (ast.For, ast.comprehension)) or _may_be_existing(program, facts, source, inside):
            yield source


def changed_through_containers(
    program: Program,
    call: ast.AST,
    passed: dict[str, ast.expr],
    callee: Facts,
    changed: list[ast.expr],
    containers: list[ast.expr],
) -> Iterator[ast.expr]:
    """Yield the arguments that a callee changes, where they reach it in a container, `*args` or `**kwargs`.

    It changes the tensors in `changed` in place, and some items of `containers`.
    """
    if not isinstance(call, ast.Call) or not (changed or containers):
        return
    taken = [target for target in changed if not callee.value(target).storage]
    sources = [*containers, *taken, *lenders(program, callee, in_scope(callee.function.body), changed)]
    names = {*read_names(sources), *(token for source in containers for token in storage_of(callee.value(source)))}
    signature, given = callee.function.args, set(passed.values())
    starred = [argument.value for argument in call.args if isinstance(argument, ast.Starred)]
    starred += [keyword.value for keyword in call.keywords if keyword.arg is None]
    arguments = [argument for name, argument in passed.items() if name in names and _holds_tensors(callee, name)]
    if signature.vararg and signature.vararg.arg in names:
        arguments += [argument for argument in call.args if argument not in given]
    if signature.kwarg and signature.kwarg.arg in names:
        arguments += [keyword.value for keyword in call.keywords if keyword.value not in given]
    direct = {token for target in changed for token in callee.value(target).storage} | names
    if any(parameter.arg in direct and parameter.arg not in passed for parameter in parameters_of(signature)):
        arguments += starred
    for argument in arguments:
        yield from _items(argument)


def _holds_tensors(facts: Facts, parameter: str) -> bool:
    value = facts.before.get(facts.function.body[0], {}).get(parameter)
    return value is not None and value.may_be(Kind.CONTAINER) and value.holds(ARRAYS | UNSURE)


def _items(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the items of a container that is written out, or else the expression."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Dict(values=items):
            yield from (inner for item in items for inner in _items(item))
        case ast.Starred(inner):
            yield from _items(inner)
        case _:
            yield node


def is_kept_by_module(facts: Facts, source: ast.expr) -> bool:
    """Return whether `source`, one of `lenders`, hands out a module's own tensors."""
    if isinstance(source, ast.Subscript):
        return is_kept_by_module(facts, source.value)
    if isinstance(source, ast.Attribute):
        return facts.value(source).may_be(Kind.CONTAINER)
    if (site := facts.calls.get(source)) is None:  # type: ignore[call-overload]
        return False
    if site.name.startswith("builtins."):
        return any(is_kept_by_module(facts, argument) for argument in site.node.args)
    if site.operation in ("values", "items", "get") and isinstance(site.node.func, (ast.Attribute, ast.Subscript)):
        return is_kept_by_module(facts, site.node.func.value)
    return site.operation in contracts.MODULE_TENSORS


def _root(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return name_of(node)


def _may_be_existing(program: Program, facts: Facts, source: ast.expr, inside: _Callers) -> bool:
    """Return whether `source` may give a tensor that exists already, such as an item of a list."""
    if isinstance(source, ast.Subscript):
        return not facts.value(source.value).only(ARRAYS) or _may_be_existing(program, facts, source.value, inside)
    if (site := facts.calls.get(source)) is None:  # type: ignore[call-overload]
        return False
    if site.operation in contracts.VIEWS and isinstance(site.node.func, ast.Attribute) and not site.name:
        return _may_be_existing(program, facts, site.node.func.value, inside)
    if layers := [layer for callee in facts.callees.get(source, ()) for layer in callee.function.layers]:
        return any(_may_return_existing(program, program.unit_of(layer.source), inside) for layer in layers)
    return not site.name.startswith("torch.") and not (site.receiver and site.receiver.only(ARRAYS))


def _may_return_existing(program: Program, unit: Unit | None, inside: _Callers) -> bool:
    """Return whether a function may return a tensor that it did not make."""
    if unit is None or (facts := unit.facts) is None or unit in inside:
        return True
    inside, nodes = (*inside, unit), list(in_scope(unit.source.node.body))
    results = [node.value for node in nodes if isinstance(node, (ast.Return, ast.Yield)) and node.value]
    parts = [part for result in results for part in (result.elts if isinstance(result, ast.Tuple) else [result])]
    parts = [part for part in parts if facts.value(part).holds(ARRAYS | UNSURE)]
    return any(
        facts.value(part).may_be(Kind.CONTAINER | UNSURE)
        or any(isinstance(token, str) for token in facts.value(part).storage)
        or _may_be_existing(program, facts, part, inside)
        for part in parts
    ) or any(lenders(program, facts, nodes, parts, inside))
