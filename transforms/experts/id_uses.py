"""What a loop over ids does with its variable, which is a tensor in eager mode and a Python integer while tracing."""

from __future__ import annotations

import ast
from collections.abc import Collection

from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import in_scope
from rewriter.analysis.signatures import argument_nodes
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.code import Change, Replace, expression, statements
from rewriter.engine.subject import Subject
from rewriter.sources.module import parents_in
from rewriter.transforms.experts.hits import Hits
from rewriter.transforms.experts.known import FALSE, ID, ZEROS, Known, MayMatter
from rewriter.transforms.experts.no_rows import NoRows
from rewriter.transforms.sizes.origins import integer, is_same, operation_of


class AbsentId(NoRows):
    """Runs the body of a loop for an id that selects no rows."""

    def __init__(self, subject: Subject, hits: Hits, live: Collection[str]) -> None:
        super().__init__(subject, subject.facts, live)
        self.hits = hits
        self.ids: set[ast.AST] = set()
        """The expressions that give the id."""
        self.selecting: set[ast.AST] = set()
        """Those of them that select rows."""

    def value(self, node: ast.expr) -> Known:
        subject, hits = self.subject, self.hits
        operation, arguments = operation_of(subject, node)
        match node:
            case ast.Subscript(value=item, slice=ast.Constant(value=0)) if self._is_id(item):
                known = ID
            case ast.Call() if operation in ("item", "int") and self._is_id(arguments[0]):
                known = ID
            case ast.Subscript(value=mask) if hits.mask and is_same(subject, hits.mask, mask):
                if not self._selects(hits.position_in(node)):
                    return super().value(node)
                known = FALSE if subject.traits.category(mask) == "bool" else ZEROS
            case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]) if self._compares(left, right):
                known = FALSE
            case _:
                known = FALSE if operation == "eq" and self._compares(*arguments[:2]) else super().value(node)
        if known is ID:
            self.ids.add(node)
        return known

    def _is_id(self, node: ast.expr | None) -> bool:
        return isinstance(node, ast.Name | ast.Subscript | ast.Call) and self.value(node) is ID

    def _selects(self, node: ast.expr | None) -> bool:
        """Return whether `node` gives the id, and if so note that it selects rows."""
        if node is None or not self._is_id(node):
            return False
        self.selecting.update(ast.walk(node))
        return True

    def _compares(self, left: ast.expr, right: ast.expr) -> bool:
        """Return whether one side is the tensor of ids, and the other the id of this iteration."""
        ids, sides = self.hits.ids, ((left, right), (right, left))
        return ids is not None and any(is_same(self.subject, ids, a) and self._selects(b) for a, b in sides)


def accept_integer_id(subject: Subject, loop: ast.For, is_column: bool) -> list[Change]:
    """Return the changes by which the body takes both a 0-d tensor and an integer as the variable of the loop."""
    if subject.value(loop.target).only(Kind.HOST):
        return []
    name, changes = ast.unparse(loop.target), list[Change]()
    for statement in loop.body:
        uses = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name]
        if is_column and ast.unparse(statement) == f"{name} = {name}[0]":
            changes.append(Replace(statement, statements("{id} = int({id})", id=name)))
            is_column = False
            continue
        for use in uses:
            if isinstance(use.ctx, ast.Load):
                changes += _changes_at(subject, use, is_column)
        if any(isinstance(use.ctx, ast.Store) for use in uses):
            if ast.unparse(statement) not in (f"{name} = {name}.item()", f"{name} = int({name})"):
                raise MayMatter(statement)
            break
    return changes


def _changes_at(subject: Subject, use: ast.expr, is_column: bool, whole: ast.expr | None = None) -> list[Change]:
    """Return the changes that one use of the id needs. `whole` is `use[0]`, which then gives way to `use`."""
    node = whole or use
    parent = subject.parent(node)
    outer = subject.parent(parent)
    kept: list[Change] = [Replace(whole, use)] if whole else []
    match parent:
        case ast.Subscript(slice=ast.Constant(value=0)) if is_column and parent.value is node:
            return _changes_at(subject, use, False, parent)
        case ast.Attribute(attr="item"):
            return [Replace(outer, expression("int({id})", id=use))]
        case ast.Call() if subject.facts.external(parent.func) == "builtins.int":
            return kept
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() | ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]):
            return kept
        case ast.Subscript() if parent.slice is node and not subject.value(parent.value).may_be(ARRAYS | UNSURE):
            return kept
        case ast.Subscript() if parent.slice is node and is_column:
            squeeze = subject.parent(outer)
            operation, arguments = operation_of(subject, squeeze)
            if operation == "squeeze" and [integer(dim) for dim in arguments[1:]] == [0]:
                return [Replace(squeeze, parent)]
    if not is_column and (_is_index(subject.draft.parents, node) or _is_passed_as_index(subject, parent, node)):
        return kept
    raise MayMatter(parent)


def _is_index(parents: dict[ast.AST, ast.AST], node: ast.AST) -> bool:
    """Return whether `node` is an index, or is written into a string, alone or with an offset."""
    parent = parents[node]
    if isinstance(parent, ast.Tuple) or (isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Sub)):
        return _is_index(parents, parent)
    return isinstance(parent, ast.FormattedValue) or (isinstance(parent, ast.Subscript) and parent.slice is node)


def _is_passed_as_index(subject: Subject, call: ast.AST, node: ast.expr) -> bool:
    """Return whether `node` is an argument that every callee uses as an index only."""
    called = list(callee_units(subject.program, subject.facts, call))
    for function, unit in called:
        source = unit.source.node
        passed = argument_nodes(source.args, call, function.receiver is not None)  # type: ignore[arg-type]
        names = [name for name, argument in passed.items() if argument is node]
        uses = [use for use in in_scope(source.body) if isinstance(use, ast.Name) and use.id in names]
        if not names or not all(_is_index(parents_in(source), use) for use in uses):
            return False
    return bool(called)
