from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from rewriter.engine.code import Moved, call, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.shapes.both_sides import Branch, branches_in, lowered
from rewriter.transforms.shapes.longest_length import from_longest, with_rescaling
from rewriter.transforms.shapes.plain_tables import plain_tables
from rewriter.transforms.shapes.sizes import Sizes
from rewriter.transforms.shapes.tables import grows_table, why_state

REASON = "A table is rebuilt when the length outgrows it, which pins an export to one side of that test."
NOTE = "An export with a dynamic length builds the table in each call."
ADVICE = "Build it once for the longest input, or export with a static length."
TABLE = 'self.register_buffer("ramp", torch.arange(2.0), persistent=False)'
GROWS = "n = x.shape[1]\nif n > self.ramp.shape[0]:\n    self.ramp = {}\nreturn x + self.ramp[:n]"


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[
        Example(GROWS.format("torch.arange(n, device=x.device).float()"), TABLE, target="export"),
        Example(GROWS.format("torch.arange(2 * n, device=x.device).float()"), TABLE),
        Example(GROWS.format("torch.arange(n, device=x.device) / n"), TABLE),
    ],
    leaves=[Example("if x.shape[1] > 8:\n    raise ValueError('too long')\nreturn x + self.ramp[0]", TABLE)],
    refuses=[Example(GROWS.format("torch.arange(n, device=x.device) / self.ramp.max()"), TABLE)],
)
def growing_table(subject: Subject) -> Outcomes:
    """A table that is rebuilt when the input outgrows it exports for every length.

    A torch.export or ONNX export in which the length is dynamic builds the table in each call: in plain PyTorch where
    it gets one row for each position, else through `rt.by_size`. That is exact for a cache, whose rows do not depend
    on how many there are. A table whose values follow from the longest length so far, as with dynamic NTK scaling, is
    built for that length, which an integer buffer keeps. Any other table is refused.
    """
    if not (own := subject.receiver_name(subject.node)):
        return
    for branch in filter(grows_table, branches_in(subject.program, Sizes(subject.facts))):
        owners = {ast.unparse(store.owner) for store in branch.effects.stores}
        owners |= {owner for written in branch.effects.called_stores.values() for owner, _ in written}
        if owners != {own} or any("*" in name for name in branch.names):
            continue
        if (joined := with_rescaling(subject, branch)) is not None and (edit := from_longest(subject, joined)):
            yield edit
            continue
        if reason := why_state(subject.program, branch):
            if (edit := from_longest(subject, branch)) is not None:
                yield edit
                continue
            yield Refusal(branch.node, f"The table {reason}, so an export holds for one length only.", ADVICE)
            continue
        capacities = dict(_capacities(branch))
        if isinstance(branch.node, ast.While) and len(capacities) != 1:
            continue
        if changes := lowered(subject, branch, capacities):
            plain = plain_tables(subject, branch)
            yield Edit(branch.node, REASON, [plain] if plain else changes, NOTE)


def _capacities(branch: Branch) -> Iterator[tuple[ast.AST, Any]]:
    """Yield each step that rounds a capacity up and would pin the length, with a form that fits a cache tightly."""
    for node in branch.own_nodes:
        if isinstance(node, ast.While) and len(node.body) == 1 and (ends := _short_and_needed(node.test)):
            short, needed = ends
            match node.body[0]:
                case ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
                    if ast.unparse(target) == short:
                        template = "{short} = {rt}.initial_capacity({short}, {needed})\n{loop}"
                        yield node, statements(template, short=short, needed=needed, loop=Moved([node], {}))
        elif (length := _rounded_to_power(node)) is not None:
            yield node, _capacity_for(length, node)
        elif isinstance(branch.node, ast.While) and (ends := _short_and_needed(branch.node.test)):
            short, needed = ends
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                if short in (ast.unparse(node.left), ast.unparse(node.right)):
                    yield node, _capacity_for(needed, node)


def _capacity_for(needed: ast.expr, capacity: Any) -> Any:
    return call("{rt}.capacity_for", needed, expression("lambda: {capacity}", capacity=Moved(capacity, {})))


def _short_and_needed(test: ast.expr) -> tuple[str, ast.expr] | None:
    """Return the source of `short`, and `needed`, for `short < needed`."""
    match test:
        case ast.Compare(short, [ast.Lt()], [needed]) | ast.Compare(needed, [ast.Gt()], [short]):
            return ast.unparse(short), needed
    return None


def _rounded_to_power(node: ast.AST) -> ast.expr | None:
    """Return `n` for `2 ** math.ceil(math.log2(n))` and `1 << (n - 1).bit_length()`."""
    match node:
        case ast.BinOp(ast.Constant(2), ast.Pow(), exponent) | ast.BinOp(ast.Constant(1), ast.LShift(), exponent):
            pass
        case _:
            return None
    match exponent:
        case ast.Call(func=ast.Name(id="int"), args=[exponent]):
            pass
    match exponent:
        case ast.Call(func=ast.Attribute(attr="ceil"), args=[ast.Call(func=ast.Attribute(attr="log2"), args=[n])]):
            return n
        case ast.Call(ast.Attribute(ast.BinOp(n, ast.Sub(), ast.Constant(1)) | n, "bit_length")):
            return n
    return None
