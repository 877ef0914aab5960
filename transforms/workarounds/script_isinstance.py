from __future__ import annotations

import ast

from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_PLAIN_TYPES = ("builtins.str", "builtins.bool", "builtins.int", "builtins.float", "torch.Tensor")


@rule(
    Stage.WORKAROUND,
    ("compile",),
    fixes=[Example("return x + 1 if torch.jit.isinstance(self.mode, str) else x", "self.mode = 'same'")],
    leaves=[Example("return x + 1 if isinstance(self.mode, str) else x", "self.mode = 'same'")],
)
def script_isinstance(subject: Subject) -> Outcomes:
    """`torch.jit.isinstance` becomes Python's `isinstance` for a type that is no container. Dynamo refuses it."""
    for node in subject.find(ast.Call):
        if subject.facts.external(node.func) == "torch.jit.isinstance" and len(node.args) == 2:
            if subject.facts.external(node.args[1]) in _PLAIN_TYPES:
                change = Replace(node.func, expression("isinstance"))
                yield Edit(node, "torch.compile does not trace `torch.jit.isinstance`.", [change])
