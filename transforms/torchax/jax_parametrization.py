from __future__ import annotations

import ast

from rewriter.analysis.construction import can_set_up, initialiser_of
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.engine.code import call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.runtime.aliases import current_name
from rewriter.transforms.torchax.gaps import BLOCKS, PARAMETRIZERS


@rule(
    Stage.WORKAROUND,
    BLOCKS,
    fixes=[Example("return self.dense(x)", "self.dense = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))")],
    leaves=[Example("return self.dense(x)", "self.dense = nn.Linear(4, 4)")],
)
def jax_parametrization(subject: Subject) -> Outcomes:
    """Layers with a parametrized weight, such as `weight_norm` gives, run under jax.

    torchax takes the computed weight for a buffer, and fails when it assigns that. `rt.torchax_keep_parametrizations`,
    at the end of `__init__`, has that one assignment left out; the weight is computed from its parameters, as ever.
    """
    if subject.node.name == "forward" and _has_parametrized_layer(subject):
        if can_set_up(subject.program, subject.unit):
            reason = "torchax fails on a layer whose weight is parametrized."
            yield Edit(subject.node.body[-1], reason, [], setup=[call("{rt}.torchax_keep_parametrizations", "self")])


def _has_parametrized_layer(subject: Subject) -> bool:
    resolver = subject.program.resolver
    if resolver.is_live:
        built = [module for own in subject.unit.receivers() for module in resolver.instances(own)]  # type: ignore[attr-defined]
        return any(map(_holds_parametrization, built))
    initialiser = initialiser_of(subject.unit.source)
    nodes = list(ast.walk(initialiser.node)) if initialiser else []
    names = {attribute_of(node) or name_of(node) for node in nodes}
    return bool(names & PARAMETRIZERS) and "torchax_keep_parametrizations" not in map(current_name, names)


def _holds_parametrization(module: object) -> bool:
    """Return whether the module has one, or a module of torch's below it, which has no source to edit."""
    children = getattr(module, "_modules", {})
    return "parametrizations" in children or any(
        type(child).__module__.startswith("torch.") and _holds_parametrization(child) for child in children.values()
    )
