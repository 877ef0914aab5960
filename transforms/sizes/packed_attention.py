from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.syntax import is_name
from rewriter.engine.code import Change, Moved, Replace, chained, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.attention_calls import Piecewise, piecewise_attention
from rewriter.transforms.sizes.origins import integer, operation_of, origin
from rewriter.transforms.traced_forms import if_chain, with_real_sizes

_SPLIT = (
    "q, lengths = x[None, None], torch.unique_consecutive(x[:, 0] > 0, return_counts=True)[1]\n"
    "splits = [part.split(lengths.tolist(), dim=2) for part in (q, q, q)]\n"
)
_JOIN = " for q, k, v in zip(*splits)]\nreturn torch.cat(pieces, dim=2)"
_MASK = """\
torch._assert_async({lengths}.sum() == {query}.shape[2], "the pieces do not fit")
{piece} = (torch.arange({query}.shape[2], device={lengths}.device)[:, None] >= {lengths}.cumsum(0)).sum(1)
{mask} = torch.where({piece}[:, None] == {piece}, 0.0, -torch.inf).to({query})[None, None]
{splits} = [[{part}] for {part} in {tensors}]"""
NOTE = "A traced model attends over all the pieces at once, so its mask grows with the square of their total length."


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    instead_of=("boundless-loop",),
    needs_torch=(2, 10),
    fixes=[Example(_SPLIT + "pieces = [F.scaled_dot_product_attention(q, k, v)" + _JOIN)],
    leaves=[
        Example(_SPLIT + "pieces = [F.scaled_dot_product_attention(q, k, v, is_causal=True)" + _JOIN),
        Example(_SPLIT + "pieces = [F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)" + _JOIN),
        Example(_SPLIT + "pieces = [F.scaled_dot_product_attention(q, k, v).cumsum(2)" + _JOIN),
    ],
)
def packed_attention(subject: Subject) -> Outcomes:
    """Trace a loop of attention calls over the pieces of a packed sequence as one call with a block-diagonal mask.

    It applies where tensor values decide the lengths of the pieces, as with the frames of a vision encoder,
    and the results are concatenated. With dropout or another mask, the loop stays. Under `--plain` it is asserted
    while tracing that there are none, and no attention weights to hand on.
    """
    for loop in subject.find(ast.For, ast.ListComp):
        attention = piecewise_attention(subject, loop)
        if attention is None or (attention.weights and not subject.options.plain):
            continue
        if changes := _as_one_piece(subject, loop, attention):
            split = subject.statement_of(origin(subject, attention.splits))
            yield Edit(split, "Tensor values decide the pieces to attend over.", changes, NOTE)


def _as_one_piece(subject: Subject, loop: ast.For | ast.ListComp, attention: Piecewise) -> list[Change]:
    """Return the changes by which a tracer splits into a single piece, and masks attention between the real ones."""
    splits = origin(subject, attention.splits)
    statement, users = subject.parent(splits), [n for n in subject.find(ast.Name) if n.id == attention.splits.id]
    match splits:
        case ast.ListComp(cut, [ast.comprehension(ast.Name() as part, ast.Tuple([ast.Name(), _, _]) as tensors, [])]):
            lengths = _lengths(subject, cut, part)
        case _:
            return []
    block, user = subject.draft.block_of(statement), subject.statement_of(loop)
    if lengths is None or len(users) != 2 or user not in block or not isinstance(statement, ast.Assign):
        return []
    given = attention.mask.value if attention.mask else expression("None")
    between = block[block.index(statement) + 1 : block.index(user)]
    if not all(map(_assigns_empty_lists, between)):
        return []
    mask = subject.fresh("piece_mask")
    parts: dict[str, Any] = {"splits": attention.splits.id, "piece": subject.fresh("piece_ids"), "part": part.id}
    traced = statements(_MASK, mask=mask, lengths=lengths, query=tensors.elts[0], tensors=tensors, **parts)
    eager = [statements("{mask} = {given}", mask=mask, given=given), Moved([statement], {}, with_comments=False)]
    inputs = [node for node in (*ast.walk(lengths), *tensors.elts) if isinstance(node, ast.Name)]
    guard, first = with_real_sizes(subject, inputs)
    if subject.options.plain:
        first = [statements("assert {test}", test=test) for test in attention.conditions]
    else:
        guard = chained(" and ", [guard, *attention.conditions])
    chosen = if_chain([(guard, [*first, traced]), (None, eager)])
    return [Replace(statement, chosen), *attention.with_mask(subject, mask)]


def _assigns_empty_lists(node: ast.stmt) -> bool:
    literals = (ast.List, ast.Tuple, ast.Load)
    return isinstance(node, ast.Assign) and all(isinstance(part, literals) for part in ast.walk(node.value))


def _lengths(subject: Subject, cut: ast.expr, part: ast.Name) -> ast.expr | None:
    """Return the tensor `lengths` in `part.split(lengths.tolist(), dim=2)`."""
    operation, arguments = operation_of(subject, cut)
    if operation != "split" or len(arguments) != 3 or not is_name(arguments[0], part.id):
        return None
    listing, lengths = operation_of(subject, arguments[1])
    return lengths[0] if listing == "tolist" and integer(arguments[2]) == 2 else None
