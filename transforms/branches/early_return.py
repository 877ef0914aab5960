from __future__ import annotations

import ast

from rewriter.analysis.liveness import always_leaves
from rewriter.engine.code import Change, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.exits import (
    MAX_NESTED,
    Flattening,
    deciding_branch,
    ends_function,
    exits_in,
    is_while_true,
    statements_after,
    with_rest_folded_in,
)
from rewriter.transforms.branches.predication import needs_predication

REASON = "Tensor values decide whether the function returns here."


@rule(
    Stage.NORMALISE,
    fixes=[
        Example(
            "if x.sum() < 0:\n    return x * 0\nx = self.dense(x)\nreturn x.tanh()", "self.dense = nn.Linear(4, 4)"
        ),
        Example("with torch.no_grad():\n    if x.max() > 2:\n        return x.sign()\nreturn x.sin().detach()"),
        Example("for _ in range(3):\n    x = x * 2\n    if x.max() > 4:\n        return x\nreturn -x"),
    ],
    leaves=[Example("if x.dim() == 1:\n    return x\nreturn x + 1")],
)
def early_return(subject: Subject) -> Outcomes:
    """A `return` that depends on tensor values is restructured, so that the branch around it can be traced.

    The rest of the function becomes the other side of the branch. Inside `with`, a loop or another branch, the result
    goes into a variable, and a flag keeps the remaining code from running.
    """
    for jump in subject.find(ast.Return):
        scope = subject.scope_of(jump)
        branch = deciding_branch(subject, jump, scope)
        if branch is None:
            continue
        rest = statements_after(subject, branch)
        code = [branch, *rest]
        if _is_long_chain(subject, scope, code):
            yield Edit(branch, REASON, [_with_flag(subject, scope, branch, is_flat=True)], prepares=[branch.test])
            return
        is_pure = not needs_predication(subject, code, subject.effects(code)) and isinstance(branch, ast.If)
        if is_pure and not rest and ends_function(subject, branch):
            continue
        leaves = [always_leaves(arm, (ast.Return, ast.Raise)) for arm in (branch.body, branch.orelse)]
        if is_pure and any(leaves) and ends_function(subject, code[-1]):
            change: Change = with_rest_folded_in(branch, rest)
        else:
            change = _with_flag(subject, scope, branch)
        yield Edit(branch, REASON, [change], prepares=[branch.test])
        return


def _is_long_chain(subject: Subject, scope: ast.FunctionDef, code: list[ast.stmt]) -> bool:
    exits = [node for node in code if isinstance(node, ast.If) and exits_in([node], ast.Return)]
    is_long = sum(subject.decides(node.test) for node in exits) > MAX_NESTED
    return is_long and code[0] in scope.body and not subject.options.plain


def _with_flag(subject: Subject, scope: ast.FunctionDef, branch: ast.stmt, is_flat: bool = False) -> Change:
    """Replace the returns from `branch` on by a variable for the result and a flag, with one `return` at the end."""
    top = next(outer for outer in (branch, *subject.ancestors(branch)) if outer in scope.body)
    body = scope.body[scope.body.index(top) :]
    result, pending = subject.fresh("result"), subject.fresh("pending")
    flattening = Flattening(ast.Return, pending, result)
    code = flattening.in_sequence(body) if is_flat else flattening.block(body, flagged=False)
    gives_value = always_leaves(body, (ast.Return, ast.Raise)) or _never_falls_out(body[-1])
    start = [statements("{result} = {rt}.UNBOUND" if gives_value else "{result} = None", result=result)]
    if flattening.needs_flag:
        start.append(statements("{pending} = True", pending=pending))
    return Replace(body, [*start, *code, statements("return {result}", result=result)])


def _never_falls_out(last: ast.stmt) -> bool:
    if not isinstance(last, (ast.For, ast.While)) or exits_in(last.body, ast.Break):
        return False
    return is_while_true(last) or always_leaves(last.orelse, (ast.Return, ast.Raise))
