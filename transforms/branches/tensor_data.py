from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.contracts import EXPORTING
from rewriter.analysis.effects import is_tensor_data
from rewriter.analysis.program import Unit
from rewriter.analysis.values import storage_of
from rewriter.engine.code import Moved, Replace, call, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.branches.exits import is_in_loop
from rewriter.transforms.traced_forms import in_place_of

LEVEL = "self.level = nn.Parameter(torch.ones(4))"


@rule(
    Stage.GUARD,
    fixes=[
        Example("if x.sum() > 0:\n    x = x @ x.data.T @ x\nreturn x"),
        Example("if x.sum() > 0:\n    self.level.data = x.mean(0)\nreturn x + self.level", LEVEL),
        Example("if x.sum() > 0:\n    self.level.data *= 2\nreturn x + self.level", LEVEL),
        Example("self.level.data.clamp_(max=0.5)\nreturn x + self.level", LEVEL),
        Example("self.level.data.clamp_(max=0.5)\nreturn x + self.level", LEVEL, target="export"),
    ],
    leaves=[Example("return x + x.detach()")],
)
def tensor_data(subject: Subject) -> Outcomes:
    """`tensor.data` becomes `tensor.detach()` while exporting, and in a branch on tensor values while compiling too.

    torch.export takes `.data` for a constant. It then fails, or, inside `torch.cond`, silently loses what is read or
    written there.
    """
    for node in subject.find(ast.Attribute):
        if not is_tensor_data(subject.facts, node):
            continue
        is_conditional = _may_be_conditional(subject, node)
        scope = {} if is_conditional else {"only_export": expression("True")}
        parent, data = subject.parent(node), call("{rt}.underlying_data", node.value, **scope)
        if subject.is_torch_only and not is_conditional and isinstance(node.ctx, ast.Load):
            if subject.facts.excluded[node] >= {"export"}:
                continue
            detached = expression("{tensor}.detach()", tensor=node.value)
            change: Any = in_place_of(subject, node, detached, expression(f"{EXPORTING}()"))
        elif isinstance(node.ctx, ast.Load):
            change = Replace(node, data)
        elif isinstance(parent, ast.AugAssign):
            name = subject.fresh("data")
            change = Replace(
                parent, [statements("{name} = {data}", name=name, data=data), Moved([parent], {node: name})]
            )
        elif isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            shared = expression("True") if _is_shared(subject, node.value, parent) else None
            assignment = call("{rt}.set_data", node.value, parent.value, shared=shared, **scope)
            change = Replace(parent, statements("{run}", run=assignment))
        else:
            continue
        if is_conditional:
            yield Edit(node, "A branch on tensor values would lose track of `.data`.", [change])
        else:
            yield Edit(node, "torch.export takes `.data` for a constant.", [change], blocks=EXPORTERS)


def _is_shared(subject: Subject, tensor: ast.expr, assignment: ast.Assign) -> bool:
    """Return whether another variable holds the memory that `tensor` gives up, so that it must not be written over."""
    storage = subject.facts.value(tensor).storage
    others = subject.facts.before.get(assignment, {}).items()
    return any(name != ast.unparse(tensor) and storage & storage_of(value) for name, value in others)


def _may_be_conditional(subject: Subject, node: ast.expr) -> bool:
    """Return whether a branch on tensor values, here or in a caller, may decide that `node` runs."""
    last_line = subject.statement_of(node).end_lineno or node.lineno
    if any(is_in_loop(subject, node) or test.lineno <= last_line for test in subject.facts.tests):
        return True
    callers: set[Unit] = set()
    pending = list(subject.unit.callers)
    while pending:
        if (caller := pending.pop()) not in callers:
            callers.add(caller)
            pending += caller.callers
    return any(caller.facts and caller.facts.tests for caller in callers)
