"""Recognises the tests that ask whether a tensor is all ones, all zeros, all true or all false."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator

from rewriter.analysis import contracts
from rewriter.engine.code import Replace, expression
from rewriter.engine.subject import Subject
from rewriter.transforms.masks.comparison import Runs
from rewriter.transforms.masks.execution import Differs, Execution, Raises, Undecided
from rewriter.transforms.masks.flow import agree_everywhere
from rewriter.transforms.masks.history import Scope
from rewriter.transforms.masks.terms import Algebra, Term, constant

PREMISE = "The mask must fit what it is applied to, in shape and dtype, as it must for a batch with padding."


@dataclasses.dataclass(frozen=True)
class UniformTest:
    node: ast.expr
    truth: bool
    """Its answer for a uniform tensor."""
    scope: Scope
    algebra: Algebra
    """Knows what follows from that answer."""

    def runs(self, test: ast.expr, in_eager: bool) -> Runs:
        """Return two runs from the test's statement on. The traced one gives `test` the other answer."""
        start = self.scope.statement_of(self.node)
        eager = Execution(self.scope, start, self.algebra, answers={test: in_eager})
        return Runs(eager, Execution(self.scope, start, self.algebra, answers={test: not in_eager}))

    def left_to_eager(self, subject: Subject) -> Replace:
        """Return the change after which a tracer goes on as if the tensor were not uniform."""
        template = "not {tracing} and {test}" if self.truth else "{tracing} or {test}"
        return Replace(self.node, expression(template, tracing=subject.tracing, test=self.node))


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    """Yield the parts of a test that `and` and `or` join."""
    match test:
        case ast.BoolOp(values=values):
            for value in values:
                yield from _operands(value)
        case ast.UnaryOp(ast.Not(), ast.BoolOp() as inner):
            yield from _operands(inner)
        case _:
            yield test


def uniform_tests(subject: Subject, branch: ast.If | ast.IfExp) -> Iterator[UniformTest]:
    """Yield the parts of the branch's test that read tensor values to see whether they are all alike."""
    if subject.scope_of(branch) is not subject.node:
        return
    facts = subject.facts
    scope = Scope(subject.program, subject.unit, facts)
    for node in _operands(branch.test):
        if node not in facts.tests and facts.guarded_tests.isdisjoint(ast.walk(node)):
            continue
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], (ast.In, ast.NotIn)):
            continue
        algebra = Algebra(_has_half_precision(subject))
        try:
            found = _asked(Execution(scope, scope.statement_of(node), algebra), node)
        except (Differs, Undecided, Raises):
            continue
        if found is not None:
            tensor, element, truth = found
            algebra.assume(tensor, element)
            # Eager mode gives no gradient to a learned tensor that it skips, and a tracer would.
            if not any(fill.value is not None and _may_learn(algebra, term) for term, fill in algebra.known.items()):
                yield UniformTest(node, truth, scope, algebra)


def _may_learn(algebra: Algebra, term: Term) -> bool:
    """Return whether a gradient may reach `term`. None is wanted for a mask that a function is given."""
    if algebra.dtype(term) in ("bool", "integer"):
        return False
    if term.operation == "variable":
        name, origin = term.label
        return contracts.MASK not in name.lower() or not isinstance(origin, ast.FunctionDef)
    if term.operation == "attribute":
        return term.label not in contracts.STATIC_MEMBERS
    return any(_may_learn(algebra, part) for part in term.args)


def skippable_test(subject: Subject, branch: ast.If | ast.IfExp) -> UniformTest | None:
    """Return the part of the test that a tracer may skip, as a uniform tensor changes nothing on the general path."""
    for test in uniform_tests(subject, branch):
        if agree_everywhere(branch, test.runs(test.node, test.truth)):
            return test
    return None


def _asked(run: Execution, node: ast.expr) -> tuple[Term, bool, bool] | None:
    """Return a tensor, a truth, and the answer of `node` which says that each element of the tensor has that truth."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            if (found := _asked(run, operand)) is None:
                return None
            term, element, answer = found
            return term, element, not answer
        case ast.Call(ast.Name("bool"), [inner], []) | ast.Call(ast.Attribute(inner, "item"), [], []):
            return _asked(run, inner)
        case ast.Compare(ast.Constant(int() | float() as number), [ast.In() | ast.NotIn() as operator], [tensor]):
            found = Term("eq", (run.evaluate(tensor), constant(number))), False, isinstance(operator, ast.NotIn)
            return None if run.calls else found
    match run.evaluate(node):
        case Term("all" | "any" as operation, (reduced,), ()) if not run.calls:
            return reduced, operation == "all", operation == "all"
    return None


def _has_half_precision(subject: Subject) -> bool:
    """Return whether the live model has, or the file names, a dtype that a float32 mask would promote."""
    built = getattr(subject.program.resolver, "modules", {})
    weights = (weight for modules in built.values() for module in modules for weight in module.parameters(False))
    names = "|".join(contracts.HALF_PRECISION)
    is_named = re.search(rf"\.({names})\b", subject.unit.source.module.text)
    return bool(is_named) or any(weight.element_size() < 4 for weight in weights)
