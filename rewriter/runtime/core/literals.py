"""Nodes inside exported control flow that later steps fail on.

`run_decompositions` and the ONNX exporter fail on a tensor literal, which `torch.tensor([1, 2])`, `x[:, [1, 0]]` and
`x[0] = 0` each make. `torch.export.save` fails on `torch.sym_sum`, with which dynamo adds sizes.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from rewriter.runtime.core.internals import latest_subgraphs, outside_all_modes

_LARGEST_LITERAL = 1024


def spell_out_literals() -> None:
    """Build each literal in the `torch.cond` or `torch.while_loop` that export has just recorded from `torch.full`.

    Also write each `torch.sym_sum` as additions.
    """
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
        return
    for module in latest_subgraphs():
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
            source = node.args[0]
            if source.op == "get_attr" and 0 < getattr(module, source.target).numel() <= _LARGEST_LITERAL:
                _replace_literal(module, node, getattr(module, source.target))
                module.recompile()
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
            _replace_sum(module.graph, node)
            module.recompile()


def _replace_sum(graph: Any, node: Any) -> None:
    total, *terms = node.args[0]
    with graph.inserting_before(node):
        for term in terms:
            values = [part.meta["val"] if isinstance(part, torch.fx.Node) else part for part in (total, term)]
            total = graph.call_function(operator.add, (total, term))
            with outside_all_modes():
                total.meta = {**node.meta, "val": values[0] + values[1]}
    node.replace_all_uses_with(total)
    graph.erase_node(node)


def _replace_literal(module: Any, node: Any, literal: torch.Tensor) -> None:
    graph, aten, source = module.graph, torch.ops.aten, node.args[0]

    def record(target: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        made = graph.call_function(target, args, kwargs)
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
