"""Writes a loop that tensor values end in plain PyTorch, beside the loop that eager mode keeps."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.definitions import definitions_after, definitions_of
from rewriter.analysis.effects import Effects
from rewriter.analysis.liveness import Liveness, assigned_names
from rewriter.analysis.values import TENSOR, UNBOUND, Kind
from rewriter.engine.code import Change, Moved, Replace, call, expression, statements, tuple_of
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import assignment, function, variables_at
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of
from rewriter.transforms.branches.exits import exits_in, loop_under_flag
from rewriter.transforms.branches.plain_numbers import Numbers
from rewriter.transforms.branches.plain_operators import CondOperands, cond_guard, read_by
from rewriter.transforms.branches.plain_results import COPY, only_source, result_for
from rewriter.transforms.traced_forms import beside, if_else, is_traced_only

MAX_REPEATED_LINES = 16


def plain_while(subject: Subject, loop: ast.While, effects: Effects, names: list[str]) -> list[Change]:
    """Lower a loop to `torch.while_loop`. `names` are the variables that it carries from one iteration to the next."""
    guard = _guard(subject, loop, effects)
    if effects.writes or effects.draws or not names:
        raise NoPlainForm
    numbers = Numbers.of(subject, loop, loop.body, read_by(loop, names))
    if not set(numbers.arguments) <= set(names):
        raise NoPlainForm
    if loop.body[-1] not in subject.facts.after:  # The body never runs, or never reaches its end.
        raise NoPlainForm
    parents, before, after = subject.draft.parents, variables_at(subject, loop), subject.facts.after[loop.body[-1]]
    results = {}
    for name in names:
        sources = [*definitions_of(name, loop, parents), *definitions_after(name, loop.body, parents)]
        results[name] = result_for(subject, (before.get(name, UNBOUND), after.get(name, UNBOUND)), sources, [])
    tensors = {name: name for name in names if results[name].is_tensor}
    operands = CondOperands.of(subject, loop, [loop.test, *loop.body], names, tensors, numbers.arguments)
    # Each carried tensor has to be contiguous on the way in and out, and may not alias another.
    arguments = {**operands.arguments, **{name: expression(COPY, tensor=name) for name in tensors}}
    carried = [
        expression("{name}.clone()", name=name)
        if name in numbers.counters or name not in names
        else results[name].returned(subject, name, only_source(subject, name, loop.body))
        for name in arguments
    ]
    body_fn = subject.fresh("body_fn")
    body = [
        *numbers.unwrapped(Liveness(loop.body, names).at_start),
        Moved(loop.body, numbers.counter_updates(subject, loop.body)),
    ]
    condition = condition_of(_with_tensors(subject, loop.test, list(numbers.arguments)), [loop.test])
    test = expression("{flag}.clone()", flag=loop.test) if isinstance(loop.test, ast.Name) else condition.as_scalar()
    run = call("torch.while_loop", operands.lambda_of(test), body_fn, tuple_of(list(arguments.values())))
    targets = [name if name in names else subject.fresh("_") for name in arguments]
    code = [
        function(body_fn, list(arguments), body, tuple_of(carried) if len(carried) == 1 else carried),
        statements("{targets} = {run}", targets=tuple_of(targets) if len(targets) == 1 else targets, run=run),
        *(
            assignment([n], results[n].received(n))
            for n in names
            if n not in tensors and n in _read_after(subject, loop)
        ),
        Moved(loop.orelse, {}),
    ]
    return [*numbers.preamble, Replace(loop, beside(subject, loop, code, guard))]


def flagged_loop(subject: Subject, loop: ast.For | ast.While) -> list[Change]:
    """Replace each `if ...: break` of a loop by a flag, under which the rest of the loop runs."""
    guard, flag = _guard(subject, loop, subject.effects(loop.body)), subject.fresh("running")
    if isinstance(loop, ast.For) and set(assigned_names([loop.target])) & _read_after(subject, loop):
        raise NoPlainForm
    traced = loop_under_flag(loop, flag, _until_break(subject, loop.body, flag))
    return [Replace(loop, beside(subject, loop, traced, guard))]


def _until_break(subject: Subject, body: Sequence[ast.stmt], flag: str) -> list[Any]:
    index = next((index for index, statement in enumerate(body) if exits_in([statement], ast.Break)), None)
    if index is None:
        return [Moved(list(body), {})] if body else []
    match body[index]:
        case ast.If(test=test, body=[*last, ast.Break()], orelse=[]) if subject.decides(test):
            if exits_in(last, ast.Break):
                raise NoPlainForm
        case _:
            raise NoPlainForm
    goes_on = condition_of(subject, [test], holds=False)
    value = expression("{test}.item()", test=goes_on.as_tensor()) if goes_on.is_tensor else goes_on.code
    code = [Moved(list(body[:index]), {}), statements("{flag} = {value}", flag=flag, value=value)]
    rest = _until_break(subject, body[index + 1 :], flag)
    if last or rest:
        code.append(if_else(flag, rest or statements("pass"), Moved(last, {})))
    return code


def _guard(subject: Subject, loop: ast.For | ast.While, effects: Effects) -> Any:
    """Return the test for export. Under torch.compile, a loop that takes no step would get wrong gradients."""
    if not subject.is_torch_only or not subject.program.only_exports or exits_in(loop.body, ast.Return):
        raise NoPlainForm
    guard = cond_guard(subject, loop, effects)
    if (loop.end_lineno or 0) - loop.lineno > MAX_REPEATED_LINES and not is_traced_only(subject, loop, guard):
        raise NoPlainForm
    return guard


def _read_after(subject: Subject, loop: ast.For | ast.While) -> frozenset[str]:
    return Liveness(loop.orelse, subject.live_after(loop)).at_start


def _with_tensors(subject: Subject, test: ast.expr, names: list[str]) -> Subject:
    """Return the subject as the loop's test sees it, where the numbers `names` are 0-d tensors."""
    values = dict(subject.facts.values)
    for node in ast.walk(test):
        if any(isinstance(inner, ast.Name) and inner.id in names for inner in ast.walk(node)):
            if not isinstance(node, (ast.Name, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.BinOp)):
                raise NoPlainForm
            if not subject.value(node).may_be(Kind.TENSOR):
                values[node] = TENSOR
    facts = dataclasses.replace(subject.facts, values=values)
    return Subject(subject.program, subject.unit, subject.draft, facts, subject.options, subject.stuck)
