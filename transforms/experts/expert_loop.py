from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.data_dependence import is_uneven
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Change, InsertBefore, Replace, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.experts.hits import Hits, hits_of, rank_of
from rewriter.transforms.experts.id_uses import AbsentId, accept_integer_id
from rewriter.transforms.experts.known import ID, MayMatter
from rewriter.transforms.sizes.obstacles import quoted
from rewriter.transforms.sizes.origins import is_layer_list, is_nonnegative, is_pure, is_same
from rewriter.transforms.traced_forms import if_chain

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_UNIQUE = (
    "chosen, out = x.argmax(-1), torch.zeros_like(x)\nfor expert in chosen.unique():\n    rows = chosen == expert\n"
)
NOTE = "A traced model runs every expert, so one with no rows gets zero gradients where eager mode leaves `None`."


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("data-loop",),
    fixes=[
        Example(
            """
            weights, chosen = x.softmax(-1).topk(1)
            mask, out = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(x)
            for expert in (mask.sum((1, 2)) > 0).nonzero():
                slot, rows = torch.where(mask[expert].squeeze(0))
                out.index_add_(0, rows, self.experts[expert](x[rows]) * weights[rows, slot, None])
            return out
            """,
            _EXPERTS,
        ),
        Example(_UNIQUE + "    out[rows] = self.experts[expert.item()](x[rows])\nreturn out", _EXPERTS),
    ],
    leaves=[Example("for expert in self.experts:\n    x = expert(x)\nreturn x", _EXPERTS)],
    refuses=[
        Example(_UNIQUE + "    out = out + self.experts[expert](x)\nreturn out", _EXPERTS),
        Example(_UNIQUE + "    out[rows] = self.experts[expert](x[rows].mean(0))\nreturn out", _EXPERTS),
    ],
)
def expert_loop(subject: Subject) -> Outcomes:
    """Trace a loop over the experts that got rows, as `nonzero` or `unique` finds them, as a loop over all experts.

    It applies only if an iteration for an expert with no rows provably changes nothing. Eager mode keeps its shorter
    loop. Where the text does not show that the ids are in range, or that a mask has no negative entry, the traced
    model asserts it.
    """
    if not subject.is_torch_only:
        return
    for loop in subject.find(ast.For):
        is_simple = isinstance(loop.target, ast.Name) and not loop.orelse and is_uneven(subject.value(loop.iter))
        if not is_simple or (hits := hits_of(subject, loop.iter)) is None:
            continue
        reason = "Tensor values decide the number of iterations."
        try:
            yield Edit(loop, reason, _static_loop(subject, loop, hits), NOTE)
        except MayMatter as doubt:
            code = quoted(doubt.node)
            advice = f"Loop over all that can occur, and make sure that {code} is right for one with no rows."
            yield Refusal(loop, reason, advice)


def _static_loop(subject: Subject, loop: ast.For, hits: Hits) -> list[Change]:
    """Return the changes by which a tracer loops over all ids. Raise `MayMatter` unless that is exact."""
    if subject.live_after(loop).intersection(assigned_names([loop.target])):
        raise MayMatter(loop.target)
    run = AbsentId(subject, hits, subject.live_after(loop.body[-1]))
    run.variables[ast.unparse(loop.target)] = ID
    run.prove(loop.body)
    changes = accept_integer_id(subject, loop, hits.is_column)
    count, checks = _all_ids(subject, loop, hits, run)
    is_read_at_once = ast.unparse(loop.body[0]) == "{0} = {0}[0]".format(ast.unparse(loop.target))
    flattened = expression("{found}[:, 0]", found=_without_full_slice(loop.iter))
    found = flattened if hits.is_column and not is_read_at_once else loop.iter
    if hits.is_column and not subject.value(loop.iter).only(ARRAYS):
        raise MayMatter(loop.iter)
    items = expression("range({count}) if {tracing} else {found}", count=count, tracing=subject.tracing, found=found)
    checked = [InsertBefore(loop, if_chain([(subject.tracing, checks)]))] if checks else []
    return [*checked, Replace(loop.iter, items), *changes]


def _without_full_slice(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Subscript) and ast.unparse(node.slice) == ":" else node


def _all_ids(subject: Subject, loop: ast.For, hits: Hits, run: AbsentId) -> tuple[Any, list[Any]]:
    """Return the number of ids that there can be, and the checks of what the text does not show."""
    if hits.mask is None:
        return _ids_of_container(subject, loop, hits, run)
    checks = []
    if rank_of(subject, hits.mask) != hits.rank:
        checks.append(statements("assert {counts}.dim() == 1", counts=_require_unchanged(subject, hits.counts, loop)))
    if hits.classes is not None:
        return _require_unchanged(subject, hits.classes, loop), checks
    mask = _require_unchanged(subject, hits.mask, loop)
    if not is_nonnegative(subject, mask):
        check = 'torch._assert_async(({mask} >= 0).all(), "the mask has a negative entry")'
        checks.append(statements(check, mask=mask))
    size = "{mask}.shape[{axis}]" if hits.axis else "len({mask})"
    return expression(size, mask=mask, axis=literal(hits.axis)), checks


def _require_unchanged(subject: Subject, node: Any, loop: ast.For) -> ast.expr:
    """Return `node`, or raise `MayMatter` if it cannot be evaluated again at the head of the loop."""
    if not is_pure(subject, [node]) or not is_same(subject, node, node, until=loop):
        raise MayMatter(node)
    return node


def _ids_of_container(subject: Subject, loop: ast.For, hits: Hits, run: AbsentId) -> tuple[Any, list[Any]]:
    """Return the length of the list of layers that the ids index, and a check of their range.

    Any id that `unique` finds must index the layers. One that the loop skips or shifts need not, and is refused.
    """
    lookups = [
        node.value
        for node in in_scope(loop.body)
        if isinstance(node, ast.Subscript) and index_parts(node)[0] in run.ids and is_layer_list(subject, node.value)
    ]
    has_jump = any(
        isinstance(node, ast.If) and run.ids & set(ast.walk(node.test)) - run.selecting for node in in_scope(loop.body)
    )
    if not lookups or has_jump:
        raise MayMatter(loop.iter)
    count = expression("len({layers})", layers=_require_unchanged(subject, lookups[0], loop))
    check = 'torch._assert_async((({ids} >= 0) & ({ids} < {count})).all(), "an id is out of range")'
    return count, [statements(check, ids=_require_unchanged(subject, hits.ids, loop), count=count)]
