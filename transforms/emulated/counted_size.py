from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.host_reads import is_wrapped, makes_ragged
from rewriter.analysis.liveness import assigned_names
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.emulated.sites import PADDED_NOTE, candidates

_CASTS = ("long", "int")


@rule(
    Stage.OPTIONAL,
    ("compile", "jax"),
    attempt="emulated",
    needs_torch=(2, 12),
    fixes=[
        Example(
            """
            positive = x > 0
            counts = positive.long().sum(dim=1)
            most = counts.max()
            packed = x.new_zeros(3, most)
            packed[torch.arange(most) < counts[:, None]] = x[positive]
            return packed.square().sum(1)
            """
        ),
        Example("count = (x[0] > 0).sum()\nsteps = torch.arange(count)\nreturn x + (steps[:, None] * steps).sum()"),
    ],
    leaves=[Example("positive = x > 0\nmost = positive.sum(dim=1).max()\nreturn x * most")],
)
def counted_size(subject: Subject) -> Outcomes:
    """A size that counts a mask, or is the largest count along one of its axes, gets the most that it can be."""
    sized = [node for node in candidates(subject, ast.Call) if makes_ragged(subject.facts.calls[node])]
    sizes = {getattr(argument, "id", "") for node in sized for argument in node.args}
    for statement in candidates(subject, ast.Assign):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(mask, "sum"), [], [])) if name in sizes:
                change = Replace(statement.value, call("{rt}.mask_sum", mask))
                yield Edit(statement, "Tensor values decide a size.", [change], PADDED_NOTE)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(counts, "max"), [], [])) if name in sizes:
                if (source := _counted(subject, statement, counts)) is not None:
                    change = Replace(statement.value, call("{rt}.counted_along", statement.value, *source))
                    yield Edit(statement, "Tensor values decide a size.", [change], PADDED_NOTE)


def _counted(subject: Subject, statement: ast.stmt, counts: Any) -> tuple[ast.expr, ast.expr] | None:
    """The mask and the axis, if `counts` is their sum and nothing has changed either since."""
    between: list[ast.stmt] = []
    if isinstance(counts, ast.Name):
        block = subject.draft.block_of(statement)
        earlier = block[: block.index(statement)]
        origin = next((s for s in earlier[::-1] if counts.id in assigned_names([s])), None)
        if not isinstance(origin, ast.Assign) or not isinstance(origin.targets[0], ast.Name):
            return None
        counts, between = origin.value, earlier[earlier.index(origin) :]
    match counts:
        case ast.Call(ast.Attribute(mask, "sum"), [axis], []) | ast.Call(
            ast.Attribute(mask, "sum"), [], [ast.keyword("dim", axis)]
        ):
            while is_wrapped(mask) or isinstance(mask, ast.Call) and getattr(mask.func, "attr", "") in _CASTS:
                mask = mask.args[0] if is_wrapped(mask) else mask.func.value  # type: ignore[attr-defined]
            is_fixed = (
                isinstance(getattr(axis, "operand", axis), ast.Constant) and not subject.effects(between).mutated
            )
            if isinstance(mask, ast.Name) and is_fixed and mask.id not in assigned_names(between):
                return mask, axis
    return None
