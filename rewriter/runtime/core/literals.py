"""Tensor literals inside exported control flow, which `run_decompositions` and the ONNX exporter fail on.

`torch.tensor([1, 2])`, `x[:, [1, 0]]` and `x[0] = 0` each make one.
"""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting, latest_subgraphs, outside_all_modes


def rebuild_literals(most_elements: int = 1024) -> None:
    """Replace each literal in the `torch.cond` or `torch.while_loop` that export just recorded with `torch.full`."""
    if torch.compiler.is_dynamo_compiling() or not is_exporting():
        return
    for module in latest_subgraphs():
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
            source = node.args[0]
            if source.op == "get_attr" and 0 < getattr(module, source.target).numel() <= most_elements:
                _replace_literal(module, node, getattr(module, source.target))
                module.recompile()


def _replace_literal(module: Any, node: Any, literal: torch.Tensor) -> None:
    graph, aten, source = module.graph, torch.ops.aten, node.args[0]

    def record(operator: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        made = graph.call_function(operator, args, kwargs)
        made.meta = {**node.meta, "val": node.meta["val"].new_empty(shape)}
        return made

    with outside_all_modes(), graph.inserting_before(node):
        options = {"dtype": literal.dtype, "device": literal.device}
        items = [record(aten.full.default, (), [], value, **options) for value in literal.flatten().tolist()]
        stacked = record(aten.stack.default, (len(items),), items)
        node.replace_all_uses_with(record(aten.reshape.default, literal.shape, stacked, list(literal.shape)))
    graph.erase_node(node)
    if not source.users:
        graph.erase_node(source)
        delattr(module, source.target)
