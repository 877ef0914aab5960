"""Loops over a sequence whose length has no static bound, so that they cannot be unrolled."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis.aliases import Aliased, mutated_holders
from rewriter.analysis.liveness import Liveness, assigned_names, in_scope
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS, Kind, Mark
from rewriter.engine.code import Change, Moved, Replace, call, expression, literal, statements, tuple_of
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import (
    Unlowerable,
    assignment,
    attribute_writes,
    draws_keyword,
    ensure_bound,
    explicit_super,
    require_traceable,
)
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.emulated.iterators import as_cursors, as_groupby
from rewriter.transforms.emulated.private_lists import appends_to, is_private_list
from rewriter.transforms.emulated.sites import candidates, excerpt
from rewriter.transforms.spellings import variables_in

_NOTE = (
    "It is a loop inside the graph. Under jax each piece is padded to the whole. Plain torch.compile captures it only "
    "with `capture_scalar_outputs` and `capture_dynamic_output_shape_ops` set in `torch._dynamo.config`."
)


@rule(
    Stage.VALUES,
    ("compile", "export", "jax"),
    attempt="emulated",
    needs_torch=(2, 13),
    fixes=[
        Example(
            """
            count = (x[0] > 0).sum()
            sizes = torch.repeat_interleave(torch.tensor([1, 3]), torch.stack([count * 3, 4 - count]))
            pieces = []
            for piece in x.flatten().split(sizes.tolist()):
                pieces.append(piece.softmax(0))
            return torch.cat(pieces)
            """
        ),
        Example(
            """
            scales, pieces = iter(x.flatten()), []
            for positive, run in itertools.groupby((x.flatten() > 0).tolist()):
                steps = torch.arange(len(list(run)))
                if positive:
                    pieces.append(steps * next(scales))
                else:
                    pieces.append(steps / 2)
            return x.flatten() + torch.cat(pieces)
            """,
            outside="import itertools",
        ),
        Example(
            """
            scales: Iterator = iter(x.flatten())
            pieces = []
            for _, run in groupby((x.flatten() > 0).tolist()):
                run: list = list(run)
                pieces.append(torch.arange(len(run)) * next(scales))
            return x.flatten() + torch.cat(pieces)
            """,
            outside="from collections.abc import Iterator\nfrom itertools import groupby",
        ),
    ],
    leaves=[Example("pieces = []\nfor piece in x.split([1, 2]):\n    pieces.append(piece.softmax(0))\nreturn pieces")],
)
def boundless_loop(subject: Subject) -> Outcomes:
    """A loop with no bound on its length, such as one over the pieces of a `split`, runs inside the graph.

    Vision-language models have one for each image, window or `groupby` run of tokens. The body becomes a function for
    `rt.for_each`, a plain loop in eager mode. Lists that it appends to are held in buffers, and iterators that it
    advances keep their position in a tensor. Plain `torch.compile` breaks the graph there.
    """
    for loop in candidates(subject, ast.For):
        if Mark.LONG not in subject.value(loop.iter).marks or subject.helper(loop.iter) == "masked_iter":
            continue
        reason = f"Tensor values decide how often the loop over {excerpt(loop.iter)} runs."
        try:
            changes = as_groupby(subject, loop) or as_cursors(subject, loop) or _as_for_each(subject, loop)
        except Unlowerable:
            continue  # Where there is a bound after all, `data-loop` unrolls it.
        yield Edit(loop, reason, changes, _NOTE, prepares=[loop])


def _as_for_each(subject: Subject, loop: ast.For) -> list[Change]:
    """Return the changes that move the loop's body into a function for `rt.for_each`."""
    variables, body = subject.facts.before[loop], loop.body
    effects = dataclasses.replace(subject.effects(body), blockers=[])  # Other rules take those on in the new function.
    require_traceable(subject, loop, body, effects)
    if loop.orelse or exits_in(body, ast.Return, ast.Break, ast.Continue):
        raise Unlowerable("has an exit")
    if attribute_writes(subject, effects) or effects.called_stores:
        raise Unlowerable("writes attributes")
    own, later = assigned_names([loop.target]), subject.live_after(loop)
    items = {name.id: subject.value(name) for name in variables_in([loop.target])}
    try:
        changed = mutated_holders(subject.facts, effects.mutated, body, variables | items)
    except Aliased as error:
        raise Unlowerable(str(error)) from error
    live = Liveness(body).at_start | later
    rebound = [name for name in assigned_names(body) if name in live and name not in own]
    grown = [name for name in changed if any(appends_to(inner) == name for inner in in_scope(body))]
    changed = [name for name in changed if name not in grown]
    if later.intersection(own) or not all(is_private_list(subject, loop, name) for name in grown):
        raise Unlowerable("shares a variable with the code around it")
    if any(name in own or "." in name or name in rebound and variables[name].may_be(ARRAYS) for name in changed):
        raise Unlowerable("changes something in place that the graph would copy")

    names = list(dict.fromkeys([*rebound, *grown, *changed]))
    step, item = subject.fresh("loop_body"), name_of(loop.target) or subject.fresh("item")
    unpacked = [] if item in own else [statements("{target} = {item}", target=loop.target, item=item)]
    inside = [*unpacked, Moved(body, explicit_super(subject, body)), statements("return {all}", all=tuple_of(names))]
    function = statements("def {step}({names}):\n    {body}", step=step, names=[item, *names], body=inside)
    given = [name if name in variables else expression("{rt}.UNBOUND") for name in names]
    positions = {"grows": grown, "mutates": changed}
    keywords = {key: literal(tuple(map(names.index, found))) for key, found in positions.items() if found}
    run = call(
        "{rt}.for_each", loop.iter, step, tuple_of(given), **keywords, draws=draws_keyword(subject, loop, effects)
    )
    unsure = [name for name in names if name in variables and variables[name].may_be(Kind.UNBOUND)]
    finish = assignment([tuple_of(names)] if len(names) == 1 else names, run)  # type: ignore[list-item]
    return [*(c for name in unsure for c in ensure_bound(subject, loop, name)), Replace(loop, [function, finish])]
