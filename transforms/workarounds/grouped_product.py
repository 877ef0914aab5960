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
        Example("return x + torch.ops.example.grouped_mm(x.detach(), self.experts, offs=self.ends)", _INIT, _OPERATOR),
        Example(
            "product = ops.example.grouped_mm.default\nreturn x + product(x.detach(), self.experts, offs=self.ends)",
            _INIT,
            f"from torch import ops\n\n{_OPERATOR}",
        ),
    ],
    leaves=[Example("return torch.ops.aten.mm(x, self.experts[0])", _INIT)],
)
def grouped_product(subject: Subject) -> Outcomes:
    """For ONNX, which cannot convert it, a custom `grouped_mm` operator becomes a matrix product for each group."""
    for node in subject.find(ast.Call, guarded=True):
        site = subject.facts.calls.get(node)
        # Only its keyword shows that the third argument holds the ends of the groups, and not their sizes.
        if site is None or site.open_ended or len(site.args) != 2 or list(site.keywords) != ["offs"]:
            continue
        is_grouped = re.fullmatch(contracts.GROUPED_OPERATORS, site.name.removesuffix(".default"))
        if is_grouped and subject.helper(node.func) != "grouped_product":
            change = Replace(node.func, call("{rt}.grouped_product", node.func))
            yield Edit(node, "ONNX has no form of this custom operator.", [change])
