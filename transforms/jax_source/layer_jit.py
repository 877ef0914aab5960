from __future__ import annotations

import ast
from typing import Any

from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Outcomes, Refusal, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.interpreter import is_class
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.imports import Imports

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
        node = site.call
        if node is None or node not in subject.draft.parents or not node.args or not _is_layer(subject, node, targets):
            continue
        if site.transform is not contracts.JIT or node.func is not site.function or node.args[1:] or node.keywords:
            yield Refusal(node, REASON, "Transform `layer.pure_fn`, and store the state that it returns.")
            continue
        imports = Imports(subject, node)
        code = call(imports.helper("_jit_layer"), node.args[0], site.function)
        yield Edit(node, REASON, [Replace(node, code), *imports.changes])


def _is_layer(subject: JaxSubject, transform: ast.Call, targets: dict[Any, None]) -> bool:
    known = [target for target in targets if target is not None]
    if known:
        return all(subject.program.resolver.family(t) == contracts.TRAX and not is_class(t) for t in known)
    # Of a parameter, only its use tells: it is given to Trax, or asked for what only layers have.
    if not subject.program.module.aliases_of("trax"):
        return False
    text = ast.unparse(transform.args[0])
    for node in ast.walk(subject.scope_of(transform)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == text:
            if node.attr in (*contracts.TRAX_MEMBERS, *contracts.TRAX_THREADED, "init"):
                return True
        elif isinstance(node, ast.Call) and subject.facts.external(node.func).endswith(contracts.TRAX_TRAINERS):
            if text in map(ast.unparse, node.args[:1]):
                return True
    return False
