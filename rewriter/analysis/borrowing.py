"""Variables that count as new memory, although they may hold a tensor that lives on elsewhere."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.values import ARRAYS, Kind


def lenders(facts: Facts, nodes: Iterable[ast.AST], changed: Iterable[ast.expr]) -> Iterator[ast.expr]:
    """The subscripts, calls and sequences among `nodes` that may have handed out what `changed` writes to."""
    names: set[str] = set()
    tokens: set[object] = set()
    for target in changed:
        storage = facts.value(target).storage
        tokens |= storage
        names |= set() if storage else {_root(target)}
    if not names and not tokens:
        return
    for node in nodes:
        targets, source = _binding(node)
        bound = (name for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
        if source is None or not any(name in tokens or name.id in names for name in bound):
            continue
        if isinstance(node, (ast.For, ast.comprehension)) or _takes_out(facts, source):
            yield source


def is_kept_by_module(facts: Facts, source: ast.expr) -> bool:
    """Whether `source`, one of `lenders`, hands out a module's own tensors."""
    if isinstance(source, ast.Subscript):
        return is_kept_by_module(facts, source.value)
    if isinstance(source, ast.Attribute):
        return facts.value(source).may_be(Kind.CONTAINER)
    if (site := facts.calls.get(source)) is None:  # type: ignore[call-overload]
        return False
    if site.name.startswith("builtins."):
        return any(is_kept_by_module(facts, argument) for argument in site.node.args)
    owner = getattr(site.node.func, "value", None)
    if site.operation in ("values", "items", "get") and owner is not None:
        return is_kept_by_module(facts, owner)
    return site.operation in contracts.MODULE_TENSORS


def _binding(node: ast.AST) -> tuple[list[ast.expr], ast.expr | None]:
    if isinstance(node, (ast.For, ast.comprehension)):
        return [node.target], node.iter
    if isinstance(node, (ast.AnnAssign, ast.NamedExpr)):
        return [node.target], node.value
    return (node.targets, node.value) if isinstance(node, ast.Assign) else ([], None)


def _root(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _takes_out(facts: Facts, source: ast.expr) -> bool:
    if isinstance(source, ast.Subscript):
        return not facts.value(source.value).only(ARRAYS) or _takes_out(facts, source.value)
    if (site := facts.calls.get(source)) is None:  # type: ignore[call-overload]
        return False
    if site.operation in contracts.VIEWS and isinstance(site.node.func, ast.Attribute) and not site.name:
        return _takes_out(facts, site.node.func.value)
    return not site.name.startswith("torch.") and not (site.receiver and site.receiver.only(ARRAYS))
