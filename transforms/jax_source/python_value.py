from __future__ import annotations

import ast

from rewriter.engine.rule import Outcomes, Refusal, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.logic import is_test_of
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.hazards import python_read


@jax_rule(
    Stage.REPORT,
    refuses=[
        JaxExample("return jnp.exp(x)[x.sum(axis=1) > 0]"),
        JaxExample("assert x.max() < 100\nreturn jnp.exp(x)"),
    ],
    leaves=[JaxExample("return x * float(x.shape[0])")],
)
def jax_python_value(subject: JaxSubject) -> Outcomes:
    """Reports each use of a traced array as a Python value that no other rule could rewrite."""
    tests = subject.facts.tests
    for test in sorted(tests, key=lambda node: (node.lineno, node.col_offset)):
        if (parent := subject.parent(test)) not in tests:
            is_check = isinstance(parent, ast.Assert)
            advice = "Use `jax.experimental.checkify`." if is_check else "Compute both outcomes, and use `jnp.where`."
            at = parent if is_test_of(parent, test) else test
            yield Refusal(at, "Python asks for the truth of an array.", advice)
    for node in subject.find(ast.Call, ast.Subscript):
        if reason := python_read(subject.facts, node):
            yield Refusal(node, reason, "Keep the value in an array of fixed shape, or make it a static argument.")
