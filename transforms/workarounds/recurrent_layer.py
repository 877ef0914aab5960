from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.construction import can_set_up
from rewriter.analysis.data_dependence import torch_layers
from rewriter.engine.code import Replace, call, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.WORKAROUND,
    ("compile",),
    needs_torch=(2, 12),
    fixes=[
        Example("output, (_, cell) = self.memory(x)\nreturn output + cell", "self.memory = nn.LSTM(4, 4)"),
        Example(
            "return self.memory(x[None], torch.ones(4, 1, 2))",
            "self.memory = nn.GRU(4, 2, num_layers=2, batch_first=True, bidirectional=True)",
        ),
    ],
    leaves=[Example("return self.memory(x)", "self.memory = nn.GRUCell(4, 4)")],
)
def recurrent_layer(subject: Subject) -> Outcomes:
    """`nn.LSTM`, `nn.GRU` and `nn.RNN`, which `torch.compile` refuses, run there as the operations behind them.

    A layer with hooks or parametrizations still goes through the module.
    """
    for node in subject.find(ast.Call):
        match node.func:
            case ast.Attribute(ast.Name("self") as owner, name) if _is_recurrent(subject, node.func):
                if can_set_up(subject.program, subject.unit) and f"{name}_weights" not in _attributes(subject):
                    own = f"self.{name}_weights"
                    setup = statements("{own} = {rt}.RecurrentWeights({layer})", own=own, layer=node.func)
                    change = Replace(node.func, call("{rt}.recurrent", owner, literal(name)))
                    yield Edit(node, "torch.compile does not trace recurrent modules.", [change], setup=[setup])
            case ast.Attribute(layer, name) if name in contracts.IDLE_METHODS and _is_recurrent(subject, layer):
                if isinstance(statement := subject.parent(node), ast.Expr):
                    guarded = statements("if not torch.compiler.is_compiling():\n    {call}", call=node)
                    yield Edit(node, "torch.compile does not trace recurrent modules.", [Replace(statement, guarded)])


def _is_recurrent(subject: Subject, node: ast.expr) -> bool:
    return bool(torch_layers(subject.value(node)) & contracts.RECURRENT_LAYERS)


def _attributes(subject: Subject) -> set[str]:
    return {node.attr for node in ast.walk(subject.unit.source.module.tree) if isinstance(node, ast.Attribute)}
