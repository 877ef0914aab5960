"""Loops over what `nonzero`, `unique` or a mask found, and over `range` of a tensor's value."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from rewriter.analysis.data_dependence import is_uneven
from rewriter.analysis.host_reads import index_parts, is_emulator_call
from rewriter.analysis.liveness import assigned_names, in_scope, read_names
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, DATA, Kind, Mark, Value
from rewriter.engine.code import Replace, Template, call, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.branches.arms import draws_keyword
from rewriter.transforms.emulated.sites import candidates, excerpt, unwrapped

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_NOTE = "The graph holds one guarded iteration for each possible item, and skips those of absent items."


class _Limit(NamedTuple):
    """What bounds the items of a loop."""

    code: Any
    is_container: bool
    """Whether it is a Python container, and not a tensor or a size."""


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example(
            """
            chosen, out = x.argmax(-1), torch.zeros_like(x)
            for expert in chosen.unique():
                rows = torch.where(chosen == expert)[0]
                out.index_add_(0, rows, self.experts[expert](x[rows]))
            return out
            """,
            init=_EXPERTS,
        ),
        Example("for _ in range(int((x > 0).sum())):\n    x = x * 0.9 + 0.1\nreturn x"),
        Example("return x + sum(v * v for v in x[0].tolist() if v > 0)"),
    ],
    leaves=[Example("for row in range(x.shape[0]):\n    x = x + x[row]\nreturn x")],
    refuses=[
        Example("last = 0\nfor last in (x[0] > 0).nonzero().flatten().tolist():\n    x = x * 2\nreturn x + last")
    ],
)
def data_loop(subject: Subject) -> Outcomes:
    """A loop traces when tensor values decide its number of iterations, as in a mixture of experts.

    The loop runs over `rt.masked_iter`, which in eager mode gives the items that are there. While tracing it gives
    every item that could be there, each with a flag, and the body goes behind that flag: an expert that got no token
    costs one test. `range(n)` with no static limit becomes a `while` loop.
    """
    for node in candidates(subject, ast.For, ast.ListComp, ast.GeneratorExp):
        if not isinstance(node, ast.For):
            yield from _comprehension(subject, node)
        elif is_uneven(subject.value(node.iter)) and subject.helper(node.iter) != "masked_iter":
            yield _loop(subject, node)


def _loop(subject: Subject, node: ast.For) -> Edit | Refusal:
    reason = f"Tensor values decide how often the loop over {excerpt(node.iter)} runs."
    if kept := sorted(subject.live_after(node).intersection(assigned_names([node.target]))):
        advice = "Assign it to another variable inside the loop, and read that one."
        return Refusal(node, f"{reason} Its variable `{kept[0]}` is read afterwards.", advice)
    within = _indexed_container(subject, node.target, node.body)
    if _is_range(subject, node.iter) and Mark.SIZE not in subject.value(node.iter).marks:
        appends = any(attribute_of(inner) == "append" for inner in in_scope(node.body))
        if (within is None or not (appends or within.is_container)) and (counted := _as_while(subject, node, reason)):
            return counted
    present = subject.fresh("present")
    items, options = _members(subject, node.iter, within)
    target = expression("({target})", target=node.target) if _is_bare_tuple(subject, node.target) else node.target
    head = "for {present}, {target} in {items}:\n    if {present}:\n        {body}"
    code = _with_blocks(node, head, present=present, target=target, items=call("{rt}.masked_iter", items, **options))
    return Edit(node, reason, [Replace(node, code)], _NOTE, prepares=[node])


def _with_blocks(node: ast.For, template: str, **parts: Any) -> Template:
    """Return a new loop with the `{body}` of `node`, and with its `else` if it has one."""
    if node.orelse:
        template += "\nelse:\n    {orelse}"
    return statements(template, body=node.body, orelse=node.orelse, **parts)


def _is_bare_tuple(subject: Subject, target: ast.expr) -> bool:
    draft = subject.draft
    return isinstance(target, ast.Tuple) and draft.start_of(target) == draft.start_of(target.elts[0])


def _is_range(subject: Subject, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and subject.facts.external(node.func) == "builtins.range"


def _members(subject: Subject, items: Any, within: _Limit | None) -> tuple[Any, dict[str, Any]]:
    """Return the iterable and the keywords for `rt.masked_iter` or `rt.collect`."""
    limit = None if within is None else within.code
    if _is_range(subject, items):
        return call("{rt}.traced_range", *items.args, within=limit), {}
    finds_values = any(attribute_of(inner) == "unique" for inner in ast.walk(subject.scope_of(items)))
    return items, {"within": limit if finds_values else None}


def _indexed_container(subject: Subject, target: ast.expr, body: Sequence[Any]) -> _Limit | None:
    """Return what every iteration indexes with the loop's item, and so bounds it. A Python container is preferred."""
    if not isinstance(target, ast.Name):
        return None
    names, changing, found = {target.id}, set(assigned_names(body)), []
    for statement in body:
        if isinstance(statement, ast.stmt) and not isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)):
            break
        if any(isinstance(inner, (ast.IfExp, ast.BoolOp)) for inner in ast.walk(statement)):
            break
        for inner in (inner for inner in ast.walk(statement) if isinstance(inner, ast.Subscript)):
            owner = unwrapped(inner.value)
            if isinstance(owner, (ast.Name, ast.Attribute)) and changing.isdisjoint(read_names([owner])):
                parts = [_number_name(subject, part) in names or part for part in index_parts(inner)]
                found += _limits(subject, owner, parts)
        is_alias = isinstance(statement, ast.Assign) and _number_name(subject, statement.value) in names
        bound = set(assigned_names([statement]))
        names = names | bound if is_alias else names - bound
    return max(found, key=lambda option: option.is_container, default=None)


def _limits(subject: Subject, owner: ast.expr, parts: list[Any]) -> list[_Limit]:
    """Return the bound that a subscript of `owner` gives, if any. `parts` holds `True` for each use of the item."""
    value = subject.value(owner)
    if True not in parts or is_uneven(value) or not value.may_be(Kind.CONTAINER | ARRAYS):
        return []
    axis = parts.index(True)
    if axis == 0:
        return [_Limit(owner, not value.may_be(ARRAYS))]
    is_plain = all(isinstance(part, ast.Slice) for part in parts[:axis])
    return [_Limit(expression("{owner}.shape[{axis}]", owner=owner, axis=literal(axis)), False)] if is_plain else []


def _number_name(subject: Subject, node: ast.expr) -> str | None:
    """Return the variable's name for `name`, `int(name)` and `name.item()`."""
    if isinstance(node, ast.Call) and (is_emulator_call(node) or subject.facts.external(node.func) == "builtins.int"):
        return _number_name(subject, node.args[0]) if node.args else None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "item":
        return _number_name(subject, node.func.value)
    return node.id if isinstance(node, ast.Name) else None


def _as_while(subject: Subject, node: ast.For, reason: str) -> Edit | None:
    """Rewrite a loop over `range` as a `while` loop, if its step is a constant."""
    bounds: list[Any] = list(node.iter.args)  # type: ignore[attr-defined]
    steps = subject.value(bounds[2]).constants if len(bounds) == 3 else frozenset([1])
    if any(isinstance(bound, ast.Starred) for bound in bounds) or steps is None or len(steps) != 1 or 0 in steps:
        return None
    start, stop = (literal(0), bounds[0]) if len(bounds) == 1 else bounds[:2]
    comparison = "<" if min(steps) > 0 else ">"
    template = "{counter}, {end} = {start}, {stop}\nwhile {counter} " + comparison + " {end}:\n"
    if not set(assigned_names([node.target])).isdisjoint(read_names(node.body)):
        template += "    {target} = {counter}\n"
    template += "    {counter} = {counter} + {step}\n    {body}"
    names = {"counter": subject.fresh("iteration"), "end": subject.fresh("end"), "target": node.target}
    step = bounds[2] if len(bounds) > 2 else literal(1)
    code = _with_blocks(node, template, start=_as_int(subject, start), stop=_as_int(subject, stop), step=step, **names)
    return Edit(node, reason, [Replace(node, code)], prepares=[node])


def _as_int(subject: Subject, bound: Any) -> Any:
    value = subject.value(bound) if isinstance(bound, ast.expr) else Value()
    return call("int", bound) if value.may_be(DATA) and not value.only(Kind.HOST) else bound


def _comprehension(subject: Subject, node: ast.ListComp | ast.GeneratorExp) -> Outcomes:
    loop = node.generators[0]
    targets = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
    if not is_uneven(subject.value(node)) or len(node.generators) > 1 or len(loop.ifs) > 1:
        return
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    if len(set(names)) < len(targets) or any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        return
    if (effects := subject.effects([node.elt, *loop.ifs])).writes:
        return
    functions = [expression("lambda {names}: {body}", names=names, body=body) for body in (node.elt, *loop.ifs)]
    within = None if loop.ifs else _indexed_container(subject, loop.target, [node.elt])
    items, options = _members(subject, loop.iter, within) if is_uneven(subject.value(loop.iter)) else (loop.iter, {})
    flags = {"spread": isinstance(loop.target, ast.Tuple), "lazy": isinstance(node, ast.GeneratorExp)}
    if Mark.LONG in subject.value(loop.iter).marks:
        options["draws"] = draws_keyword(subject, node, effects)
    code = call("{rt}.collect", items, *functions, **options, **{name: "True" for name, flag in flags.items() if flag})
    parent = subject.parent(node)
    target: ast.expr = node
    if isinstance(parent, ast.Call) and subject.draft.end_of(parent) == subject.draft.end_of(node):
        target, code = parent, call(parent.func, code)  # A generator that is the only argument owns the parentheses.
    yield Edit(node, f"Tensor values decide how many items {excerpt(node)} has.", [Replace(target, code)], _NOTE)
