from __future__ import annotations

import ast

from rewriter.analysis import data_dependence
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import is_test_of


@rule(
    Stage.REPORT,
    refuses=[Example("return x * len({i: row for i, row in enumerate(x) if row.max() > 0})")],
    leaves=[Example("return x + 1")],
)
def unhandled(subject: Subject) -> Outcomes:
    """Reports each read of tensor values that no other rule could rewrite."""
    facts = subject.facts
    for test in sorted(facts.tests - facts.guesses, key=lambda node: (node.lineno, node.col_offset)):
        if subject.parent(test) not in facts.tests:
            statement = subject.statement_of(test)
            at = statement if is_test_of(statement, test) else test
            yield Refusal(at, "Python asks for the truth of a tensor.", "Compute both outcomes, and mask one.")
    if subject.is_torch_only:
        # An input may be a tensor, so the function is tried again with the emulator. A guess is not reported.
        for test in sorted(facts.guesses, key=lambda node: (node.lineno, node.col_offset)):
            if isinstance(parent := subject.parent(test), (ast.BoolOp, ast.UnaryOp)) and parent not in facts.tests:
                yield Refusal(test, "Python asks for the truth of an input.", "Compute both outcomes, and mask one.")
        return  # These tracers take most reads of values, and `unbacked-use` reports the rest.
    for node in subject.find(ast.Call):
        if node in facts.calls and data_dependence.reads_values(facts.calls[node]):
            reason = f"`{facts.calls[node].operation}` takes tensor values out of the graph."
            yield Refusal(node, reason, "Keep the value in a tensor of fixed shape.")
