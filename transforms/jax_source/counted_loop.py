from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.hazards import python_read


@jax_rule(
    Stage.OPTIONAL,
    fixes=[
        JaxExample("for i in range((x > 0).sum()):\n    x = jnp.tanh(x) + i\nreturn x"),
        JaxExample("for _ in range(1, int(x.max())):\n    x = x / 2\nreturn x"),
    ],
    leaves=[JaxExample("for i in range(x.shape[0]):\n    x = x + i\nreturn x")],
)
def jax_counted_loop(subject: JaxSubject) -> Outcomes:
    """A `for` over a `range` whose bounds are arrays becomes a `while`, which can be traced."""
    for loop in subject.find(ast.For):
        site = subject.facts.calls.get(loop.iter)  # type: ignore[call-overload]
        if site is None or site.name != "builtins.range" or not python_read(subject.facts, loop.iter):
            continue
        if len(site.args) > 2 or site.open_ended or loop.orelse or not isinstance(loop.target, ast.Name):
            continue
        if loop.target.id in subject.live_after(loop):
            continue
        start, stop = ["0", *(_bound(subject, arg) for arg in site.node.args)][-2:]
        is_plain = loop.target.id not in assigned_names(loop.body) and not exits_in(loop.body, ast.Continue)
        is_read = loop.target.id in read_names(loop.body)
        count = loop.target.id if is_plain and is_read else subject.fresh_at(loop, "count")
        advance = statements("{count} += 1", count=count)
        own = [statements("{name} = {count}", name=loop.target.id, count=count)] if is_read else []
        body = [Moved(loop.body, {}), advance] if is_plain else [*own, advance, Moved(loop.body, {})]
        template = "{count}, {end} = {start}, {stop}\nwhile {count} < {end}:\n    {body}"
        code = statements(template, count=count, end=subject.fresh_at(loop, "end"), start=start, stop=stop, body=body)
        yield Edit(loop, "Array values decide how often this loop runs.", [Replace(loop, code)], prepares=[loop])


def _bound(subject: JaxSubject, node: ast.expr) -> Any:
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    if site is not None and site.name == "builtins.int" and len(site.args) == 1 and site.args[0].only(ARRAYS):
        return expression("{array}.astype(int)", array=site.node.args[0])
    return node
