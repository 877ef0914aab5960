"""The exported form of a branch that rebuilds tables whose values follow from the length that they are built for."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.construction import can_set_up
from rewriter.analysis.contracts import FIXED_COUNTS
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.state import modules_of
from rewriter.analysis.syntax import attribute_of, is_name
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Moved, Replace, call, expression, literal, statements, tuple_of
from rewriter.engine.rule import Edit
from rewriter.engine.subject import Subject
from rewriter.transforms.shapes.both_sides import Branch
from rewriter.transforms.shapes.sizes import DYNAMIC_LENGTH, Sizes
from rewriter.transforms.shapes.tables import why_capacity_shows
from rewriter.transforms.spellings import variables_in
from rewriter.transforms.state.attributes import other_functions, read_for_device_or_dtype
from rewriter.transforms.state.entries import NOT_SHARED
from rewriter.transforms.traced_forms import beside

REASON = "A table is rebuilt with other values when the length outgrows it, which pins an export to one length."
NOTE = "An export with a dynamic length builds the table in each call."
_SETUP = """\
{state} = torch.zeros((), dtype=torch.long, device="cpu")
{rt}.pin_buffers(self, {name})"""


def from_longest(subject: Subject, branch: Branch) -> Edit | None:
    """Return the edit that builds the tables for the longest length so far, unless they rest on more than that."""
    node, own = branch.node, subject.receiver_name(branch.node)
    if (found := limits_of(branch)) is None or not isinstance(node, ast.If) or own != "self":
        return None
    length, capacity, limits = found
    if set(assigned_names(branch.body)) & subject.live_after(node):
        return None
    name, setup, state = f"{attribute_of(capacity) or branch.names[0]}_state", [], None
    if subject.options.state == "keep" and "export" in subject.options.tracers:
        if not can_set_up(subject.program, subject.unit):
            return None
        state = f"self.{name}"
        setup = [statements(_SETUP, state=state, name=literal(name))]
    text = ast.unparse(length)
    parameter, build = text if isinstance(length, ast.Name) else subject.fresh("length"), subject.fresh("build")
    reads = [part for part in branch.own_nodes if isinstance(part, ast.expr) and ast.unparse(part) == text]
    renamed = {} if isinstance(length, ast.Name) else dict.fromkeys(reads, parameter)
    body = [Moved(part, renamed) for part in (branch.before, node.body) if part]
    sets = tuple_of([own, *map(literal, branch.names)])
    options = {"sets": sets, "limits": tuple_of(limits) if limits else None, "state": state}
    run = call("{rt}.build_for_longest", length, expression("lambda: {size}", size=capacity), build, **options)
    traced = statements("def {build}({length}):\n    {body}\n{run}", build=build, length=parameter, body=body, run=run)
    span = [*branch.before, node]
    eager = Moved(span, {}, with_comments=False) if branch.before else None
    change = Replace(span, beside(subject, node, traced, expression(DYNAMIC_LENGTH, length=length), eager))
    return Edit(node, REASON, [change], f"{NOTE} {NOT_SHARED}" if state else NOTE, setup)


def with_rescaling(subject: Subject, branch: Branch) -> Branch | None:
    """Join on an `if length > limit:` just above the branch, which sets tensors that nothing but the branch reads."""
    block = subject.draft.block_of(branch.node) if isinstance(branch.node, ast.If) else []
    above = block[block.index(branch.node) - 1] if branch.node in block[1:] else None
    if not isinstance(above, ast.If) or above.orelse or not branch.sizes.tests_length(above.test):
        return None
    joined, stores = dataclasses.replace(branch, before=(above,)), subject.effects([above]).stores
    names = {store.name for store in stores if store.value.only(ARRAYS) and not store.value.is_fed()}
    modules = {module for store in stores for module in modules_of(subject.facts, store.owner)}
    reads = [
        node
        for facts in (subject.facts, *other_functions(subject))
        for (node, name), owner in facts.loads.items()
        if name in names and modules_of(facts, owner) & modules
    ]
    return joined if reads and len(names) == len(stores) and joined.all_nodes.issuperset(reads) else None


def limits_of(branch: Branch) -> tuple[ast.expr, ast.expr, list[Any]] | None:
    """Return the length, the capacity, and the lengths at which a test inside the branch changes its answer.

    `None` unless the branch is `if length > capacity:`, and computes its tables from that length and from settings.
    """
    node = branch.node
    if not isinstance(node, ast.If) or node.orelse or branch.effects.draws or branch.effects.obstacles:
        return None
    parts = node.test.values if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or) else [node.test]
    tests = [part for part in parts if branch.sizes.sources(part)]
    if len(tests) != 1 or (ends := _length_and_limit(branch.sizes, tests[0])) is None:
        return None
    length, capacity, is_inclusive = ends
    if is_inclusive or branch.sizes.sources(*node.body, *branch.own_nodes) - branch.sizes.sources(length):
        return None
    if _builds_on_itself(branch) or why_capacity_shows(branch.program, branch) or _numbers_are_read(branch):
        return None
    limits = []
    for sizes, nodes in branch.code():
        if any(sizes.operation(part) in FIXED_COUNTS and sizes.is_sized_by_input(part) for part in nodes):
            return None
        for test in (part.test for part in nodes if isinstance(part, (ast.If, ast.IfExp, ast.While))):
            for inner in (part for part in ast.walk(test) if isinstance(part, ast.Compare) and sizes.sources(part)):
                _, limit, is_inclusive = _length_and_limit(sizes, inner) or (None, None, False)
                if limit is None or not _is_setting(sizes, limit, branch):
                    return None
                limits.append(f"{ast.unparse(limit)} - 1" if is_inclusive else ast.unparse(limit))
    return length, capacity, [expression(text) for text in dict.fromkeys(limits)]


def _length_and_limit(sizes: Sizes, test: ast.expr) -> tuple[ast.expr, ast.expr, bool] | None:
    """Return the two sides of a comparison, and whether its answer changes on reaching the limit, and not after it."""
    match test:
        case ast.Compare(left, [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() as op], [right]):
            is_left = not isinstance(left, ast.Constant) and not any(is_name(part, "self") for part in ast.walk(left))
            length, limit = (left, right) if is_left else (right, left)
            is_inclusive = isinstance(op, (ast.GtE, ast.Lt) if is_left else (ast.LtE, ast.Gt))
            is_whole = not isinstance(length, ast.BinOp) and bool(sizes.sources(length))
            return (length, limit, is_inclusive) if is_whole else None
    return None


def _is_setting(sizes: Sizes, limit: ast.expr, branch: Branch) -> bool:
    """Return whether the limit means the same in the branch's own function, and the branch leaves it as it is."""
    names = {node.id for node in variables_in([limit])}
    is_kept = not any(attribute_of(node) in branch.names for node in ast.walk(limit))
    return names <= {"self"} and is_kept and not sizes.facts.value(limit).may_be(ARRAYS | Kind.SHAPE)


def _numbers_are_read(branch: Branch) -> bool:
    """Return whether other code reads a number that the branch sets. The exported form leaves only tensors."""
    numbers = {store.name for _, store in branch.stores if not store.value.may_be(ARRAYS)}
    own = {*ast.walk(branch.node.test), *branch.all_nodes}
    present = branch.sizes.facts
    others = [facts for _, facts in branch.program.analysed() if facts.function.name != present.function.name]
    return any(
        name in numbers and node not in own and modules_of(facts, owner) & branch.modules
        for facts in (present, *others)
        for (node, name), owner in facts.loads.items()
    )


def _builds_on_itself(branch: Branch) -> bool:
    """Return whether it reads an attribute before it sets that, other than for its device or dtype."""
    lines = {store.name: (facts, store.node.end_lineno) for facts, store in branch.stores[::-1]}  # type: ignore[attr-defined]
    for sizes, nodes in branch.code():
        harmless = read_for_device_or_dtype(nodes)
        for node, name in sizes.facts.loads:
            if name in lines and node in nodes and node not in harmless:
                facts, line = lines[name]
                if facts is not sizes.facts or node.lineno <= line:  # type: ignore[attr-defined]
                    return True
    return bool(branch.effects.mutated) and branch.changes_views()
