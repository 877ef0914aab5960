from __future__ import annotations

import ast
import re

from rewriter.analysis import contracts
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_OPERATOR = """
@torch.library.custom_op("example::grouped_mm", mutates_args=())
def grouped_mm(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return torch.cat([run @ matrix for run, matrix in zip(rows.tensor_split(offs[:-1]), weights)])
"""
_INIT = "self.experts, self.ends = torch.randn(2, 4, 4), torch.tensor([1, 3])"


@rule(
    Stage.WORKAROUND,
    ("onnx",),
    fixes=[
        Example("return x + torch.ops.example.grouped_mm(x.detach(), self.experts, offs=self.ends)", _INIT, _OPERATOR)
    ],
    leaves=[Example("return torch.ops.aten.mm(x, self.experts[0])", _INIT)],
)
def grouped_product(subject: Subject) -> Outcomes:
    """A custom operator in the place of `grouped_mm`, which ONNX cannot convert, becomes a product for each group."""
    for node in subject.find(ast.Call, guarded=True):
        has_form = len(node.args) == 2 and [keyword.arg for keyword in node.keywords] == ["offs"]
        if has_form and re.fullmatch(contracts.GROUPED_OPERATORS, ast.unparse(node.func)):
            change = Replace(node.func, call("{rt}.grouped_product", node.func))
            yield Edit(node, "ONNX has no form of this custom operator.", [change])
