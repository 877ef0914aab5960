from __future__ import annotations

import ast

from rewriter.analysis.contracts import CHECKPOINT
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import always_leaves
from rewriter.engine.code import call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import keywords_of
from rewriter.transforms.traced_forms import in_place_of

NOTE = "A compiled model keeps the activations of this call, and does not compute them again."
CALL = "return checkpoint(block, x, use_reentrant=False)"
BLOCK = "from torch.utils.checkpoint import checkpoint\n\n\ndef block(x):\n    return {}"


@rule(
    Stage.GUARD,
    ("compile",),
    instead_of=("tensor-branch",),
    fixes=[Example(CALL, outside=BLOCK.format("x @ x.T @ x if x.sum() > 0 else x"))],
    leaves=[Example(CALL, outside=BLOCK.format("x.sin()"))],
)
def checkpointed_branch(subject: Subject) -> Outcomes:
    """A function that branches on tensor values is called without `checkpoint` while compiling.

    torch.compile has no backward for `torch.cond` inside activation checkpointing.
    """
    for node in subject.find(ast.Call):
        if (inner := subject.facts.forwarded.get(node)) is None or "**" in keywords_of(inner):
            continue
        if subject.facts.external(node.func) != CHECKPOINT:
            continue
        effects = subject.effects([node])
        if effects.blockers or any(_branches(unit.facts) for unit in effects.units if unit.facts):
            direct = call(inner.func, *inner.args, **keywords_of(inner))
            change = in_place_of(subject, node, direct, expression("torch.compiler.is_compiling()"))
            yield Edit(node, "A branch on tensor values runs under activation checkpointing.", [change], NOTE)


def _branches(facts: Facts) -> bool:
    nodes = [node for node in facts.excluded if isinstance(node, (ast.If, ast.IfExp, ast.While))]
    checks = [node for node in nodes if isinstance(node, ast.If) and always_leaves(node.body, (ast.Raise,))]
    return any(node.test in facts.tests for node in nodes if node not in checks)
