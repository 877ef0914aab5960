from __future__ import annotations

import ast

from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_SAME = {"amax": "max", "amin": "min"}


@rule(
    Stage.WORKAROUND,
    ("onnx",),
    fixes=[Example("return x / x.abs().amax()")],
    leaves=[Example("return x / x.abs().amax(-1, keepdim=True)")],
)
def full_reduction(subject: Subject) -> Outcomes:
    """`amax()` and `amin()` over all dimensions, which the ONNX exporter lacks, become `max()` and `min()`."""
    for node in subject.find(ast.Call):
        site = subject.facts.calls.get(node)
        if site and site.operation in _SAME and len(site.inputs) == 1 and isinstance(node.func, ast.Attribute):
            if site.name.startswith("torch.") or (not site.name and site.inputs[0].only(ARRAYS | Kind.INPUT)):
                code = expression(f"{{owner}}.{_SAME[site.operation]}", owner=node.func.value)
                reason = f"The ONNX exporter needs a `dim` for `{site.operation}`."
                yield Edit(node, reason, [Replace(node.func, code)])
