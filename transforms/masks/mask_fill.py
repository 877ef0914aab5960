from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.liveness import read_names
from rewriter.engine.code import InsertBefore, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.masks.flow import Branch, agree_everywhere
from rewriter.transforms.masks.shortcuts import matters
from rewriter.transforms.masks.terms import Fill, Term
from rewriter.transforms.masks.uniformity import PREMISE, UniformTest, uniform_tests

_CACHED = """
def padding_of(mask, {positions}):
    if {positions}[0] > 0 or (mask is not None and torch.all(mask == 1)):
        mask = None
    return mask
"""
_STEP = (
    "mask = padding_of((x > 0).long(), torch.arange(4) + (x[0, 0] > 1))\n"
    "if mask is not None:\n    x = x * mask\nreturn x"
)
_SOFT = "weights = x.relu()\nbias = None if weights.all() else (1 - weights) * -9\n"
_REASON = "Tensor values decide whether a mask is dropped."
_NOTE = f"A traced model applies ones where eager mode drops the mask, which gives the same numbers. {PREMISE}"


@rule(
    Stage.GUARD,
    attempt="plain",
    instead_of=("optional-tensor",),
    fixes=[
        Example(_STEP, outside=_CACHED.format(positions="cache_position")),
        Example(_SOFT + "return x if bias is None else x + bias"),
    ],
    leaves=[
        Example(_STEP, outside=_CACHED.format(positions="steps")),
        Example(_SOFT + "return weights if bias is None else weights + bias"),
    ],
)
def mask_fill(subject: Subject) -> Outcomes:
    """Fill a mask with ones while tracing, where eager mode sets it to `None` although it may hold other values.

    That applies to a mask that only has no zeros, and to one that is dropped while decoding from a cache. There it is
    also cut to the length of `cache_position`, which is that of the query. Each use of the ones must change nothing.
    """
    for branch in subject.find(ast.If, ast.IfExp):
        if not subject.decides(branch.test) or subject.draft.is_elif(subject.statement_of(branch)):
            continue
        for test in uniform_tests(subject, branch):
            if changes := _while_decoding(subject, branch, test) or _without_zeros(subject, branch, test):
                yield Edit(branch, _REASON, changes, _NOTE)
                break


def _while_decoding(subject: Subject, branch: Branch, test: UniformTest) -> list[Replace]:
    """Return the changes for `if positions[0] > 0 or (mask is not None and <all ones>): mask = None`."""
    match branch.test:
        case ast.BoolOp(
            ast.Or(),
            [ast.Compare(ast.Subscript(ast.Name(name), ast.Constant(0)), [ast.Gt()], [ast.Constant(0)]) as late, rest],
        ) if name in contracts.QUERY_POSITIONS and test.truth and (mask := _dropped_by(branch, test)):
            runs = test.runs(branch.test, True)
            term = runs.traced.initial(mask)
        case _:
            return []
    fill, asked = test.algebra.fill(term), _checked_for_none(rest, test)
    if fill is None or fill.value != 1 or asked is None or any(runs.traced.initial(other) != term for other in asked):
        return []
    # While decoding nothing is known of the mask, so all that the tracer has is the one that it filled.
    runs.traced.variables[mask] = filled = Term("filled", (term,))
    test.algebra.known = {filled: fill}
    if not agree_everywhere(branch, runs):
        return []
    code = statements(
        "if {tracing}:\n    if {mask} is not None:\n        # Ones have the effect of no mask.\n"
        "        {mask} = {mask}[:, : {positions}.shape[0]].masked_fill({late}, 1)\n"
        "elif {test}:\n    {body}",
        tracing=subject.tracing,
        mask=mask,
        positions=name,
        late=late,
        test=branch.test,
        body=branch.body,
    )
    return [Replace(branch, code)]


def _dropped_by(branch: Branch, test: UniformTest) -> str | None:
    """Return the variable that the branch replaces by `None`, and else leaves as it is."""
    match branch:
        case ast.If(_, [ast.Assign([ast.Name(mask)], ast.Constant(None))], []):
            return mask
        case ast.If(_, [ast.Return(ast.Constant(None))], []):
            match test.scope.later(branch):
                case [ast.Return(ast.Name(mask)), *_]:
                    return mask
    return None


def _without_zeros(subject: Subject, branch: Branch, test: UniformTest) -> list[InsertBefore | Replace]:
    """Return the changes for a test such as `0 not in mask`, if the general path takes ones for no mask."""
    statement, asked = subject.statement_of(branch), _checked_for_none(branch.test, test)
    is_whole = statement is branch or subject.parent(branch) is statement
    if asked is None or not is_whole or matters(subject, branch):
        return []
    runs = test.runs(test.node, test.truth)
    for mask in read_names([test.node]):
        term = runs.traced.initial(mask)
        fill = test.algebra.known.get(term)
        # After `(mask > 0).all()` as little is known as after `mask.all()`, but it asks more.
        if fill is None or fill.value is not None or any(known.operation == "gt" for known in test.algebra.known):
            continue
        if set(asked) - {mask} or (mask in subject.live_after(statement) and isinstance(branch, ast.IfExp)):
            continue
        runs.traced.variables[mask] = filled = Term("filled", (term,))
        test.algebra.known[filled] = Fill(1, fill.dtype)
        if not agree_everywhere(branch, runs):
            return []
        guard = "{tracing} and {mask} is not None" if asked else "{tracing}"
        fills = "    # Ones have the effect of no mask.\n    {mask} = {mask}.masked_fill({mask}.all(), 1)"
        filling = statements(f"if {guard}:\n{fills}", tracing=subject.tracing, mask=mask)
        return [InsertBefore(statement, filling), test.left_to_eager(subject)]
    return []


def _checked_for_none(whole: ast.expr, test: UniformTest) -> list[str] | None:
    """List the variable that `whole` compares with `None` before `test`. Return `None` if it asks anything else."""
    match whole:
        case ast.BoolOp(joint, [ast.Compare(ast.Name(name), [operator], [ast.Constant(None)]), test.node]):
            goes_on = ast.IsNot if isinstance(joint, ast.And) else ast.Is
            return [name] if isinstance(operator, goes_on) else None
    return [] if whole is test.node else None
