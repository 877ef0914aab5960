"""Tensors whose shapes depend on values."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import is_proxy
from rewriter.analysis.facts import CallSite
from rewriter.analysis.host_reads import (
    first_input,
    has_value_bounds,
    index_parts,
    is_emulator_call,
    is_from_values,
    makes_ragged,
    may_be_mask,
    size_arguments,
)
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind, Mark, storage_of
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.sharing import must_be_view
from rewriter.transforms.emulated.sites import PADDED_NOTE, candidates, excerpt, operated_on, wrap
from rewriter.transforms.emulated.windows import as_bounds

_SPLIT = "y = x.abs()\nparts = y.tensor_split((x[0] > -9).cumsum(0)[:2])\n{}\nreturn parts[0].sum()"
_REAL_SIZE_NOTE = (
    "Under fullgraph and export it keeps its real size. Under plain torch.compile and JAX it is padded to the "
    "largest size that it can have, which does more work."
)


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example("positive = x[x > 0]\nreturn x - positive.sum() / (positive.numel() + 1)"),
        Example(
            "out = x.clone()\nrows = x[:, 0] > 0\nout[rows] = self.dense(x[rows])\nreturn out",
            init="self.dense = nn.Linear(4, 4)",
        ),
        Example("longest = (x > 0).sum(-1).max().clamp(min=1)\nreturn x[:, :longest].softmax(-1).amax(-1)"),
    ],
    refuses=[Example(_SPLIT.format("y += 1")), Example(_SPLIT.format("if x.sum() > 0:\n    y += 1"))],
    leaves=[
        Example("out = x.clone()\nout[x > 0] = 0.0\nreturn out"),
        Example("return x[x.argsort(0)[:, 0]][:, : x.shape[1] // 2]"),
    ],
)
def data_shape(subject: Subject) -> Outcomes:
    """A tensor whose size depends on values is padded to a static capacity while tracing.

    Boolean masks, `nonzero`, `unique`, `masked_select`, `bincount`, `repeat_interleave`, `split` by counts and slices
    with bounds from tensors all give one. While tracing, it is held at the largest size that it can have, beside its
    real size. Reductions, softmax, products and scatters leave the padding out, so the numbers are the original's.
    An operation with no such form gets the real size under fullgraph and export, and a formula under JAX.
    """
    for node in candidates(subject, ast.Call, ast.Subscript):
        if isinstance(node, ast.Subscript):
            yield from _subscript(subject, node)
        elif _squeezes_unbacked_size(site := subject.facts.calls[node]):
            yield from wrap(node, operated_on(subject, node), "")
        elif makes_ragged(site) or any(map(is_from_values, size_arguments(site))):
            if _base_changes_later(subject, node):
                reason = f"Tensor values decide which part {excerpt(node)} is, and its base is then changed in place."
                yield Refusal(node, reason, "Take the part after the change, or change a copy.")
                continue
            is_source = not any(value.holds(Kind.HOST) for value in size_arguments(site))
            reason = f"Tensor values decide the shape of {excerpt(node)}." if is_source else ""
            keeps_size = site.operation in ("where", "nonzero") and _dispatches(subject, node)
            helper, note = ("keep_real_size", _REAL_SIZE_NOTE) if keeps_size else ("emulate", PADDED_NOTE)
            for edit in wrap(node, operated_on(subject, node), reason, helper, note):
                hints = as_bounds(subject, *node.args[:2]) if site.operation == "arange" and node.args[1:] else []
                yield dataclasses.replace(edit, changes=[*edit.changes, *hints])


def _squeezes_unbacked_size(site: CallSite) -> bool:
    tensor = first_input(site)
    is_unbacked = tensor.may_be(Kind.RAGGED) and Mark.FOUND not in tensor.marks
    return site.operation == "squeeze" and is_unbacked and [v.constants for v in site.inputs[1:]] == [{0}]


def _base_changes_later(subject: Subject, node: ast.Call) -> bool:
    """Return whether a view is still used after its base has changed. The emulator holds a copy, which would not."""
    statement, shared = subject.statement_of(node), storage_of(subject.value(node))
    if not shared or not isinstance(statement, ast.Assign):
        return False
    scope = subject.scope_of(node)
    return any(
        scope in subject.ancestors(target)
        and target.lineno > statement.lineno
        and subject.value(target).only(Kind.TENSOR | Kind.INPUT)
        and shared & subject.value(target).storage
        and subject.live_after(_statement_in(subject, scope, target)).intersection(assigned_names([statement]))
        for target in subject.effects(scope.body).mutated
    )


def _statement_in(subject: Subject, scope: ast.FunctionDef, node: ast.AST) -> ast.stmt:
    """Return the statement of `scope` itself that holds `node`, which a lowered branch has moved into a function."""
    statements = [outer for outer in subject.ancestors(node) if isinstance(outer, ast.stmt)]
    return next(outer for outer in statements if subject.scope_of(outer) is scope)


def _subscript(subject: Subject, node: ast.Subscript) -> Outcomes:
    facts, parts = subject.facts, index_parts(node)
    container = subject.value(node.value)
    if not container.may_be(ARRAYS | UNSURE) or isinstance(node.ctx, ast.Del) or is_emulator_call(node.value):
        return
    has_mask = any(may_be_mask(part, facts) for part in parts)
    has_bounds = any(has_value_bounds(part, facts) for part in parts)
    if not has_mask and not has_bounds or container.may_be(Kind.CONTAINER) and not container.may_be(ARRAYS):
        return
    if isinstance(node.ctx, ast.Store) and isinstance(subject.parent(node), ast.Assign):
        if len(parts) == 1 and has_mask and not is_proxy(container) and not is_proxy(subject.value(parts[0])):
            if not subject.value(node).holds(DATA | UNSURE):
                return  # Every tracer takes this as a masked fill.
    reason = f"Tensor values decide which part {excerpt(node)} is."
    if must_be_view(subject, node):
        note = "It is changed in place, so it keeps its real size."
        yield from wrap(node, node.value, reason, "index_as_view", note)
    elif has_mask and not has_bounds and _dispatches(subject, node):
        yield from wrap(node, node.value, reason, "keep_real_size", _REAL_SIZE_NOTE)
    else:
        slices = [part for part in parts if isinstance(part, ast.Slice)]
        hints = [hint for part in slices for hint in as_bounds(subject, part.lower, part.upper)]
        note = PADDED_NOTE if isinstance(node.ctx, ast.Load) else ""
        yield Edit(node, reason, [Replace(node.value, call("{rt}.emulate", node.value)), *hints], note)


def _dispatches(subject: Subject, node: ast.AST) -> bool:
    """Return whether a loop sends this selection through layers, and is done with it within the iteration.

    Padding would multiply the work by the number of iterations. Real sizes are safe here, as none outlives its branch.
    """
    loop = next((outer for outer in subject.ancestors(node) if isinstance(outer, (ast.For, ast.While))), None)
    if not isinstance(loop, ast.For) or node in ast.walk(loop.iter):
        return False
    inside = [inner for statement in loop.body for inner in ast.walk(statement)]
    calls = [subject.facts.calls[inner] for inner in inside if inner in subject.facts.calls]  # type: ignore[index]
    needs_capacity = contracts.CONTAINER_WRITES | contracts.NUMBER_BUILTINS - {"int"} | {"tolist", "numpy", "appended"}
    if any(
        site.operation in needs_capacity
        and (site.name.startswith("builtins.") or site.operation not in contracts.CHEAP_AND_SAFE)
        for site in calls
    ):
        return False
    if any(isinstance(inner, (ast.For, ast.While, ast.comprehension, ast.Break, ast.Return)) for inner in inside):
        return False
    for statement in (loop, *(inner for inner in inside if isinstance(inner, ast.If))):
        after = subject.facts.after.get(statement, {})
        leaving = subject.live_after(statement).intersection(assigned_names([statement]), after)
        if any(after[name].holds(Kind.RAGGED) for name in leaving):
            return False
    if any(isinstance(inner, ast.MatMult) for inner in inside):
        return True
    may_be_layers = [site for site in calls if site.receiver is None or subject.value(site.node.func).references]
    has_product = any(site.operation in ("linear", "matmul", "mm") for site in calls)
    return has_product or any(not site.name for site in may_be_layers)
