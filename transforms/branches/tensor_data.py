from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.effects import is_tensor_data
from rewriter.analysis.program import Unit
from rewriter.engine.code import Moved, Replace, call, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

LEVEL = "self.level = nn.Parameter(torch.ones(4))"


@rule(
    Stage.GUARD,
    fixes=[
        Example("if x.sum() > 0:\n    x = x @ x.data.T @ x\nreturn x"),
        Example("if x.sum() > 0:\n    self.level.data = x.mean(0)\nreturn x + self.level", LEVEL),
        Example("if x.sum() > 0:\n    self.level.data *= 2\nreturn x + self.level", LEVEL),
    ],
    leaves=[Example("return x + x.data")],
)
def tensor_data(subject: Subject) -> Outcomes:
    """`tensor.data`, in code that a branch on tensor values may hold, becomes `tensor.detach()` while tracing.

    Inside `torch.cond`, torch.export takes `.data` for a constant, and silently loses what is read or written there.
    """
    for node in subject.find(ast.Attribute):
        if not is_tensor_data(subject.facts, node) or not _may_be_conditional(subject, node):
            continue
        parent, data = subject.parent(node), call("{rt}.underlying_data", node.value)
        if isinstance(node.ctx, ast.Load):
            change: Any = Replace(node, data)
        elif isinstance(parent, ast.AugAssign):
            name = subject.fresh("data")
            change = Replace(
                parent, [statements("{name} = {data}", name=name, data=data), Moved([parent], {node: name})]
            )
        elif isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            change = Replace(parent, statements("{run}", run=call("{rt}.set_data", node.value, parent.value)))
        else:
            continue
        yield Edit(node, "A branch on tensor values would lose track of `.data`.", [change])


def _may_be_conditional(subject: Subject, node: ast.expr) -> bool:
    is_in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer in subject.ancestors(node))
    last_line = subject.statement_of(node).end_lineno or node.lineno
    if any(is_in_loop or test.lineno <= last_line for test in subject.facts.tests):
        return True
    callers: set[Unit] = set()
    pending = list(subject.unit.callers)
    while pending:
        if (caller := pending.pop()) not in callers:
            callers.add(caller)
            pending += caller.callers
    return any(caller.facts and caller.facts.tests for caller in callers)
