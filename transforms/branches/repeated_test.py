from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.values import Kind
from rewriter.engine.code import Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_MAX_SHARED_LINES = 80


@rule(
    Stage.OPTIONAL,
    needs_torch=(2, 13),
    fixes=[
        Example(
            """
            has_large = (x > 2).any().item()
            scores = x.flatten()
            if has_large:
                large = x[x > 2]
                scores = torch.cat([scores, large])
            weights = scores.softmax(0)
            if has_large:
                return weights[:12] + large.sum()
            return weights
            """
        )
    ],
    leaves=[
        Example("flag = x.sum().item() > 0\nif flag:\n    x = x + 1\nx = x.sin()\nif flag:\n    x = x * 2\nreturn x")
    ],
)
def repeated_test(subject: Subject) -> Outcomes:
    """Several branches on one flag become one branch, if the first makes a tensor whose size depends on data.

    The rest of the function is written out for each value of the flag. That tensor then never leaves its branch, and
    the side that does not need it keeps static shapes.
    """
    body = subject.node.body
    for place, first in enumerate(body):
        if not isinstance(first, ast.If) or not isinstance(first.test, ast.Name) or not subject.decides(first.test):
            continue
        flag, rest = first.test.id, body[place:]
        branches = [s for s in rest if isinstance(s, ast.If) and getattr(s.test, "id", "") == flag]
        shared = sum((s.end_lineno or 0) - s.lineno + 1 for s in rest if s not in branches)
        if len(branches) < 2 or shared > _MAX_SHARED_LINES or flag in assigned_names(rest):
            continue
        after = subject.facts.after.get(first, {})
        leaving = subject.live_after(first).intersection(assigned_names([first]), after)
        is_nested = any(isinstance(node, (ast.FunctionDef, ast.Global, ast.Nonlocal)) for node in in_scope(rest))
        if is_nested or not subject.value(first.test).only(Kind.HOST | Kind.STATIC | Kind.NONE):
            continue  # The truth of a tensor could change between the tests.
        if any(after[name].holds(Kind.RAGGED) for name in leaving) and isinstance(rest[-1], ast.Return):
            sides = [_side(subject, rest, branches, flag, truth) for truth in (True, False)]
            code = statements("if {flag}:\n    {yes}\nelse:\n    {no}", flag=flag, yes=sides[0], no=sides[1])
            reason = f"Tensor values decide `{flag}`, which {len(branches)} branches test."
            yield Edit(first, reason, [Replace(rest, code)], prepares=[first.test])
            return


def _side(subject: Subject, rest: list[ast.stmt], branches: list[ast.If], flag: str, truth: bool) -> list[Moved]:
    code: list[ast.stmt] = []
    for statement in rest:
        code += (statement.body if truth else statement.orelse) if statement in branches else [statement]  # type: ignore[attr-defined]
        if code and isinstance(code[-1], ast.Return):
            break
    tests = [node for node in in_scope(code) if getattr(node, "id", "") == flag and _is_tested(subject, node)]
    known = {node: expression(str(truth)) for node in tests}
    return [Moved([s], {node: value for node, value in known.items() if node in ast.walk(s)}) for s in code]


def _is_tested(subject: Subject, node: ast.AST) -> bool:
    """Return whether only the truth of `node` counts."""
    parent = subject.parent(node)
    if isinstance(parent, ast.BoolOp):
        return _is_tested(subject, parent)
    return getattr(parent, "test", None) is node or isinstance(getattr(parent, "op", None), ast.Not)
