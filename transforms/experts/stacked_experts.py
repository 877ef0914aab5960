from __future__ import annotations

import ast
import contextlib
import dataclasses
from typing import Any

from rewriter.analysis.construction import can_set_up
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import attribute_of, is_name
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Moved, Replace, call, chained, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.experts.all_rows import AllRows, NotRowWise, Role
from rewriter.transforms.experts.hits import Hits, hits_of
from rewriter.transforms.sizes.obstacles import UNBACKED
from rewriter.transforms.sizes.origins import integer, is_same, operation_of
from rewriter.transforms.traced_forms import if_chain

REASON = "The graph would hold the code of every expert."
NOTE = (
    "Without gradients, torch.compile stacks the weights of experts that are alike. The parameters share that memory."
)
_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_BY_MASK = """
weights, chosen = x.softmax(-1).topk(2)
mask, out = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(x)
for index in range(4):
    slot, rows = torch.where(mask[index])
    out.index_add_(0, rows, self.experts[index]({}) * weights[rows, slot, None])
return out
"""


@dataclasses.dataclass
class _Head:
    """What a loop runs over."""

    roles: dict[str, Role]
    experts: ast.expr | None = None
    limit: Any = None
    """The number of iterations, where it is not that of the experts."""
    counts: ast.expr | None = None
    """The tensor with the number of rows for each expert."""
    hits: Hits | None = None


@rule(
    Stage.GUARD,
    (),
    fixes=[Example(_BY_MASK.format("x[rows]"), _EXPERTS, target="compile")],
    leaves=[Example(_BY_MASK.format("x[rows].cumsum(0)"), _EXPERTS, target="compile")],
)
def stacked_experts(subject: Subject) -> Outcomes:
    """Run all experts in one pass with stacked weights under `torch.compile`, in place of a loop over them.

    The graph then has one expert's code, and static shapes. It covers dispatch by a one-hot mask, by comparing ids,
    and by sorting. The loop stays for eager mode, other tracers, gradients, and experts that are not alike.
    """
    if "compile" not in subject.options.tracers or subject.options.plain:
        return
    for loop in subject.find(ast.For):
        tests = [outer.test for outer in subject.ancestors(loop) if isinstance(outer, ast.If)]
        is_fallback = any(subject.helper(part) == "can_stack" for test in tests for part in ast.walk(test))
        if not loop.orelse and not is_fallback:
            with contextlib.suppress(NotRowWise):
                change, experts = _stacked(subject, loop, _head_of(subject, loop))
                setup = statements("{rt}.allow_stacking({experts})", experts=experts)
                yield Edit(loop, REASON, [change], NOTE, [setup])


def _head_of(subject: Subject, loop: ast.For) -> _Head:
    operation, arguments = operation_of(subject, loop.iter)
    lists = [argument for argument in arguments if torch_layers(subject.value(argument)) == {"ModuleList"}]
    match loop.target, operation, arguments:
        case ast.Name(index), "range", [limit] if subject.traits.is_static(limit):
            return _Head({index: Role.ID}, limit=limit)
        case ast.Tuple([ast.Name(index), ast.Name(expert)]), "enumerate", [experts] if lists:
            return _Head({index: Role.ID, expert: Role.EXPERT}, experts)
        case ast.Tuple([ast.Name(index), ast.Name(count)]), "enumerate", [counts]:
            roles = {index: Role.ID, count: Role.COUNT, **_running_start(subject, loop)}
            return _Head(roles, counts=_counts_tensor(subject, counts))
        case ast.Tuple([ast.Name(expert), ast.Name(count)]), "zip", [experts, counts] if lists == [experts]:
            roles = {expert: Role.EXPERT, count: Role.COUNT, **_running_start(subject, loop)}
            return _Head(roles, experts, counts=_counts_tensor(subject, counts))
        case ast.Name(index), _, _ if (hits := hits_of(subject, loop.iter)) is not None:
            return _Head({index: Role.COLUMN if hits.is_column else Role.ID}, hits=hits)
    raise NotRowWise


def _running_start(subject: Subject, loop: ast.For) -> dict[str, Role]:
    """Return the role of each variable that is 0 before the loop, and that the loop advances."""
    names = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    block = subject.draft.block_of(loop)
    starts = [name for name in names if name.id in assigned_names(loop.body) and name.id in subject.facts.before[loop]]
    earlier = {node for statement in block[: block.index(loop)] for node in ast.walk(statement)}
    sources = {n.id: [s for s in subject.traits.definitions(n) if s is None or s in earlier] for n in starts[::-1]}
    return {name: Role.START for name, given in sources.items() if given and given[0] and integer(given[0]) == 0}


def _counts_tensor(subject: Subject, counts: ast.expr) -> ast.expr:
    """Return the tensor from which the counts are read into Python."""
    while not subject.value(counts).only(ARRAYS) or operation_of(subject, counts)[0] == "cpu":
        source = subject.traits.definitions(counts) if isinstance(counts, ast.Name) else []
        operation, arguments = operation_of(subject, counts)
        if operation not in ("cpu", "numpy", "tolist") and not (len(source) == 1 and source[0]):
            raise NotRowWise
        counts = arguments[0] if arguments else source[0]  # type: ignore[assignment]
    return counts


def _stacked(subject: Subject, loop: ast.For, head: _Head) -> tuple[Replace, str]:
    """Return the change, and the list of experts."""
    rows = AllRows(subject, loop, head.roles, head.experts)
    body = rows.block(loop.body)
    _require_independent(subject, loop, rows)
    is_own = isinstance(rows.experts, ast.Attribute) and is_name(rows.experts.value, "self")
    if not is_own or not can_set_up(subject.program, subject.unit):
        raise NotRowWise
    experts = f"self.{attribute_of(rows.experts)}"
    count, found = _ids(subject, head, rows)
    tests = [call("{rt}.can_stack", rows.experts, count)]
    if head.limit is not None and ast.unparse(head.limit) != f"len({experts})":
        tests.append(expression("{limit} == len({experts})", limit=head.limit, experts=rows.experts))
    if rows.offset:
        tests.append(expression("{offset} == 0", offset=rows.offset))
    found += [
        statements("{name} = {rt}.stacked({experts}, {ids})", name=name, experts=rows.experts, ids=rows.ids)
        for name, role in head.roles.items()
        if role is Role.EXPERT
    ]
    span, kept, moved = _split_off_value_reads(subject, loop, head, rows)
    fallback = [*moved, Moved([loop], {}, with_comments=len(span) > 1)]
    both = if_chain([(chained(" and ", tests), [*found, *body]), (None, fallback)])
    return Replace(span, [*kept, both]), experts


def _require_independent(subject: Subject, loop: ast.For, rows: AllRows) -> None:
    """Raise unless no iteration sees what another has left, and the code after the loop only what they stored."""
    effects, ends = subject.effects(loop.body), [name for name, role in rows.roles.items() if role is Role.END]
    if rows.experts is None or not rows.targets or effects.stores or effects.called_stores or effects.obstacles:
        raise NotRowWise
    if subject.live_after(loop).intersection(assigned_names([loop])) or Role.START in rows.roles.values():
        raise NotRowWise
    if rows.sorted_rows is not None and not ends:
        raise NotRowWise
    written = {token for target in rows.targets for token in subject.value(target).storage}
    names = set(map(ast.unparse, rows.targets))
    for node in (part for whole in rows.fixed for part in ast.walk(whole) if isinstance(part, ast.expr)):
        is_about_values = attribute_of(subject.parent(node)) not in ("dtype", "device", "shape")
        if is_about_values and (ast.unparse(node) in names or written & subject.value(node).storage):
            raise NotRowWise


def _ids(subject: Subject, head: _Head, rows: AllRows) -> tuple[Any, list[Any]]:
    """Return the number of experts that the loop serves, and the statements that find each row's expert."""
    parts: dict[str, Any] = {"ids": rows.ids, "experts": rows.experts}
    hits = head.hits
    if rows.sorted_rows is not None and head.counts is not None and not (rows.one_hot or rows.compared):
        found = "{ids} = torch.repeat_interleave({counts}.long(), output_size=len({rows}))"
        parts |= {"counts": head.counts, "rows": rows.sorted_rows}
        return expression("{counts}.shape[0]", **parts), [statements(found, **parts)]
    if head.counts is not None or rows.sorted_rows is not None:
        raise NotRowWise
    if rows.one_hot is not None:
        mask, axis = rows.one_hot
        if hits and not (hits.mask and is_same(subject, hits.mask, mask) and hits.axis == axis % hits.rank):
            raise NotRowWise
        changed = subject.effects(subject.scope_of(mask).body).mutated
        if any(subject.value(target).storage & subject.value(mask).storage for target in changed):
            raise NotRowWise  # Something writes to the result of `one_hot`, as to drop a token.
        parts |= {"mask": mask, "axis": literal(axis)}
        return expression("{mask}.shape[{axis}]", **parts), [statements("{ids} = {mask}.argmax({axis})", **parts)]
    if rows.compared is None or (hits and not (hits.ids and is_same(subject, hits.ids, rows.compared))):
        raise NotRowWise
    found = "{ids} = {given}.long().clamp(0, len({experts}) - 1)"
    if hits:
        found += '\ntorch._assert_async(({ids} == {given}).all(), "an id is out of range")'
    return expression("len({experts})", **parts), [statements(found, given=rows.compared, **parts)]


def _split_off_value_reads(
    subject: Subject, loop: ast.For, head: _Head, rows: AllRows
) -> tuple[list[ast.stmt], list[Any], list[Any]]:
    """Return the statements to replace, those of them that stay, and those that only the loop needs.

    Those read tensor values, which would break the graph before the stacked form.
    """
    block = subject.draft.block_of(loop)
    earlier, moved = block[: block.index(loop)], list[ast.stmt]()
    needed = set(read_names(rows.fixed)) | subject.live_after(loop)
    wanted = set(read_names([loop.iter]))
    for index in reversed(range(len(earlier))):
        match statement := earlier[index]:
            case ast.Assign([ast.Name(name)], value) if name in wanted - needed:
                if not subject.value(value).holds(UNBACKED):
                    continue
                between = [later for later in earlier[index + 1 :] if later not in moved]
                effects = subject.effects([*between, statement])
                if name in read_names(between) or effects.mutated or effects.draws:
                    break
                if set(assigned_names(between)).intersection([name, *read_names([value])]):
                    break
                moved.insert(0, statement)
                wanted |= set(read_names([value]))
    if head.counts is not None and not _is_available(subject, head.counts, moved, loop):
        raise NotRowWise
    span = earlier[earlier.index(moved[0]) :] if moved else []
    code = {statement: Moved([statement], {}, statement is not span[0]) for statement in span}
    return [*span, loop], [code[s] for s in span if s not in moved], [code[s] for s in moved]


def _is_available(subject: Subject, counts: ast.expr, moved: list[ast.stmt], loop: ast.For) -> bool:
    """Return whether `counts` still gives the same tensor at the loop, and may be evaluated again."""
    statement, block = subject.statement_of(counts), subject.draft.block_of(loop)
    if statement not in block or subject.effects([counts]).draws:
        return False
    between = [later for later in block[block.index(statement) : block.index(loop)] if later not in moved]
    return not set(assigned_names(between)).intersection(read_names([counts])) and not subject.effects(between).mutated
