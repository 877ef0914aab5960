"""The plain form of a branch that rebuilds its tables with one row for each position of the input."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.attribute_uses import uses_of
from rewriter.analysis.construction import is_buffer
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.references import Instance
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Change, Moved, Replace, expression, literal, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.shapes.both_sides import Branch
from rewriter.transforms.shapes.sizes import DYNAMIC_LENGTH, sliced_axis, wants_plain_form
from rewriter.transforms.spellings import variables_in
from rewriter.transforms.traced_forms import beside

_BEFORE = """\
{grows} = torch.scalar_tensor({length}, dtype=torch.long) > {capacity}
{rows} = torch.arange({length}, device={first}.device).clamp(max={first}.shape[{axis}] - 1)"""


def plain_tables(subject: Subject, branch: Branch) -> Change | None:
    """Return a form that, for a dynamic length, builds the tables in each call and keeps old rows that suffice."""
    match branch.node:
        case ast.If(ast.Compare(ast.Name() as length, [ast.Gt()], [capacity]), body, []) as node:
            if not wants_plain_form(subject) or assigned_names(body) or not _fits_exactly(branch):
                return None
        case _:
            return None
    own, modules = subject.receiver_name(node), branch.modules
    names = sorted({store.name for _, store in branch.stores if store.value.may_be(ARRAYS)})
    axis = _common_axis(subject, branch, names, length.id)
    resolver = subject.program.resolver
    registered = {store.name for _, store in branch.stores if isinstance(store.node, ast.Call)}
    if axis is None or not all(name in registered or is_buffer(resolver, m, name) for name in names for m in modules):
        return None
    if not all(_starts_with_rows(resolver, module, name) for name in names for module in modules):
        return None
    if not _is_only_size(subject, branch, length.id):
        return None
    parts = {"grows": subject.fresh("grows"), "rows": subject.fresh("rows"), "axis": literal(axis), "own": own}
    before = [statements(_BEFORE, length=length, capacity=capacity, first=f"{own}.{names[0]}", **parts)]
    after = []
    for name in names:
        named = {"old": subject.fresh(f"old_{name.lstrip('_')}"), "table": f"{own}.{name}", "key": literal(name)}
        before.append(statements("{old} = {table}.index_select({axis}, {rows})", **parts, **named))
        after.append(statements("{own}._buffers[{key}] = torch.where({grows}, {table}, {old})", **parts, **named))
    guard = expression(DYNAMIC_LENGTH, length=length)
    return Replace(node, beside(subject, node, [*before, Moved(body, {}), *after], guard))


def _fits_exactly(branch: Branch) -> bool:
    """Return whether no size is computed or tested on the way, so that the new tables have the given length."""
    for sizes, nodes in branch.code():
        for node in nodes:
            is_computed = isinstance(node, (ast.BinOp, ast.Call, ast.Subscript)) and sizes.is_size(node)
            if is_computed or isinstance(node, (ast.If, ast.IfExp, ast.While, ast.AugAssign)):
                return False
    return True


def _is_only_size(subject: Subject, branch: Branch, length: str) -> bool:
    """Return whether the arm is given no other size, and the variable keeps its value after the branch."""
    sizes = {node.id for node in branch.own_nodes if isinstance(node, ast.Name) and branch.sizes.is_size(node)}
    stores = variables_in([subject.node], ast.Store)
    return sizes == {length} and not any(n.id == length and n.lineno > branch.node.lineno for n in stores)


def _starts_with_rows(resolver: Any, module: Instance, name: str) -> bool:
    """Return whether the table is a tensor from the start, and nothing shows that it is empty."""
    if not (start := resolver.attribute(module, name)) or not start.only(ARRAYS):
        return False
    if resolver.is_live:
        return all(getattr(instance, name).numel() for instance in resolver.instances(module))
    initialiser = resolver.members(module.cls).get("__init__")
    calls = [node for node in ast.walk(initialiser) if isinstance(node, ast.Call)] if initialiser else []
    makers = [call for call in calls if call.args and not ast.unparse(call.func).endswith(("arange", "linspace"))]
    return bool(calls) and not any(ast.unparse(call.args[0]).startswith(("0", "(0", "[]")) for call in makers)


def _common_axis(subject: Subject, branch: Branch, names: list[str], length: str) -> int | None:
    """Return the axis of `table[..., :length]`, if that is how this function, and no other, reads every table."""
    built, axes = branch.all_nodes, set()
    for use in uses_of(subject.program, subject.unit, subject.facts, branch.modules):
        if use.name in names and use.store is None:
            parent = None if use.node in built else subject.parent(use.node)
            axis, stop = sliced_axis(parent) or (None, None)
            axes.add(axis if is_name(stop, length) else None)
    return axes.pop() if len(axes) == 1 else None
