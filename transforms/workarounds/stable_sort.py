from __future__ import annotations

import ast

from rewriter.analysis.host_reads import is_of_tensor
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import without_keyword
from rewriter.transforms.traced_forms import IN_ONNX


@rule(
    Stage.WORKAROUND,
    ("onnx",),
    fixes=[Example("return x.gather(1, (x > 0).long().argsort(dim=1, stable=True))", target="onnx")],
    leaves=[Example("return x.sort(dim=1).values", target="onnx")],
)
def stable_sort(subject: Subject) -> Outcomes:
    """For ONNX, a sort leaves out `stable`, which the exporter cannot convert. ONNX's sort is always stable."""
    for node in subject.find(ast.Call, under="onnx"):
        site = subject.facts.calls.get(node)
        if site is None or site.operation not in ("sort", "argsort") or not is_of_tensor(site) or site.open_ended:
            continue
        if "stable" in site.keywords:
            unstable = without_keyword(node, "stable")
            code = expression("{unstable} if {guard} else {node}", unstable=unstable, guard=IN_ONNX, node=node)
            yield Edit(node, "The ONNX exporter cannot convert a stable sort.", [Replace(node, code)])
