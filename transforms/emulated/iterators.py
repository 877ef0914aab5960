"""`groupby`, `iter` and `next` around a loop that is to run inside the graph."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.host_reads import is_wrapped
from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.engine.code import Change, Replace, call, expression
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable


def as_runs(subject: Subject, loop: ast.For) -> list[Change]:
    """`rt.groupby` in the place of `groupby`, over a list that stays one tensor."""
    grouping = loop.iter
    if not isinstance(grouping, ast.Call) or subject.facts.external(grouping.func) != contracts.GROUPING:
        return []
    if not grouping.args or not _reads_group_once(subject, loop):
        raise Unlowerable("reads a group twice")
    items: ast.expr = grouping.args[0]
    numbering: ast.Call | None = None
    if isinstance(items, ast.Call) and _builtin(subject, items) == "enumerate" and items.args:
        numbering = items
        items = numbering.args[0]
    match items:
        case ast.Call(ast.Attribute(tensor, "tolist"), [], []):
            code: Any = call("{rt}.long_list", tensor.args[0] if is_wrapped(tensor) else tensor)  # type: ignore[attr-defined]
        case _:
            code = items
    if numbering is not None:
        code = call("{rt}.emulate(enumerate)", code, *numbering.args[1:], **_keywords(numbering))
    return [Replace(grouping, call("{rt}.groupby", code, *grouping.args[1:], **_keywords(grouping)))]


def _keywords(node: ast.Call) -> dict[str, Any]:
    return {keyword.arg or "": keyword.value for keyword in node.keywords}


def _builtin(subject: Subject, node: ast.AST) -> str:
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    return site.operation if site is not None and site.name.startswith("builtins.") else ""


def _reads_group_once(subject: Subject, loop: ast.For) -> bool:
    """A real group is used up by its first reader, and what stands in for it is not."""
    match loop.target:
        case ast.Tuple([_, ast.Name(name)]):
            reads = [n for s in loop.body for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == name]
            reads = sorted((n for n in reads if isinstance(n.ctx, ast.Load)), key=lambda n: (n.lineno, n.col_offset))
        case _:
            return False
    if not reads:
        return True
    first = subject.statement_of(reads[0])
    is_alone = all(subject.statement_of(other) is not first for other in reads[1:])
    is_replaced = isinstance(first, ast.Assign) and first in loop.body and name in assigned_names(first.targets)
    return (
        _builtin(subject, subject.parent(reads[0])) in ("list", "tuple")
        and is_alone
        and (is_replaced or not reads[1:])
    )


def as_cursors(subject: Subject, loop: ast.For) -> list[Change]:
    """`rt.cursor` and `rt.advance` for each iterator that the loop advances, throughout the function."""
    calls = [node for node in in_scope(loop.body) if _builtin(subject, node) == "next"]
    names = dict.fromkeys(name for node in calls if (name := _advanced(node)) is not None)
    return [change for name in names for change in _as_cursor(subject, loop, name)]


def _advanced(node: Any) -> str | None:
    match node:
        case ast.Call(args=[ast.Name(name) | ast.Subscript(ast.Name(name))], keywords=[]):
            return name
        case ast.Call(args=[ast.Subscript(ast.Call(args=[ast.Name(name)]) as owner)], keywords=[]) if is_wrapped(
            owner
        ):
            return name
    return None


def _as_cursor(subject: Subject, loop: ast.For, name: str) -> list[Change]:
    """The variable must be set once, before the loop, and serve only `next`: a copy of it would not move along."""
    body = subject.scope_of(loop).body
    settings = [node for node in in_scope(body) if isinstance(node, ast.Assign) and name in assigned_names([node])]
    mentions = [n for s in body for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == name]
    if len(settings) != 1 or settings[0] in ast.walk(loop) or sum(isinstance(n.ctx, ast.Store) for n in mentions) != 1:
        raise Unlowerable(f"advances `{name}`, which is not set in one place")
    end = (settings[0].end_lineno or 0, settings[0].end_col_offset or 0)
    calls = [node for node in in_scope(body) if _builtin(subject, node) == "next" and _advanced(node) == name]
    served = {inner for node in calls for inner in ast.walk(node)}
    if any(mention not in served and (mention.lineno, mention.col_offset) > end for mention in mentions):
        raise Unlowerable(f"advances `{name}`, which other code reads too")
    makers = _makers(subject, _value_for(name, settings[0].targets[0], settings[0].value))
    changes: list[Change] = [Replace(maker.func, expression("{rt}.cursor")) for maker in makers]
    for node in calls:
        key = getattr(node.args[0], "slice", None)  # type: ignore[attr-defined]
        changes.append(Replace(node, call("{rt}.advance", name, *([] if key is None else [key]))))
    return changes


def _value_for(name: str, target: ast.expr, value: ast.expr) -> ast.expr:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return next(v for t, v in zip(target.elts, value.elts, strict=True) if name in assigned_names([t]))
    return value


def _makers(subject: Subject, node: ast.expr) -> list[ast.Call]:
    """The `iter` calls whose results `node` can be, or holds."""
    if isinstance(node, ast.IfExp) and not subject.decides(node.test):
        return [*_makers(subject, node.body), *_makers(subject, node.orelse)]
    if isinstance(node, ast.Dict):
        return [maker for value in node.values for maker in _makers(subject, value)]
    if isinstance(node, ast.Constant):
        return []
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "iter" and len(node.args) == 1:
        return [node]
    raise Unlowerable("advances an iterator that is made elsewhere")
