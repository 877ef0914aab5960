"""`groupby`, `iter` and `next` around a loop that is to run inside the graph."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.definitions import definitions_after
from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.syntax import name_of
from rewriter.engine.code import Change, Replace, call, expression
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable
from rewriter.transforms.emulated.sites import unwrapped
from rewriter.transforms.spellings import assignments_of, keywords_of, variables_in


def as_groupby(subject: Subject, loop: ast.For) -> list[Change]:
    """Replace `groupby` with `rt.groupby`, over a list that stays one tensor."""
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
            code: Any = call("{rt}.long_list", unwrapped(tensor))
        case _:
            code = items
    if numbering is not None:
        code = call("{rt}.emulate(enumerate)", code, *numbering.args[1:], **keywords_of(numbering))
    return [Replace(grouping, call("{rt}.groupby", code, *grouping.args[1:], **keywords_of(grouping)))]


def _builtin(subject: Subject, node: ast.AST) -> str:
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    return site.operation if site is not None and site.name.startswith("builtins.") else ""


def _reads_group_once(subject: Subject, loop: ast.For) -> bool:
    """Return whether the body lists each group once. A real group is used up by that, and its proxy is not."""
    match loop.target:
        case ast.Tuple([_, ast.Name(name)]):
            reads = [read for read in variables_in(loop.body, ast.Load) if read.id == name]
            reads.sort(key=lambda read: (read.lineno, read.col_offset))
        case _:
            return False
    if not reads:
        return True
    first = subject.statement_of(reads[0])
    is_alone = all(subject.statement_of(other) is not first for other in reads[1:])
    is_replaced = first in loop.body and name in assigned_names(target for target, _ in assignments_of(first))
    is_listed = _builtin(subject, subject.parent(reads[0])) in ("list", "tuple")
    return is_listed and is_alone and (is_replaced or len(reads) == 1)


def as_cursors(subject: Subject, loop: ast.For) -> list[Change]:
    """Replace `iter` and `next` with `rt.cursor` and `rt.advance`, for each iterator that the loop advances."""
    calls = [node for node in in_scope(loop.body) if _builtin(subject, node) == "next"]
    names = dict.fromkeys(name for node in calls if (name := _advanced(node)))
    return [change for name in names for change in _as_cursor(subject, loop, name)]


def _advanced(node: ast.AST) -> str:
    """Return the variable's name for `next(name)` and `next(name[key])`."""
    match node:
        case ast.Call(_, [ast.Subscript(iterators)], []):
            return name_of(unwrapped(iterators))
        case ast.Call(_, [ast.Name(name)], []):
            return name
    return ""


def _as_cursor(subject: Subject, loop: ast.For, name: str) -> list[Change]:
    """Rewrite one iterator. It must be set once, before the loop, and serve only `next`: a copy would not advance."""
    body = subject.scope_of(loop).body
    mentions = [node for node in variables_in(body) if node.id == name]
    stores = [node for node in mentions if isinstance(node.ctx, ast.Store)]
    setting = subject.statement_of(stores[0]) if len(stores) == 1 else None
    if setting is None or not assignments_of(setting) or setting not in in_scope(body) or setting in ast.walk(loop):
        raise Unlowerable(f"advances `{name}`, which is not set in one place")
    end = (setting.end_lineno or 0, setting.end_col_offset or 0)
    calls = [node for node in in_scope(body) if isinstance(node, ast.Call) and _builtin(subject, node) == "next"]
    calls = [node for node in calls if _advanced(node) == name]
    served = variables_in(calls)
    if any(mention not in served and (mention.lineno, mention.col_offset) > end for mention in mentions):
        raise Unlowerable(f"advances `{name}`, which other code reads too")
    (value,) = definitions_after(name, [setting], subject.draft.parents)
    changes: list[Change] = [Replace(maker.func, expression("{rt}.cursor")) for maker in _makers(subject, value)]
    for node in calls:
        key = [node.args[0].slice] if isinstance(node.args[0], ast.Subscript) else []
        changes.append(Replace(node, call("{rt}.advance", name, *key)))
    return changes


def _makers(subject: Subject, node: ast.expr | None) -> list[ast.Call]:
    """Return the `iter` calls whose results `node` can be, or holds."""
    if isinstance(node, ast.IfExp) and not subject.decides(node.test):
        return [*_makers(subject, node.body), *_makers(subject, node.orelse)]
    if isinstance(node, ast.Dict):
        return [maker for value in node.values for maker in _makers(subject, value)]
    if isinstance(node, ast.Constant):
        return []
    if isinstance(node, ast.Call) and len(node.args) == 1:
        # The analysis knows nothing of a call that the model's settings rule out.
        if (_builtin(subject, node) if node in subject.facts.calls else name_of(node.func)) == "iter":
            return [node]
    raise Unlowerable("advances an iterator that is made elsewhere")
