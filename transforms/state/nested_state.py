from __future__ import annotations

import ast

from rewriter.analysis.state import is_lasting
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

_GROWS = ("append", "appendleft", "extend", "insert")


@rule(
    Stage.REPORT,
    ("export", "onnx", "jax"),
    refuses=[
        Example("self.counts['calls'] += 1\nreturn x * self.counts['calls']", "self.counts = {'calls': 0}"),
        Example("self.sums[0] = self.sums[0] + x.sum()\nreturn x + self.sums[0]", "self.sums = [0.0]"),
        Example("y = x + self.kept['x']\nself.kept['x'] = x.detach()\nreturn y", "self.kept = {'x': 0}"),
        Example("self.past.append(x.detach())\nreturn sum(self.past)", "self.past = []"),
        Example("COUNTS['calls'] += 1\nreturn x * COUNTS['calls']", outside="COUNTS = {'calls': 0}"),
    ],
    leaves=[
        Example("self.seen.append(x.detach())\nreturn x", "self.seen = []"),
        Example("self.parts.clear()\nself.parts.append(x)\nreturn sum(self.parts)", "self.parts = []"),
        Example("counts = {'calls': 0}\ncounts['calls'] += 1\nreturn x * counts['calls']"),
        Example("self.total[0] += 1\nreturn x + self.total", 'self.register_buffer("total", torch.zeros(4))'),
    ],
)
def nested_state(subject: Subject) -> Outcomes:
    """Reports a list or a dictionary that builds up from call to call, and that the call reads.

    An exported program would silently start from the same contents each time.
    """
    statements = subject.find(ast.AugAssign, ast.Assign, ast.Expr)
    writes = [(node, held) for node in statements if (held := _built_up(node) or _replaced(subject, node))]
    inside = {inner for node, _ in writes for inner in ast.walk(node)}
    for node, held in writes:
        value, path = subject.value(held), ast.unparse(held)
        if not value.may_be(Kind.CONTAINER) or value.may_be(ARRAYS) or not is_lasting(subject.facts, held):
            continue
        uses = [use for use in subject.find(type(held)) if use not in inside and ast.unparse(use) == path]
        if uses and not any(_starts_afresh(subject, use) for use in uses):
            yield Refusal(node, f"`{path}` builds up from call to call, which export drops.", "Keep it in buffers.")


def _built_up(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.AugAssign(target=ast.Subscript(value=held)):
            return held
        case ast.Assign(targets=[ast.Subscript(value=held) as item], value=value):
            return held if ast.unparse(item) in map(ast.unparse, ast.walk(value)) else None
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=held, attr=method))):
            return held if method in _GROWS else None
    return None


def _replaced(subject: Subject, statement: ast.stmt) -> ast.expr | None:
    """Return the container in `container[key] = data`, if an item of it is read before that."""
    match statement:
        case ast.Assign(targets=[ast.Subscript(value=held)], value=value) if subject.value(value).is_fed():
            uses = [use for use in subject.find(type(held)) if ast.unparse(use) == ast.unparse(held)]
            if subject.value(value).holds(DATA | Kind.INPUT) and any(use.lineno < statement.lineno for use in uses):
                return held
    return None


def _starts_afresh(subject: Subject, use: ast.expr) -> bool:
    parent = subject.parent(use)
    is_set = any(isinstance(getattr(node, "ctx", None), ast.Store) for node in (use, parent))
    return is_set or getattr(parent, "attr", "") == "clear"
