from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from rewriter.analysis import data_dependence
from rewriter.analysis.contracts import EXPORTING
from rewriter.analysis.effects import callee_units, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.optionals import escaping_optionals
from rewriter.analysis.values import Kind
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EVERY_TRACER
from rewriter.transforms.branches.arms import value_of
from rewriter.transforms.branches.logic import joined, negated

NOTE = (
    "Every tracer now takes the path that the code already takes under torch.compile. Eager mode keeps the shortcut."
)


@rule(
    Stage.GUARD,
    fixes=[
        Example(
            "bias = padding_bias(x)\nreturn x if bias is None else x + bias",
            outside="""
            def padding_bias(x):
                if not torch.compiler.is_compiling() and (x > -100).all():
                    return None
                return torch.where(x > -100, 0.0, -1e4)
            """,
        )
    ],
    leaves=[Example("return x + 1 if torch.compiler.is_compiling() else 1 + x")],
)
def value_shortcut(subject: Subject) -> Outcomes:
    """A shortcut that tests tensor values, such as dropping a mask of all ones, is left to eager mode.

    Where the code already skips the test under torch.compile, that guard is widened to every tracer. Where it does
    not, and the shortcut's `None` reaches code which cannot be rewritten, taking the general path is unsafe.

    Example inputs can show that a guard changes the outputs. One that hides a test of tensor values is then reported,
    and any other is removed.
    """
    if unequal := [node for node in subject.facts.guarded_tests if _diverges(subject, node)]:
        reason = "A tracer skips this test of tensor values, and on the example inputs that changes the outputs."
        advice = "Make the shortcut and the general path agree; `rewriter check` shows where they part."
        yield Refusal(min(unequal, key=lambda node: node.lineno), reason, advice, blocks=EVERY_TRACER)
        return
    for call in subject.find(ast.Call):
        if "compile" in subject.value(call).true_under and not subject.helper(call) and _diverges(subject, call):
            if _exempts_export(subject, call):
                continue
            reason = "A tracer takes another path here, and on the example inputs that changes the outputs."
            yield Edit(call, reason, [_removed(subject, call)], "Tracers now take the path of eager mode.")
            return
    if missing := frozenset().union(*(subject.options.tracers - tracers for tracers in _guarded_reads(subject))):
        yield from _widened_guards(subject, missing)
    for node in subject.find(ast.If, ast.IfExp):
        if subject.decides(node.test) and subject.place(node) in escaping_optionals(subject.program):
            last = node.body[-1] if isinstance(node, ast.If) else node.body
            answer = (value_of(last) or last) if isinstance(last, ast.stmt) else last
            gives_none = subject.value(answer).only(Kind.NONE)
            template = "not {tracing} and {test}" if gives_none else "{tracing} or {test}"
            test = expression(template, tracing=subject.tracing, test=node.test)
            reason = "Tensor values decide whether a value is None."
            yield Edit(
                node, reason, [Replace(node.test, test)], assumes="None has the same effect as the general value"
            )


def _widened_guards(subject: Subject, missing: frozenset[str]) -> Outcomes:
    """Make each guard true under the tracers `missing` too."""
    for guard in _guards(subject):
        if blocks := tuple(sorted(missing - subject.value(guard).true_under)):
            wider = expression("{guard} or {tracing}", guard=guard, tracing=subject.tracing)
            reason = f"The guard does not keep {' and '.join(blocks)} from a test of tensor values."
            yield Edit(guard, reason, [Replace(guard, wider)], NOTE, blocks=blocks)


def _exempts_export(subject: Subject, guard: ast.Call) -> bool:
    """Return whether the same test has its own answer for an export, and no other tracer is wanted."""
    tests = [outer for outer in subject.ancestors(guard) if isinstance(outer, ast.BoolOp)]
    names = {subject.facts.external(part) for test in tests for part in ast.walk(test)}
    return EXPORTING in names and "compile" not in subject.options.tracers


def _removed(subject: Subject, guard: ast.Call) -> Replace:
    """Return the change after which the code runs as if `guard` were false."""
    is_negated = negated(subject.parent(guard)) is guard
    test = subject.parent(guard) if is_negated else guard
    match outer := subject.parent(test):
        case ast.BoolOp(joint, parts) if isinstance(joint, ast.And) == is_negated:
            if isinstance(subject.parent(outer), ast.If):
                return Replace(outer, joined(joint, [p for p in parts if p is not test]))
        case ast.If(_, body, orelse) if (is_negated or orelse) and not subject.draft.is_elif(outer):
            if not any(isinstance(inner, ast.If) and subject.draft.is_elif(inner) for inner in orelse):
                return Replace(outer, Moved(body if is_negated else orelse, {}))
    return Replace(test, expression(str(is_negated)))


def _diverges(subject: Subject, node: Any) -> bool:
    """Return whether the example inputs gave other outputs with this guard.

    Python may file a test that spans lines under any of them, or under the first of its statement.
    """
    path, diverging = subject.place(node)[0], subject.program.evidence.diverging
    first = subject.statement_of(node).lineno if node in subject.facts.guarded_tests else node.lineno
    lines = range(first, node.end_lineno + 1) if diverging else ()
    return any((path, subject.draft.origin(line)) in diverging for line in lines)


def _reads(facts: Facts) -> Iterator[ast.AST]:
    yield from facts.guarded_tests
    yield from (node for node, site in facts.calls.items() if data_dependence.reads_values(site))


def _guarded_reads(subject: Subject) -> Iterator[frozenset[str]]:
    """Yield the tracers that are kept from each read of tensor values behind a guard of this function."""
    facts, program = subject.facts, subject.program
    nodes = list(_reads(facts))
    for call in (call for call in facts.callees if "compile" in facts.excluded.get(call, ())):
        units = {
            inner
            for _, unit in callee_units(program, facts, call)
            for inner in (unit, *unit_effects(program, unit).units)
        }
        if any(
            u.facts and any(u.facts.excluded[n] == u.excluded for n in (*_reads(u.facts), *u.facts.tests))
            for u in units
        ):
            nodes.append(call)
    return (facts.excluded[node] for node in nodes if "compile" in facts.excluded[node] - subject.unit.excluded)


def _guards(subject: Subject) -> Iterator[ast.expr]:
    """Yield the outermost expressions that ask whether a tracer runs."""
    for node in subject.find(ast.BoolOp, ast.Call, guarded=True):
        is_own = any(isinstance(inner, ast.Call) for inner in ast.walk(node)) and not subject.helper(node)
        parent = subject.parent(node)
        is_inner = isinstance(parent, ast.BoolOp) and "compile" in subject.value(parent).true_under
        if "compile" in subject.value(node).true_under and is_own and not is_inner:
            yield node
