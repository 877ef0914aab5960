from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import Kind, Mark
from rewriter.engine.code import Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.origins import compared_with_zero, integer, measured, operation_of

_FOUND = "found = (x[:, 0] > 0).nonzero()\n"
_READS: dict[int | None, str] = {
    0: "torch.cat([{found}.flatten(), {found}.new_full((1,), {default})])[0].item()",
    -1: "torch.cat([{found}.new_full((1,), {default}), {found}.flatten()])[-1].item()",
}


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("tensor-branch", "tensor-ternary"),
    needs_torch=(2, 10),
    fixes=[
        Example(_FOUND + "if len(found) == 0:\n    row = len(x) - 1\nelse:\n    row = found[0].item()\nreturn x[row]"),
        Example(_FOUND + "row = int(found[-1]) if found.numel() else 0\nreturn x[row]"),
    ],
    leaves=[
        Example(_FOUND + "row = found[1].item() if found.numel() else 0\nreturn x[row]"),
        Example(_FOUND + "row = found[0].item() if found.numel() else None\nreturn x[row]"),
    ],
)
def first_match(subject: Subject) -> Outcomes:
    """Pick the first or last index that `nonzero` found, or else a default, without a branch.

    The default is concatenated to the indices, so there is always one to read.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.If, ast.IfExp):
        asked = compared_with_zero(subject, node.test) if subject.decides(node.test) else None
        if asked is None or (arms := _arm_values(node)) is None:
            continue
        count, when_empty = asked
        default, read = arms if when_empty else arms[::-1]
        found = measured(subject, count)
        if found is None or (code := _with_default(subject, found, read, default)) is None:
            continue
        if isinstance(node, ast.If):
            code = statements("{name} = {code}", name=node.body[0].targets[0], code=code)  # type: ignore[attr-defined]
        yield Edit(node, "Tensor values decide whether there is a match.", [Replace(node, code)])


def _arm_values(node: ast.If | ast.IfExp) -> tuple[ast.expr, ast.expr] | None:
    """Return the values of the two arms, if they do nothing but set the same variable."""
    match node:
        case ast.IfExp(body=first, orelse=second):
            return first, second
        case ast.If(body=[ast.Assign([ast.Name(name)], first)], orelse=[ast.Assign([ast.Name(other)], second)]):
            return (first, second) if name == other else None
    return None


def _with_default(subject: Subject, found: ast.expr, read: ast.expr, default: ast.expr) -> Any:
    """Return code that gives `read`, which is an index from `found`, or `default` if `found` is empty."""
    operation, arguments = operation_of(subject, read)
    is_found = isinstance(found, ast.Name) and Mark.FOUND in subject.value(found).marks
    is_index = is_found and subject.value(found).only(Kind.RAGGED) and subject.traits.category(found) == "int"
    is_plain = subject.traits.is_static(default) and subject.traits.category(default) == "int"
    if operation not in ("item", "int") or not is_index or not is_plain or subject.effects([default]).risky:
        return None
    match arguments:
        case [ast.Subscript(value=source, slice=place)] if ast.unparse(source) == ast.unparse(found):
            if template := _READS.get(integer(place)):
                return expression(template, found=found, default=default)
    return None
