"""Recognises a branch that only skips work on an empty selection."""

from __future__ import annotations

import ast
import contextlib
import dataclasses

from rewriter.analysis import contracts
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import Kind, Mark
from rewriter.engine.subject import Subject
from rewriter.transforms.experts.known import EMPTY, FALSE, SPECIAL, ZERO, ZEROS, Known, MayMatter
from rewriter.transforms.experts.no_rows import NoRows
from rewriter.transforms.sizes.origins import compared_with_zero, is_nonnegative, measured, operation_of

Assumptions = list[tuple[ast.expr, Known]]


@dataclasses.dataclass(frozen=True)
class EmptyGuard:
    test: ast.expr
    """The part of the condition that tensor values decide."""
    when_empty: bool
    """Its truth when there are no rows."""
    must_be_bool: ast.expr | None
    """A mask whose dtype the text does not show, if the work changes nothing only for a boolean one."""


def empty_guard_of(subject: Subject, node: ast.If) -> EmptyGuard | None:
    """Describe the test of `node`, if the work that it skips on no rows provably changes nothing."""
    decided = subject.facts.tests | subject.facts.guarded_tests
    tests = [part for part in _operands(node.test) if not decided.isdisjoint(ast.walk(part))]
    if len(tests) != 1 or (asked := compared_with_zero(subject, tests[0])) is None:
        return None
    count, when_empty = asked
    if (skipped := _skipped(subject, node, when_empty)) is None:
        return None
    work, live = skipped
    _, assumed = _traced_back(subject, node, _implied(subject, count))
    untyped = next((mask for mask, known in assumed if known is ZEROS), None)
    for mask in dict.fromkeys([None, untyped]):
        run = at_guard(subject, node, count, mask)
        run.live = live
        with contextlib.suppress(MayMatter):
            run.prove(work)
            # Adding a float of 0 changes no value, but gives that float a gradient.
            is_count = is_nonnegative(subject, count) or subject.traits.category(count) == "int"
            is_exact = not run.adds_zero or run.slices_nothing or is_count
            return EmptyGuard(tests[0], when_empty, mask) if is_exact else None
    return None


def at_guard(subject: Subject, node: ast.If, count: ast.expr, as_bool: ast.expr | None = None) -> NoRows:
    """Return an interpreter that stands at `node` with `count` at 0. The mask `as_bool` is taken to be boolean."""
    before, assumed = _traced_back(subject, node, _implied(subject, count))
    run = NoRows(subject, subject.facts)
    run.assumed = [(value, FALSE if value is as_bool else known) for value, known in assumed]
    for statement in before:  # These run in any case, so nothing in them matters.
        try:
            known = run.value(statement.value)
        except MayMatter:
            known = Known()
        is_whole = isinstance(statement.targets[0], ast.Name)
        for name in assigned_names(statement.targets):
            run.variables[name] = known if is_whole or known in SPECIAL else Known()
    return run


def skips_empty_work(subject: Subject, node: ast.If | ast.IfExp) -> bool:
    """Return whether `node` already leaves its test for no rows to eager mode, so that a tracer does the work."""
    if not subject.is_torch_only or not isinstance(node, ast.If) or (guard := empty_guard_of(subject, node)) is None:
        return False
    chain = subject.parent(guard.test)
    return isinstance(chain, ast.BoolOp) and isinstance(chain.op, ast.And) == guard.when_empty


def _operands(test: ast.expr) -> list[ast.expr]:
    return [part for value in test.values for part in _operands(value)] if isinstance(test, ast.BoolOp) else [test]


def _implied(subject: Subject, count: ast.expr) -> Assumptions:
    """Return what is known when `count` is 0."""
    operation, arguments = operation_of(subject, count)
    if operation in ("item", "int", "bool") and len(arguments) == 1:
        return _implied(subject, arguments[0])
    if operation in ("any", "count_nonzero", "sum") and len(arguments) == 1:
        if operation != "sum" or is_nonnegative(subject, arguments[0]):
            return [_all_false(subject, arguments[0])]
    if (tensor := measured(subject, count)) is not None:
        return [(tensor, EMPTY)]
    is_flag = subject.traits.category(count) == "bool"
    return [] if is_flag and not isinstance(count, ast.Name) else [(count, FALSE if is_flag else ZERO)]


def _all_false(subject: Subject, mask: ast.expr) -> tuple[ast.expr, Known]:
    """Return the assumption that `mask` has no true element."""
    is_rebound = ast.unparse(mask) in assigned_names(subject.node.body)
    is_annotated = Mark.MASK in subject.value(mask).marks and not is_rebound
    return mask, FALSE if subject.traits.category(mask) == "bool" or is_annotated else ZEROS


def _skipped(subject: Subject, node: ast.If, when_empty: bool) -> tuple[list[ast.stmt], frozenset[str]] | None:
    """Return the statements that do not run on no rows, and the variables that are read after them."""
    block = subject.draft.block_of(node)
    rest, parent = list(block[block.index(node) + 1 :]), subject.parent(node)
    if not when_empty:
        has_jump = any(isinstance(inner, ast.Continue) for inner in ast.walk(node))
        return None if node.orelse or has_jump else (node.body, subject.live_after(node))
    match node.body, rest[-1:]:
        case [ast.Continue()], _ if isinstance(parent, ast.For) and block is parent.body:
            return [*node.orelse, *rest], subject.live_after(block[-1])
        case [ast.Return(value=ast.Name(id=early))], [ast.Return(value=ast.Name(id=late))] if early == late:
            # A result that is a new tensor would no longer be the same object as on the early way out.
            is_rebound = early in assigned_names([*node.orelse, *rest])
            return None if is_rebound else ([*node.orelse, *rest[:-1]], frozenset([early]))
    return None


def _traced_back(subject: Subject, node: ast.If, assumed: Assumptions) -> tuple[list[ast.Assign], Assumptions]:
    """Return the assignments that lead up to `node`, and all that they imply for the values at `node`."""
    block, before = subject.draft.block_of(node), list[ast.Assign]()
    for statement in reversed(block[: block.index(node)]):
        if not isinstance(statement, ast.If | ast.Assign) or subject.effects([statement]).writes:
            break
        if isinstance(statement, ast.If):
            if assigned_names([statement]):
                break
            continue  # It only checks something.
        rebound = set(assigned_names([statement, *before]))
        if rebound & set(read_names([statement])) or set(assigned_names([statement])) & set(assigned_names(before)):
            break
        before.insert(0, statement)
        for value, known in list(assumed):
            if isinstance(value, ast.Name) and value.id in assigned_names([statement]):
                assumed += _sources(subject, statement, known)
    return before, assumed


def _sources(subject: Subject, statement: ast.Assign, known: Known) -> Assumptions:
    """Return what is known of the operands of an assignment, given what is known of its target."""
    value = statement.value
    if known is not EMPTY:
        is_whole = isinstance(statement.targets[0], ast.Name)
        return _implied(subject, value) if is_whole and (known is ZERO or subject.traits.is_scalar(value)) else []
    while isinstance(value, ast.Subscript) or operation_of(subject, value)[0] in contracts.SAME_ELEMENTS:
        if not isinstance(value, ast.Subscript):
            _, (value, *_) = operation_of(subject, value)
        elif ast.unparse(value.slice) in ("0", "1", "(:, 0)", ":, 0"):
            value = value.value
        else:
            is_mask = subject.traits.category(value.slice) == "bool" and subject.value(value.value).only(Kind.TENSOR)
            return [(value.slice, FALSE)] if is_mask else []
    operation, arguments = operation_of(subject, value)
    finds = operation in ("nonzero", "argwhere") or (operation == "where" and len(arguments) == 1)
    return [_all_false(subject, arguments[0])] if finds else []
