from __future__ import annotations

import ast

from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.liveness import read_names
from rewriter.analysis.values import storage_of
from rewriter.engine.code import InsertBefore, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.undefined_values import is_guarded_singularity, is_tested_for_nan, read_on_one_side

REASON = "Where the branch is not taken, `{name}` gets a zero gradient, which may become NaN on its way back."
MEAN = "kept = x > 0.5\nmean = (x * kept).sum() / kept.sum()\n"


@rule(
    Stage.NORMALISE,
    ("compile", "jax"),
    instead_of=("tensor-branch",),
    fixes=[
        Example(MEAN + "loss = x.sum()\nif not mean.isnan():\n    loss = loss + mean\nreturn loss"),
        Example(MEAN + "if kept.any():\n    x = x - mean\nreturn x"),
    ],
    leaves=[Example("y = x * 2\nif x.sum() > 0:\n    x = x + y\nreturn x")],
)
def unused_gradient(subject: Subject) -> Outcomes:
    """A value that may be NaN, and that only one side of a branch uses, is computed again on that side.

    In eager mode no gradient reaches such a value where the branch is not taken. In a graph a gradient of zero does,
    and zero times an infinite slope is NaN.
    """
    for node in (node for node in subject.find(ast.If) if subject.decides(node.test)):
        for name, arm in read_on_one_side(subject, node):
            if is_tested_for_nan(subject, node, name) or is_guarded_singularity(subject, node, name):
                if (source := _repeatable_source(subject, node, name)) and not subject.draft.is_elif(arm[0]):
                    again = InsertBefore(arm[0], statements("{name} = {source}", name=name, source=source))
                    yield Edit(node, REASON.format(name=name), [again], prepares=[node.test])
                    return


def _repeatable_source(subject: Subject, node: ast.If, name: str) -> ast.expr | None:
    """Return the one expression that gave the variable its value, if it would give the same again inside `node`."""
    parents = subject.draft.parents
    match definitions_of(name, node, parents):
        case [ast.expr() as source] if source in parents:
            effects = subject.effects([source])
        case _:
            return None
    # Under another gradient mode or autocast, the same expression gives something else.
    contexts = [{outer for outer in subject.ancestors(at) if isinstance(outer, ast.With)} for at in (source, node)]
    if effects.writes or effects.draws or effects.obstacles or contexts[0] != contexts[1]:
        return None
    inputs = read_names([source])
    if any(definitions_of(read, source, parents) != definitions_of(read, node, parents) for read in inputs):
        return None
    memory = frozenset().union(*(storage_of(subject.value(part)) for part in ast.walk(source)))
    memory |= subject.facts.before[node][name].storage
    mutated = subject.effects(subject.scope_of(node).body).mutated
    is_changed = any(source.lineno < target.lineno and memory & subject.value(target).storage for target in mutated)
    return None if is_changed else source
