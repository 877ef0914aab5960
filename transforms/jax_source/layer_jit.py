from __future__ import annotations

import ast
from typing import Any

from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Outcomes, Refusal, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Site
from rewriter.jax_source.interpreter import is_class
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.spelling import Spelling

LAYER = "layer = tl.Serial(tl.Dense(4), tl.BatchNorm(axis=(0,)))\nlayer.init(x)\n"
REASON = "A Trax layer stores its new state on itself, so a tracer outlives the transform."


@jax_rule(
    Stage.STATE,
    fixes=[JaxExample(LAYER + "return jax.jit(layer)(x)")],
    leaves=[JaxExample(LAYER + "return jax.jit(layer.pure_fn)(x, layer.weights, layer.state, layer.rng)[0]")],
    refuses=[JaxExample(LAYER + "return jax.vmap(layer)(x[None])")],
)
def jax_layer_jit(subject: JaxSubject) -> Outcomes:
    """`jax.jit` of a Trax layer compiles its `pure_fn`, and the state is stored after the compiled call.

    Weights, state and key become arguments, so later changes to the layer are seen, and no tracer is left in it.
    """
    for site, targets in subject.program.transformed.items():
        if site.call not in subject.draft.parents or not site.call.args or not _is_layer(subject, site, targets):  # type: ignore[union-attr]
            continue
        assert site.call is not None
        if (
            site.transform is not contracts.JIT
            or site.call.func is not site.function
            or site.call.args[1:]
            or site.call.keywords
        ):
            yield Refusal(site.node, REASON, "Transform `layer.pure_fn`, and store the state that it returns.")
            continue
        spelling = Spelling(subject, site.call)
        code = call(spelling.helper("_jit_layer"), site.call.args[0], site.function)
        yield Edit(site.call, REASON, [Replace(site.call, code), *spelling.changes])


def _is_layer(subject: JaxSubject, site: Site, targets: dict[Any, None]) -> bool:
    known = [target for target in targets if target is not None]
    if known:
        return all(subject.program.resolver.family(t) == contracts.TRAX and not is_class(t) for t in known)
    # Of a parameter, only its use tells: it is given to Trax, or asked for what only layers have.
    assert site.call is not None
    text, scope = ast.unparse(site.call.args[0]), subject.scope_of(site.call)
    for node in ast.walk(scope) if subject.program.module.aliases_of("trax") else ():
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == text:
            if node.attr in (*contracts.TRAX_MEMBERS, *contracts.TRAX_THREADED, "init"):
                return True
        elif isinstance(node, ast.Call) and subject.facts.external(node.func).endswith(contracts.TRAX_TRAINERS):
            if text in map(ast.unparse, node.args[:1]):
                return True
    return False
