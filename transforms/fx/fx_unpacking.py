from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from rewriter.analysis import fx_proxies
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call, tuple_of
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, Symbolic, call_sites

REASON = "torch.fx cannot iterate over a proxy."
NOTE = "The example inputs give the number of items. The graph checks it, and rejects inputs that would give another."


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("pairs = (*x.shape[:-1], -1, 2)\nreturn x.view(pairs).sum(-1).reshape(*x.shape[:-1], -1)"),
        Example("for row in self.rows:\n    x = x * row\nreturn x", "self.rows = nn.Parameter(torch.ones(2, 4))"),
    ],
    leaves=[Example("rows, columns = x.shape\nreturn x.reshape(columns, rows)")],
)
def fx_unpacking(subject: Subject) -> Outcomes:
    """`*shape` becomes an fx node that fits every rank. Other loops over a proxy are unrolled, and checked."""
    symbolic = Symbolic.of(subject)
    joined = set()
    for node in subject.find(ast.Tuple, ast.Call):
        parts = node.elts if isinstance(node, ast.Tuple) else node.args
        starred = [part.value for part in parts if isinstance(part, ast.Starred)]
        if not any(map(symbolic.may_be_sequence, starred)) or not all(_is_shape(subject, part) for part in starred):
            continue
        if isinstance(node, ast.Tuple) and not isinstance(subject.parent(node), ast.Subscript):
            change = Replace(node, _tuple(parts))
        elif isinstance(node, ast.Call) and subject.facts.calls[node].operation in fx_proxies.TAKE_SIZES:
            if not all(keyword.arg for keyword in node.keywords) or node in subject.facts.callees:
                continue
            named = {str(keyword.arg): keyword.value for keyword in node.keywords}
            change = Replace(node, call(node.func, _tuple(parts), **named))
        else:
            continue
        joined.update(starred)
        yield Edit(node, REASON, [change])
    for iterated in _iterated(subject):
        if iterated not in joined and symbolic.may_be_sequence(iterated):
            yield Edit(iterated, REASON, [Replace(iterated, call("{rt}.fx_items", iterated))], NOTE)


def _is_shape(subject: Subject, node: ast.expr) -> bool:
    value = subject.value(node)
    sizes = value.parts()
    return value.holds(Kind.SHAPE) and not value.holds(ARRAYS) and not any(s.may_be(Kind.CONTAINER) for s in sizes)


def _tuple(parts: list[ast.expr]) -> Any:
    pieces: list[Any] = []
    for is_starred, group in itertools.groupby(parts, lambda part: isinstance(part, ast.Starred)):
        items: list[Any] = list(group)
        pieces += [item.value for item in items] if is_starred else [tuple_of(items)]
    return call("{rt}.fx_tuple", *pieces)


def _iterated(subject: Subject) -> Iterator[ast.expr]:
    yield from (node.iter for node in subject.find(ast.For))
    yield from (node.value for node in subject.find(ast.Starred) if isinstance(node.ctx, ast.Load))
    for node in subject.find(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp):
        yield from (loop.iter for loop in node.generators)
    for assignment in subject.find(ast.Assign):
        match assignment.targets:
            case [ast.Tuple(parts) | ast.List(parts)] if any(isinstance(part, ast.Starred) for part in parts):
                yield assignment.value
    for site in call_sites(subject):
        if site.name in fx_proxies.ITERATING_BUILTINS:
            iterables = site.node.args[1:] if site.operation == "map" else site.node.args
            yield from (arg for arg in iterables if not isinstance(arg, ast.Starred))
