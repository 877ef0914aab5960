from __future__ import annotations

import ast

from rewriter.analysis.contracts import CHECKS
from rewriter.analysis.values import DATA, UNSURE
from rewriter.engine.code import Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.checks.raises import traced_check


@rule(
    Stage.NORMALISE,
    fixes=[Example("torch._check_tensor_all(x < 100)\nreturn x + 1")],
    leaves=[Example("torch._check(x.shape[0] > 1)\nreturn x + 1")],
)
def torch_check(subject: Subject) -> Outcomes:
    """torch's `_check` functions on tensor values, which break a graph or stop jax, become `torch._assert_async`."""
    for node in subject.find(ast.Call, guarded=True):
        name = subject.facts.external(node.func)
        position = CHECKS.get(name)
        if position is None or position >= len(node.args):
            continue
        if subject.is_torch_only and _traces_as_it_is(name, subject.options.tracers):
            continue
        condition = node.args[position]
        if subject.value(condition).may_be(DATA | UNSURE if "tensor" in name else DATA):
            changes = [traced_check(node, position)]
            if isinstance(condition, ast.Call) and subject.helper(condition) == "materialize":
                changes.append(Replace(condition, condition.args[0]))  # The helper takes a proxy as it is.
            blocks = ("jax",) if name.endswith("async") else None
            if blocks is None or "jax" in subject.options.tracers:
                reason = "The check reads tensor values."
                yield Edit(node, reason, changes, "ONNX and jax drop the check.", blocks=blocks)


def _traces_as_it_is(check: str, tracers: frozenset[str]) -> bool:
    return check != "torch._assert" and not ("tensor_all" in check and "onnx" in tracers)
