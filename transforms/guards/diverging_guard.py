from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import always_leaves, in_scope
from rewriter.engine.code import Change, Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.guards.shapes import is_shortcut, only_logs


@rule(
    Stage.GUARD,
    fixes=[
        Example("if not torch.compiler.is_compiling() and x.min() < 0:\n    x = x - x.min()\nreturn x"),
        Example("if not torch.compiler.is_compiling():\n    if x.max() > 2:\n        x = x / 2\nreturn x"),
        Example("if torch.compiler.is_compiling():\n    return x\nif x.max() > 2:\n    x = x / 2\nreturn x"),
    ],
    leaves=[Example("if not torch.compiler.is_compiling() and x.shape[0] > 100:\n    x = x.contiguous()\nreturn x")],
)
def diverging_guard(subject: Subject) -> Outcomes:
    """A guard such as `not is_compiling()` is removed where it makes a traced model compute something else.

    That is so where it hides a test of tensor values whose arm changes a result or rejects an input. The test is then
    lowered like any other.
    """
    for node in subject.find(ast.If, ast.IfExp):
        found = _in_condition(subject, node) or (_whole_condition(subject, node) if isinstance(node, ast.If) else None)
        if found is not None:
            reason = "A tracer skips this test of tensor values, and so computes something else than eager mode."
            yield Edit(node, reason, [found[0]], prepares=found[1])


def _is_guard(subject: Subject, node: ast.expr, answer: bool) -> bool:
    """Whether `node` is the model's own test for a compiler, and gives `answer` under it."""
    value = subject.value(node)
    is_ours = any(subject.helper(inner) for inner in ast.walk(node))
    return (
        "compile" in (value.true_under if answer else value.false_under) and not is_ours and not subject.decides(node)
    )


def _matters(subject: Subject, node: Any) -> bool:
    if isinstance(node, ast.IfExp):
        return not any(isinstance(arm, ast.Constant) and arm.value is None for arm in (node.body, node.orelse))
    if isinstance(node, ast.If):
        arms = [arm for arm in (node.body, node.orelse) if arm]
        return not any(is_shortcut(subject, arm) for arm in arms) and not only_logs(subject, node, node.body)
    return True


def _hides_values(subject: Subject, node: ast.AST) -> bool:
    return any(inner in subject.facts.guarded_tests for inner in ast.walk(node))


def _in_condition(subject: Subject, node: ast.If | ast.IfExp) -> tuple[Change, list[ast.AST]] | None:
    test = node.test
    if not isinstance(test, ast.BoolOp) or not _hides_values(subject, test) or not _matters(subject, node):
        return None
    is_or = isinstance(test.op, ast.Or)
    kept = {
        f"part{i}": part
        for i, part in enumerate(test.values)
        if not _is_guard(subject, part, is_or) or _hides_values(subject, part)
    }
    if len(kept) == len(test.values):
        return None
    return Replace(test, expression((" or " if is_or else " and ").join(f"{{{slot}}}" for slot in kept), **kept)), [
        node
    ]


def _whole_condition(subject: Subject, node: ast.If) -> tuple[Change, list[ast.AST]] | None:
    """A guard with code on one side only. With code on both, the sides are taken to be two ways to one result."""
    block = subject.draft.block_of(node)
    rest = block[block.index(node) + 1 :]
    if node.orelse or _hides_values(subject, node.test) or isinstance(getattr(node.test, "op", None), ast.And):
        return None
    if _is_guard(subject, node.test, False):
        hidden, change = node.body, Replace(node, Moved(node.body, {}))
    elif _is_guard(subject, node.test, True) and rest and _returns_at_once(node.body):
        hidden, change = rest, Replace([node, rest[0]], Moved(rest[:1], {}))
    else:
        return None
    tests = [
        n
        for n in in_scope(hidden)
        if isinstance(n, (ast.If, ast.IfExp, ast.Assert)) and _hides_values(subject, n.test)
    ]
    return (change, [node, *hidden]) if any(_matters(subject, test) for test in tests) else None


def _returns_at_once(body: list[ast.stmt]) -> bool:
    value = getattr(body[0], "value", None)
    is_bare = value is None or isinstance(value, ast.Name) or (isinstance(value, ast.Constant) and value.value is None)
    return len(body) == 1 and always_leaves(body, (ast.Return,)) and is_bare
