from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names, in_scope, local_names
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import Kind, Mark
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import moved_with
from rewriter.transforms.branches.exits import statements_after
from rewriter.transforms.branches.logic import is_tested, negated
from rewriter.transforms.traced_forms import if_else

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
        ),
        Example(
            """
            is_small = (x <= 2).all().item()
            total = x.sum()
            if x.dim() == 2:
                if not is_small:
                    large = x[x > 2]
                scaled = x * 2
                if is_small:
                    total = scaled.mean()
                else:
                    total = large.sum() + scaled.sum()
            return total
            """
        ),
    ],
    leaves=[
        Example("flag = x.sum().item() > 0\nif flag:\n    x = x + 1\nx = x.sin()\nif flag:\n    x = x * 2\nreturn x"),
        Example(
            "hits = x[x > 2].tolist()\ny = x.flatten()\nif hits:\n    y = x[x > 2]\n    hits.pop()\n"
            "if hits:\n    return y * 2\nreturn y"
        ),
    ],
)
def repeated_test(subject: Subject) -> Outcomes:
    """Several branches on one flag become one branch, if the first makes a tensor whose size depends on data.

    The rest of their block is written out for each value of the flag. That tensor then never leaves its branch, and
    the side that does not need it keeps static shapes.
    """
    for first in subject.find(ast.If):
        flag, truth = _flag_of(first)
        if flag is None or not subject.decides(first.test):
            continue
        rest = [first, *statements_after(subject, first)]
        branches = [s for s in rest if isinstance(s, ast.If) and is_name(_flag_of(s)[0], flag.id)]
        shared = sum((s.end_lineno or 0) - s.lineno + 1 for s in rest if s not in branches)
        if len(branches) < 2 or shared > _MAX_SHARED_LINES or not _is_fixed(subject, flag, rest):
            continue
        if _confines_unbacked_size(subject, first, rest[-1]):
            sides = [_side(subject, rest, flag.id, value) for value in (truth, not truth)]
            reason = f"Tensor values decide `{flag.id}`, which {len(branches)} branches test."
            yield Edit(first, reason, [Replace(rest, if_else(first.test, *sides))], prepares=[first.test])
            return


def _flag_of(branch: ast.If) -> tuple[ast.Name | None, bool]:
    """Return the variable of `if flag` or `if not flag`, and the truth that it has in the first arm."""
    test = negated(branch.test) or branch.test
    return test if isinstance(test, ast.Name) else None, test is branch.test


def _is_fixed(subject: Subject, flag: ast.Name, code: list[ast.stmt]) -> bool:
    """Return whether the flag keeps its truth throughout `code`. A tensor or a list could change in place."""
    value = subject.value(flag)
    if not value.only(Kind.HOST | Kind.STATIC | Kind.NONE) or value.marks & (Mark.LIST | Mark.NUMPY):
        return False
    if any(isinstance(node, (ast.FunctionDef, ast.Global, ast.Nonlocal)) for node in in_scope(code)):
        return False
    if any(isinstance(node, ast.Nonlocal) and flag.id in node.names for node in ast.walk(subject.node)):
        return False
    targets = [node.target for node in in_scope(code) if isinstance(node, ast.comprehension)]
    return flag.id in local_names(subject.scope_of(flag)) and flag.id not in assigned_names([*code, *targets])


def _confines_unbacked_size(subject: Subject, first: ast.If, last: ast.stmt) -> bool:
    """Return whether `first` makes a tensor of data-dependent size that is needed up to `last`, and no further."""
    after = subject.facts.after.get(first, {})
    results = subject.live_after(first).intersection(assigned_names([first]), after)
    unbacked = {name for name in results if after[name].holds(Kind.RAGGED)}
    return bool(unbacked) and (isinstance(last, ast.Return) or unbacked.isdisjoint(subject.live_after(last)))


def _side(subject: Subject, rest: list[ast.stmt], flag: str, truth: bool) -> list[Moved]:
    """Return the statements of `rest` that run where the flag has this truth."""
    code: list[ast.stmt] = []
    for statement in rest:
        if isinstance(statement, ast.If) and is_name(_flag_of(statement)[0], flag):
            code += statement.body if _flag_of(statement)[1] == truth else statement.orelse
        else:
            code.append(statement)
        if code and isinstance(code[-1], (ast.Return, ast.Break, ast.Continue)):
            break
    tests = [node for node in in_scope(code) if is_name(node, flag) and _is_only_tested(subject, node)]
    # A generator may run later, when the flag has another value.
    lazy = {inner for node in in_scope(code) if isinstance(node, ast.GeneratorExp) for inner in ast.walk(node)}
    known = {node: expression(str(truth)) for node in tests if node not in lazy}
    return [moved_with([statement], known) for statement in code]


def _is_only_tested(subject: Subject, node: ast.AST) -> bool:
    parent = subject.parent(node)
    return _is_only_tested(subject, parent) if isinstance(parent, ast.BoolOp) else is_tested(subject, node)
