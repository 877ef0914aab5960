from __future__ import annotations

import ast

from rewriter.analysis.contracts import READERS
from rewriter.analysis.facts import CallSite
from rewriter.analysis.values import ARRAYS
from rewriter.engine.rule import Outcomes, Refusal, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.exits import is_in_loop
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule

STEP = "gradient = jax.grad(lambda w: (w * w).sum())\n"


@jax_rule(
    Stage.REPORT,
    refuses=[JaxExample(STEP + "for _ in range(3):\n    x = jax.device_get(x - gradient(x))\nreturn x")],
    leaves=[JaxExample(STEP + "for _ in range(3):\n    x = x - gradient(x)\nreturn jax.device_get(x)")],
)
def jax_host_transfer(subject: JaxSubject) -> Outcomes:
    """Reports arrays that a training step moves to the host. That blocks no tracer, but stalls every step.

    A training step is a loop that takes gradients, or else a function that does. Trax's `on_cpu` is reported anywhere,
    because what it moves stays on the CPU.
    """
    calls, reach = subject.find(ast.Call, guarded=True), subject.reach
    trains = [call for call in calls if _differentiates(subject, call)]
    steps = {_step_around(subject, call) for call in trains} - {subject.node}
    called = reach.below(reach.callees(call for call in calls if steps.intersection(subject.ancestors(call))))
    for call in calls:
        site, scope = subject.facts.calls.get(call), subject.program.scopes.get(call)
        if site is None or scope in reach.traced or not _transfers(subject, site):
            continue
        is_in_step = scope in called or bool(steps.intersection(subject.ancestors(call)))
        if is_in_step or site.name.startswith(contracts.TRAX):
            where = " in every training step" if is_in_step else ""
            reason = f"`{ast.unparse(call.func)}` moves arrays to the host{where}."
            advice = "Keep weights and state on the device, and fetch results less often."
            yield Refusal(call, reason, advice, blocks=())


def _differentiates(subject: JaxSubject, call: ast.Call) -> bool:
    reach = subject.reach
    inner = reach.calls_in(reach.below(reach.callees([call])))
    return any(transform.differentiates for found in (call, *inner) for transform in reach.transforms_at(found))


def _step_around(subject: JaxSubject, call: ast.Call) -> ast.AST | None:
    """Return the loop around `call`, or its function if it stands in no loop and runs none."""
    outer = next(o for o in subject.ancestors(call) if isinstance(o, (ast.For, ast.While, ast.FunctionDef)))
    inner = subject.reach.calls_in(subject.reach.below(subject.reach.callees([call])))
    on_host = [c for c in inner if is_in_loop(subject, c) and subject.program.scopes[c] not in subject.reach.traced]
    runs_loop = any(_differentiates(subject, found) for found in on_host)
    return None if runs_loop and isinstance(outer, ast.FunctionDef) else outer


def _transfers(subject: JaxSubject, site: CallSite) -> bool:
    if site.name in contracts.TREE_MAPS and site.args:
        return subject.facts.external(site.node.args[0]) in contracts.TRANSFERS | contracts.CONVERSIONS
    if site.name == contracts.PLACEMENT:
        return "cpu" in "".join(map(ast.unparse, [*site.node.args[1:], *site.node.keywords])).lower()
    reads = site.name in contracts.CONVERSIONS or (not site.name and site.operation in READERS)
    return site.name in contracts.TRANSFERS or (reads and any(value.holds(ARRAYS) for value in site.inputs[:1]))
