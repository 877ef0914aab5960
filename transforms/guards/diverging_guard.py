from __future__ import annotations

import ast

from rewriter.analysis.liveness import always_leaves, in_scope
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import DATA
from rewriter.engine.code import Change, Moved, Replace, chained
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import value_of
from rewriter.transforms.branches.exits import exits_in, statements_after
from rewriter.transforms.branches.logic import conjuncts, joined
from rewriter.transforms.experts.emptiness import skips_empty_work
from rewriter.transforms.masks.shortcuts import hides_values, is_guard, is_shortcut, matters
from rewriter.transforms.masks.uniformity import skippable_test
from rewriter.transforms.traced_forms import has_traced_form

_TESTING = (ast.If, ast.IfExp, ast.Assert, ast.While)


@rule(
    Stage.GUARD,
    fixes=[
        Example("if not torch.compiler.is_compiling() and x.min() < 0:\n    x = x - x.min()\nreturn x"),
        Example("if not torch.compiler.is_compiling():\n    if x.max() > 2:\n        x = x / 2\nreturn x"),
        Example("if torch.compiler.is_compiling():\n    return x\nif x.max() > 2:\n    x = x / 2\nreturn x"),
        Example("if not torch.compiler.is_exporting() and x.min() < 0:\n    x = x - x.min()\nreturn x"),
        Example("if torch.compiler.is_compiling():\n    y = x\nelse:\n    y = x / 2 if x.max() > 2 else x\nreturn y"),
        Example(
            "if not torch.compiler.is_compiling():\n    x = tamed(x)\nreturn x",
            outside="def tamed(x):\n    return x / 2 if x.max() > 2 else x",
        ),
    ],
    leaves=[
        Example("if torch.jit.is_tracing() and x.min() < 0:\n    x = x - x.min()\nreturn x"),
        Example(
            "eagerly = self.shifts and not torch.compiler.is_compiling()\n"
            "if eagerly and x.min() < 0:\n    x = x - x.min()\nreturn x",
            "self.shifts = False",
        ),
        Example("if not torch.compiler.is_compiling() and x.shape[0] > 100:\n    x = x.contiguous()\nreturn x"),
    ],
)
def diverging_guard(subject: Subject) -> Outcomes:
    """A guard such as `not is_compiling()` is removed where it makes a traced model compute something else.

    That is so where it hides a test of tensor values whose arm changes a result or rejects an input. The test is then
    lowered like any other.
    """
    for node in subject.find(ast.If, ast.IfExp):
        if has_traced_form(subject, node) or skips_empty_work(subject, node):
            continue
        found = _in_condition(subject, node) or (_whole_condition(subject, node) if isinstance(node, ast.If) else None)
        if found is not None:
            reason = "A tracer skips this test of tensor values, and so computes something else than eager mode."
            change, uncovered = found
            yield Edit(node, reason, [change], prepares=uncovered)


def _calls_a_branch(subject: Subject, statement: ast.AST) -> bool:
    units = subject.effects([statement]).units if isinstance(statement, (ast.Assign, ast.AugAssign)) else ()
    return any(unit.facts is not None and unit.facts.tests - unit.facts.guesses for unit in units)


def _in_condition(subject: Subject, node: ast.If | ast.IfExp) -> tuple[Change, list[ast.AST]] | None:
    """Remove a guard that is an operand of the same test. Return the change, and the code that it uncovers."""
    test = node.test
    if not isinstance(test, ast.BoolOp) or not hides_values(subject, test) or not matters(subject, node):
        return None
    is_or = isinstance(test.op, ast.Or)
    kept = [part for part in test.values if not is_guard(subject, part, is_or) or hides_values(subject, part)]
    if len(kept) == len(test.values) or skippable_test(subject, node) is not None:
        return None
    return Replace(test, joined(test.op, kept)), [node]


def _whole_condition(subject: Subject, node: ast.If) -> tuple[Change, list[ast.AST]] | None:
    """Remove a guard that hides tests in an arm, or after it. Return the change, and the code that it uncovers."""
    rest = statements_after(subject, node)
    if hides_values(subject, node.test):
        return None
    test = node.test
    parts = conjuncts(test)
    others = [part for part in parts if not is_guard(subject, part, False)]
    if len(others) < len(parts):
        hidden = node.body
        change = Replace(test, chained(" and ", others)) if others else Replace(node, Moved(node.body, {}))
    elif len(parts) > 1 or not is_guard(subject, node.test, True):
        return None
    elif node.orelse:
        hidden, change = node.orelse, Replace(node, Moved(node.orelse, {}))
    elif rest and _returns_fixed_answer(subject, node.body, rest):
        return Replace([node, rest[0]], Moved(rest[:1], {})), [node, *rest]
    elif rest and _returns_at_once(node.body):
        hidden, change = rest, Replace([node, rest[0]], Moved(rest[:1], {}))
    else:
        return None
    # With code on both sides, tests deep inside loops belong to another way of computing the same thing.
    nodes = [n for s in hidden if not (node.orelse and isinstance(s, (ast.For, ast.While))) for n in in_scope([s])]
    tests = [n for n in nodes if isinstance(n, _TESTING) and hides_values(subject, n.test)]
    calls = not node.orelse and any(_calls_a_branch(subject, inner) for inner in nodes)
    return (change, [node, *hidden]) if calls or any(matters(subject, test) for test in tests) else None


def _returns_fixed_answer(subject: Subject, body: list[ast.stmt], rest: list[ast.stmt]) -> bool:
    """Return whether `body` gives a fixed answer to what `rest` asks of tensor values, and a caller computes by it."""
    match body:
        case [ast.Return(value=ast.Constant(value=bool()))] if not is_shortcut(subject, body):
            answers = [subject.value(jump.value) for jump in exits_in(rest, ast.Return) if jump.value]
            return any(answer.may_be(DATA) for answer in answers) or any(hides_values(subject, s) for s in rest)
    return False


def _returns_at_once(body: list[ast.stmt]) -> bool:
    value = value_of(body[0])
    is_bare = value is None or isinstance(value, ast.Name) or is_constant(value, None)
    return len(body) == 1 and always_leaves(body, (ast.Return,)) and is_bare
