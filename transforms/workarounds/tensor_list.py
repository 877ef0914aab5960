from __future__ import annotations

import ast

from rewriter.analysis.contracts import EXPORTING, FROM_LISTS
from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Moved, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.spellings import keywords_of
from rewriter.transforms.traced_forms import in_place_of


@rule(
    Stage.GUARD,
    EXPORTERS,
    attempt="plain",
    fixes=[Example("return x + torch.as_tensor([x.sum(), 1, 2, x.argmax()], dtype=x.dtype)")],
    leaves=[Example("return x + torch.tensor([x.shape[0]], dtype=x.dtype)")],
)
def tensor_list(subject: Subject) -> Outcomes:
    """`torch.tensor` of a list of tensors, with a given dtype, takes the `.item()` of each while exporting.

    torch.export fails on `torch.tensor([t])`, which reads the memory of `t`, and takes `torch.tensor([t.item()])`.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        match node.args:
            case [ast.List(items) | ast.Tuple(items)] if subject.facts.external(node.func) in FROM_LISTS:
                tensors = [item for item in items if subject.value(item).only(ARRAYS)]
            case _:
                continue
        if tensors and "dtype" in keywords_of(node) and "export" not in subject.facts.excluded[node]:
            numbers = {tensor: expression("{tensor}.item()", tensor=tensor) for tensor in tensors}
            traced = Moved(node, {node.func: "torch.tensor", **numbers})
            change = in_place_of(subject, node, traced, expression(f"{EXPORTING}()"))
            yield Edit(node, "torch.export cannot make a tensor from a list of tensors.", [change])
