from __future__ import annotations

import ast

from rewriter.analysis.host_reads import makes_ragged
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import is_name
from rewriter.engine.code import Replace, Template, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.emulated.sites import PADDED_NOTE, candidates, unwrapped
from rewriter.transforms.sizes.origins import integer
from rewriter.transforms.spellings import assignments_of, keywords_of, named_arguments

_CASTS = ("long", "int", "to")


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
        Example(
            """
            positive = x > 0
            counts: torch.Tensor = torch.sum(positive.to(torch.long), axis=1)
            most = torch.max(counts)
            return (torch.arange(end=most) < counts[:, None]).sum(1) * x[:, 0]
            """
        ),
    ],
    leaves=[
        Example("positive = x > 0\nmost = positive.sum(dim=1).max()\nreturn x * most"),
        Example("count = (x[0] > 0).sum()\ncount += 1\nreturn x + torch.arange(count).sum()"),
    ],
)
def counted_size(subject: Subject) -> Outcomes:
    """A size that counts the true elements of a mask, or those of its fullest row, is bounded by the mask's size."""
    sized = [node for node in candidates(subject, ast.Call) if makes_ragged(subject.facts.calls[node])]
    arguments = [argument for node in sized for argument in (*node.args, *keywords_of(node).values())]
    sizes = [size for argument in arguments for size in _items(argument)]
    for statement in candidates(subject, ast.Assign, ast.AnnAssign):
        match assignments_of(statement):
            case [(ast.Name(name), value)] if _reaches_size(subject, statement, name, sizes):
                if code := _bounded(subject, statement, value):
                    yield Edit(statement, "Tensor values decide a size.", [Replace(value, code)], PADDED_NOTE)


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, (ast.Tuple, ast.List)) else [node]


def _reaches_size(subject: Subject, statement: ast.stmt, name: str, sizes: list[ast.expr]) -> bool:
    """Return whether the variable is one of `sizes`, and is not changed in place before, which voids its bound."""
    if not (uses := [size.lineno for size in sizes if is_name(size, name)]):
        return False
    changed = subject.effects(subject.scope_of(statement).body).mutated
    return not any(is_name(target, name) and statement.lineno < target.lineno < max(uses) for target in changed)


def _bounded(subject: Subject, statement: ast.stmt, count: ast.expr) -> Template | None:
    """Return `count` through a helper that knows its bound, if it is `mask.sum()` or `mask.sum(axis).max()`."""
    match _reduction(subject, count, "sum"), _reduction(subject, count, "max", "amax"):
        case [mask], _:
            return call("{rt}.mask_sum", mask)
        case _, [counts] if source := _counted(subject, statement, counts):
            return call("{rt}.counted_along", count, *source)
    return None


def _reduction(subject: Subject, node: ast.expr, *operations: str) -> list[ast.expr]:
    """Return the tensor, and the axis if one is given, for a call of one of these methods or functions of torch."""
    site = subject.facts.calls.get(node) if isinstance(node, ast.Call) else None
    if site is None or site.operation not in operations or site.name not in ("", f"torch.{site.operation}"):
        return []
    arguments = named_arguments(site, "input", "dim")
    return list(arguments.values()) if list(arguments) in (["input"], ["input", "dim"], ["input", "axis"]) else []


def _counted(subject: Subject, statement: ast.stmt, counts: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Return the mask and the axis, if `counts` is the mask's sum along it and nothing has changed either since."""
    between: list[ast.stmt] = []
    if isinstance(counts, ast.Name):
        block = subject.draft.block_of(statement)
        earlier = block[: block.index(statement)]
        origin = next((s for s in earlier[::-1] if counts.id in assigned_names([s])), None)
        values = [value for target, value in assignments_of(origin) if is_name(target, counts.id)]
        if origin is None or not values:
            return None
        counts, between = values[0], earlier[earlier.index(origin) :]
    match _reduction(subject, counts, "sum"):
        case [summed, axis] if integer(axis) is not None and not subject.effects(between).mutated:
            mask = _before_casts(summed)
            return (mask, axis) if isinstance(mask, ast.Name) and mask.id not in assigned_names(between) else None
    return None


def _before_casts(node: ast.expr) -> ast.expr:
    match node := unwrapped(node):
        case ast.Call(ast.Attribute(tensor, method)) if method in _CASTS:
            return _before_casts(tensor)
    return node
