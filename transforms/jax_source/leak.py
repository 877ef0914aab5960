from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import local_names
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS
from rewriter.engine.rule import Outcomes, Refusal, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import body_of
from rewriter.jax_source.interpreter import is_class
from rewriter.jax_source.resolver import is_setup
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.hazards import Write, outer_names, own_variables, writes_in

RECORD = "seen = []\n\n\n@jax.jit\ndef double(x):\n    {}.append(x * 2)\n    return x"


@jax_rule(
    Stage.REPORT,
    refuses=[JaxExample("return double(x)", outside=RECORD.format("seen"))],
    leaves=[JaxExample("return double(x)", outside=RECORD.format("parts = []\n    parts"))],
)
def jax_leaked_tracer(subject: JaxSubject) -> Outcomes:
    """Reports each traced value that is stored on `self`, in a global or in a closure, where it outlives its trace."""
    program, facts = subject.program, subject.facts
    functions = [f for f in subject.reach.traced if f in subject.draft.parents]
    for function in sorted(functions, key=lambda function: function.lineno):
        for write in writes_in(facts, body_of(function), outer_names(function)):
            if write.value.holds(ARRAYS) and subject.is_traceable(write.node) and _outlives(subject, function, write):
                reason = f"A traced value is stored in `{ast.unparse(write.target)}`, and outlives its trace."
                yield Refusal(write.node, reason, "Return it, and store it in the caller.")
        for call in subject.reach.calls_in([function]):
            targets = facts.value(call.func).references
            is_layer = any(program.resolver.family(t) == contracts.TRAX and not is_class(t) for t in targets)
            is_own = isinstance(call.func, ast.Call) or name_of(call.func) in own_variables(function)
            if is_layer and not is_own and function in subject.reach.transformed and not _in_layer(subject, call):
                reason = f"`{ast.unparse(call.func)}` is a Trax layer, which stores its traced state on itself."
                yield Refusal(call, reason, "Call its `pure_fn`, and return the new state.")


def _in_layer(subject: JaxSubject, node: ast.AST) -> bool:
    return subject.program.family_at(node) == contracts.TRAX


def _outlives(subject: JaxSubject, function: Any, write: Write) -> bool:
    """Return whether what is written to was made outside the trace, and is no variable that Flax or Trax carries."""
    program, family = subject.program, subject.program.family_at(write.node)
    if write.root == "self":
        if is_setup(function) or family == contracts.NNX:
            return False
        if family == contracts.TRAX:
            return ast.unparse(write.target).partition(".")[2].split("[")[0] not in contracts.TRAX_THREADED
        return not (family and write.is_to_variable) and not _is_built_in_trace(subject, function)
    scope = function
    while scope is not None and write.root not in local_names(scope):
        if scope in subject.reach.entries:  # The variable lies outside the function that the transform was given.
            return not (family and write.is_to_variable)
        scope = program.scopes.get(scope)
    return bool(write.root) and scope not in subject.reach.traced


def _is_built_in_trace(subject: JaxSubject, method: Any) -> bool:
    source = subject.program.module.functions.get(method)
    if source is None or source.owner is None or subject.program.family_at(method.body[0]):
        return False
    calls = subject.reach.calls_in(subject.reach.traced)
    return any(getattr(t, "node", None) is source.owner for call in calls for t in subject.value(call.func).references)
