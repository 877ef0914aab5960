from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.program import Program
from rewriter.analysis.references import Nested
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.shapes.both_sides import branches_in
from rewriter.transforms.shapes.length_tests import is_length_branch
from rewriter.transforms.shapes.longest_length import limits_of
from rewriter.transforms.shapes.sizes import NEEDS_HELPERS, Sizes, bounds_of, reached
from rewriter.transforms.shapes.tables import grows_table, why_state

_READ_SIZES = ("builtins.int", "builtins.float", "builtins.len", "builtins.divmod", "math.sqrt", "math.isqrt")


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
    fixes=[
        Example("n = x.shape[1]\ny = F.pad(x, (0, -n % 3)).view(3, -1, 3).softmax(2)\nreturn y.flatten(1)[:, :n]"),
        Example("n = min(x.shape[1], 3)\nreturn x[:, :n] + 1"),
    ],
    leaves=[Example("return x + self.table[: x.shape[1]]", "self.table = nn.Parameter(torch.randn(8))")],
)
def length_slice(subject: Subject) -> Outcomes:
    """Where a length is padded to a window, cut to a limit or served by a growing table, slices no longer pin it.

    torch.export guards on whether a slice takes everything, on whether a piece of padding has no row or one, and on
    the value that `int`, `len` or `divmod` return. `rt.any_length` gives back its argument, except in an export with a
    dynamic length, where it runs the operation without those guards.
    """
    sizes = Sizes(subject.facts)
    if not _adapts_length(subject.program, subject.facts):
        return
    mutated, in_arms = subject.effects(subject.node.body).mutated, _in_arms(subject)
    for node in subject.find(ast.Subscript, ast.Call, guarded=True):
        target = node.value if isinstance(node, ast.Subscript) else node.func
        if subject.helper(target) or set(EXPORTERS) <= subject.facts.excluded[node]:
            continue
        if isinstance(node, ast.Call) and _reads_size(subject.facts.external(target), node):
            pins = bool(sizes.sources(node))
        elif node in in_arms or any(sizes.shares(node, changed) for changed in mutated):
            pins = False
        else:
            pins = _slices_by_length(sizes, node) or _is_padding(sizes, node) or sizes.operation(node) == "chunk"
        reason = "This pins an export to lengths like the example's."
        if pins and subject.options.plain:
            yield Refusal(node, reason, NEEDS_HELPERS)
        elif pins:
            yield Edit(node, reason, [Replace(target, call("{rt}.any_length", target))])


def _reads_size(name: str, node: ast.Call) -> bool:
    """Return whether the call would pin a size. Export itself handles `min` and `max` of two sizes."""
    is_long = name in ("builtins.min", "builtins.max") and len(node.args) > 2 and not node.keywords
    return is_long or name in _READ_SIZES


def _in_arms(subject: Subject) -> set[ast.AST]:
    """Return the code in the arms of `rt.by_size`, which avoids these guards by itself."""
    arms = [arm for node in subject.find(ast.Call) if subject.helper(node) == "by_size" for arm in node.args[1:3]]
    functions = [r.node for arm in arms for r in subject.value(arm).references if isinstance(r, Nested)]
    return set(reached(subject.facts, functions))


def _slices_by_length(sizes: Sizes, node: ast.Subscript | ast.Call) -> bool:
    if isinstance(node, ast.Subscript) and _takes_last_rows(sizes, node):
        return True
    if not sizes.slices(node):
        return False
    ends = bounds_of(node) if isinstance(node, ast.Subscript) else node.args
    return bool(sizes.sources(*ends))


def _takes_last_rows(sizes: Sizes, node: ast.Subscript) -> bool:
    """Return whether it is like `x[:, -n:]` for more than one row, on a tensor that is computed from the inputs."""
    starts = [
        part.lower for part in index_parts(node) if isinstance(part, ast.Slice) and part.lower and not part.upper
    ]
    is_from_end = any(isinstance(start, ast.UnaryOp) and ast.unparse(start) != "-1" for start in starts)
    value = sizes.facts.value(node.value)
    return is_from_end and isinstance(node.ctx, ast.Load) and value.fed and value.only(Kind.TENSOR | Kind.INPUT)


def _is_padding(sizes: Sizes, node: ast.AST) -> bool:
    """Return whether `node` makes a piece of padding, or joins one on."""
    if sizes.operation(node) in contracts.FILLERS:
        return sizes.resizes(node)
    if sizes.operation(node) not in contracts.JOINERS:
        return False
    pieces = [*ast.walk(node)]
    pieces += [value for piece in pieces for value in sizes.assigned_to(piece)]
    return any(sizes.operation(piece) in contracts.FILLERS and sizes.resizes(piece) for piece in pieces)


def _adapts_length(program: Program, facts: Facts, depth: int = 2) -> bool:
    """Return whether the function, or a helper close below it, pads to a window, cuts or grows a table."""
    key = ("adapts length", facts.function)
    if key not in program.memo:
        program.memo[key] = _does_so_itself(program, Sizes(facts))
    units = {unit for node in facts.callees for _, unit in callee_units(program, facts, node)} if depth else ()
    # A submodule that pads inside gives back what it was given. One that returns a table may leave the cutting to us.
    helpers = [u.facts for u in units if u.facts and (u.source.node.name != "forward" or not u.result.is_fed())]
    return program.memo[key] or any(_adapts_length(program, helper, depth - 1) for helper in helpers)


def _does_so_itself(program: Program, sizes: Sizes) -> bool:
    for node, site in sizes.facts.calls.items():
        if site.name in (f"{contracts.RUNTIME}.by_size", f"{contracts.RUNTIME}.build_for_longest"):
            return True
        if sizes.resizes(node) and any(map(sizes.rounds, (*node.args, *(k.value for k in node.keywords)))):
            return True
        if sizes.is_clipped(node) and node in sizes.amounts():
            return True
    return any(
        is_length_branch(branch) or (grows_table(branch) and (not why_state(program, branch) or limits_of(branch)))
        for branch in branches_in(program, sizes)
    )
