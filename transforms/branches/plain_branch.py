"""Lowers a branch on tensor values to `torch.where` or `torch.cond`, beside the `if` that eager mode keeps."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.aliases import Aliased, mutated_holders
from rewriter.analysis.definitions import definitions_after, definitions_of
from rewriter.analysis.effects import Effects
from rewriter.analysis.liveness import Liveness, assigned_names, in_scope, read_names
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import NOTHING, Kind, Value
from rewriter.engine.code import Change, Moved, Replace, call, chained, expression, statements, tuple_of
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import assignment, function, variables_at
from rewriter.transforms.branches.conditions import Condition, NoPlainForm, condition_of, split_settings
from rewriter.transforms.branches.exits import is_in_loop
from rewriter.transforms.branches.inlining import Inlined, inlined, only_logs_eagerly
from rewriter.transforms.branches.plain_numbers import Numbers
from rewriter.transforms.branches.plain_operators import CondOperands, cond_guard, read_by, where_call
from rewriter.transforms.branches.plain_results import COPY, Result, only_source, result_for
from rewriter.transforms.traced_forms import beside, if_chain, in_place_of, is_traced_only

MAX_REPEATED_LINES = 12
_FUNCTION_NAMES = ("true_fn", "false_fn")


def plain_ternary(subject: Subject, node: ast.IfExp, effects: Effects) -> Change:
    """Lower a conditional expression on tensor values."""
    if effects.writes:
        raise NoPlainForm
    arms, condition = (node.body, node.orelse), condition_of(subject, [node.test])
    uses = _later_uses(subject, subject.parent(node)) if _is_assigned(subject, node) else [node]
    result = result_for(subject, (subject.value(node.body), subject.value(node.orelse)), list(arms), uses)
    first, second = (Inlined(arm, arm, 0, isinstance(arm, ast.IfExp) and subject.decides(arm.test)) for arm in arms)
    if (picked := where_call(subject, node, condition, result, first, second, effects)) is not None:
        if not result.is_tensor and not result.needs_item and all(map(_is_exact_literal, arms)):
            return Replace(node, picked)
        return in_place_of(subject, node, picked, subject.tracing)
    guard, operands = cond_guard(subject, node, effects), CondOperands.of(subject, node, arms)
    functions = [operands.lambda_of(_lambda_body(subject, [result], [value])) for value in (first, second)]
    return in_place_of(subject, node, result.received(operands.call(condition, functions)), guard)


def plain_if(subject: Subject, node: ast.If, effects: Effects, pairs: Sequence, names: list[str]) -> list[Change]:
    """Lower a branch that assigns the variables `names`, or else returns. `pairs` are their values on each side."""
    branch = _Branch(subject, node, effects, pairs, names)
    code = branch.lowered()
    return [*branch.numbers.preamble, Replace(node, code)]


@dataclasses.dataclass
class _Mutation:
    """A tensor that an arm changes in place. Under `torch.cond` the arm changes a copy, which is written back."""

    holder: str
    parameter: str
    updated: str


class _Branch:
    def __init__(self, subject: Subject, node: ast.If, effects: Effects, pairs: Sequence, names: list[str]) -> None:
        self.subject, self.node, self.effects = subject, node, effects
        self.arms = (node.body, node.orelse)
        self.returns = bool(pairs) and not names
        # With no `else`, Python decides its own part of the test around the traced form.
        settings, tested = split_settings(subject, node.test)
        self.settings = [] if node.orelse else settings
        self.condition: Condition = condition_of(subject, [node.test] if node.orelse else tested)
        self.mutations = self._find_mutations()
        kept = {mutation.holder for mutation in self.mutations} - _rebound([*node.body, *node.orelse])
        self.names = [name for name in names if name not in kept]
        if self.returns:
            self.results, self.is_tuple = self._results_of_return(pairs[0])
        else:
            self.results = [self._result_of(n, pair) for n, pair in zip(names, pairs, strict=True) if n not in kept]
            self.is_tuple = len(self.results) + len(self.mutations) > 1
        if not self.results and not self.mutations:
            raise NoPlainForm
        self.numbers = Numbers()

    def lowered(self) -> Any:
        """Return the code that replaces the branch, in the first form that is exact."""
        subject = self.subject
        sides = [None if self.mutations else inlined(subject, arm, self.names) for arm in self.arms]
        sides = [side if side is not None and len(side) == len(self.results) else None for side in sides]
        if (picked := self._as_where()) is not None:
            return beside(subject, self.node, self._under_settings(picked), subject.tracing)
        guard = cond_guard(subject, self.node, self.effects)
        body = [*self.node.body, *self.node.orelse]
        self.numbers = Numbers.of(subject, self.node, body, filter(self._is_operand, read_by(self.node, self.names)))
        if self.numbers.arguments:
            return beside(subject, self.node, self._under_settings(self._repeated([None, None], guard)), guard)
        is_repeated = bool(self.mutations) or not self._all_tensors()
        if None in sides and (is_repeated or is_traced_only(subject, self.node, guard)):
            return beside(subject, self.node, self._under_settings(self._repeated(sides, guard)), guard)
        return self._shared(sides, guard)

    def _as_where(self) -> list[Any] | None:
        """Return the statements that choose by `torch.where`, if that is exact."""
        subject, node = self.subject, self.node
        if self.mutations or len(self.results) != 1 or self.is_tuple:
            return None
        constants = list(itertools.takewhile(self._is_local_constant, node.body))
        match inlined(subject, node.body[len(constants) :], self.names), inlined(subject, node.orelse, self.names):
            case [first], [second]:
                picked = where_call(subject, node, self.condition, self.results[0], first, second, self.effects)
                return picked and [Moved(constants, {}, with_comments=False), self._finish(picked)]
        return None

    def _is_local_constant(self, statement: ast.stmt) -> bool:
        """Return whether it names a Python number for the first arm alone, and so can run before the branch."""
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if self.subject.traits.is_static(value):
                return name not in [*self.names, *read_names([self.node.test, *self.node.orelse])]
        return False

    # What the branch hands on

    def _is_operand(self, name: str) -> bool:
        """Return whether a number has to be passed in. An arm that leaves a static one as it is closes over it."""
        is_unbacked = variables_at(self.subject, self.node).get(name, NOTHING).may_be(Kind.HOST)
        is_read = name in read_by(self.node, [name])
        return is_read and (is_unbacked or any(name in Liveness(arm, [name]).at_start for arm in self.arms if arm))

    def _result_of(self, name: str, pair: tuple[Value, Value]) -> Result:
        parents, sources = self.subject.draft.parents, []
        for arm in self.arms:
            sources += definitions_after(name, arm, parents) if arm else definitions_of(name, self.node, parents)
        uses = [use for use in _later_uses(self.subject, self.node) if use.id == name]
        # A number that goes in as a tensor has to come out with the same dtype, whatever it is used for.
        return result_for(self.subject, pair, sources, [] if self._is_operand(name) else uses)

    def _results_of_return(self, pair: tuple[Value, Value]) -> tuple[list[Result], bool]:
        first, second = pair
        if first.items is not None and second.items is not None and first.only(Kind.CONTAINER):
            if not second.only(Kind.CONTAINER) or not first.items:
                raise NoPlainForm
            pairs = zip(first.items, second.items, strict=True)
            return [result_for(self.subject, items, [None], []) for items in pairs], True
        jumps = [jump for jump in in_scope([*self.node.body, *self.node.orelse]) if isinstance(jump, ast.Return)]
        return [result_for(self.subject, pair, [jump.value for jump in jumps], [])], False

    def _find_mutations(self) -> list[_Mutation]:
        subject, body = self.subject, [*self.node.body, *self.node.orelse]
        variables = variables_at(subject, self.node)
        try:
            holders = mutated_holders(subject.facts, self.effects.mutated, body, variables)
        except Aliased as error:
            raise NoPlainForm from error
        paths = [node for node in in_scope(body) if isinstance(node, ast.Attribute) and ast.unparse(node) in holders]
        values = [*map(subject.value, paths), *(variables[holder] for holder in holders if holder in variables)]
        has_context = any(isinstance(node, ast.With) or attribute_of(node) == "data" for node in in_scope(body))
        if holders and (self.returns or has_context or not all(v.only(Kind.TENSOR | Kind.INPUT) for v in values)):
            raise NoPlainForm
        found = []
        for holder in holders:
            word = holder.rpartition(".")[2].strip("_")
            parameter = subject.fresh(f"own_{word}") if "." in holder else holder
            found.append(_Mutation(holder, parameter, subject.fresh(f"new_{word}")))
        return found

    def _finish(self, value: Any) -> Any:
        if self.returns:
            return statements("return {value}", value=value)
        return assignment(self.names, value)

    def _under_settings(self, code: list[Any]) -> Any:
        return if_chain([(chained(" and ", self.settings), code)]) if self.settings else code

    # Arms that eager mode and the tracer share

    def _shared(self, sides: list[list[Inlined] | None], guard: Any) -> Any:
        """Repeat a short arm in a lambda, and move a long one into a function that eager mode calls too."""
        subject = self.subject
        operands = CondOperands.of(subject, self.node, [*self.node.body, *self.node.orelse], self.names)
        definitions, functions, eager = [], [], []
        for arm, side, name in zip(self.arms, sides, _FUNCTION_NAMES, strict=True):
            if side is not None:
                functions.append(operands.lambda_of(_lambda_body(subject, self.results, side, self.is_tuple)))
                eager.append(Moved(arm, {}))
                continue
            name = subject.fresh(name)
            parameters = list(dict.fromkeys([*self._parameters([arm]), *operands.read_in(arm)]))
            definitions.append(function(name, parameters, self._shared_body(arm)))
            run = call(name, *parameters)
            copy = expression(COPY, tensor="t" if self.is_tuple else run)
            copies = expression("tuple({copy} for t in {run})", copy=copy, run=run) if self.is_tuple else copy
            functions.append(operands.lambda_of(copies))
            eager.append(self._finish(run))
        traced = self._under_settings(self._receiving(operands.call(self.condition, functions)))
        if not definitions:
            return beside(subject, self.node, traced, guard)
        chain = [(guard, traced), (self.node.test, eager[0])]
        if self.node.orelse:
            chain.append((None, eager[1]))
        return [*definitions, if_chain(chain)]

    def _shared_body(self, arm: list[ast.stmt]) -> list[Any]:
        match arm:
            case [*_, ast.Assign(targets=[ast.Name(id=name)], value=value)] if self.names == [name]:
                return [self._without_logs(arm, {arm[-1]: statements("return {value}", value=value)})]
        ending = [] if self.returns else [statements("return {names}", names=self.names)]
        return [self._without_logs(arm), *ending]

    def _parameters(self, arms: Sequence[list[ast.stmt]]) -> list[str]:
        """Return the variables that an arm assigns, and whose earlier value it may need."""
        variables, found = variables_at(self.subject, self.node), []
        for arm in arms:
            found += [name for name in assigned_names(arm) if name in Liveness(arm, self.names).at_start]
        if any(name not in variables or variables[name].may_be(Kind.UNBOUND) for name in found):
            raise NoPlainForm
        return list(dict.fromkeys(found))

    def _without_logs(self, arm: list[ast.stmt], replacing: dict[Any, Any] | None = None) -> Moved:
        """Return `arm` with its logging under a guard: `torch.cond` compiles its functions, also under export."""
        subject = self.subject
        inside = set(in_scope(arm))
        logs = [node for node in subject.find(ast.Expr) if node in inside and only_logs_eagerly(subject, node)]
        guarded = {
            log: statements("if not {tracing}:\n    {log}", tracing=subject.tracing, log=Moved([log], {}, False))
            for log in logs
        }
        return Moved(arm, {**(replacing or {}), **guarded})

    # Arms that the tracer needs in another form than eager mode

    def _repeated(self, sides: list[list[Inlined] | None], guard: Any) -> list[Any]:
        """Return the traced form, in which each arm is written a second time as a function."""
        subject, node = self.subject, self.node
        is_long = (node.end_lineno or 0) - node.lineno > MAX_REPEATED_LINES
        if (is_long and not is_traced_only(subject, node, guard)) or (self.returns and not self._all_tensors()):
            raise NoPlainForm
        assigned = self._parameters([arm for arm, side in zip(self.arms, sides, strict=True) if side is None])
        passed = {name: name for name in assigned if name not in self.numbers.arguments}
        passed |= {mutation.parameter: mutation.holder for mutation in self.mutations}
        operands = CondOperands.of(
            subject, node, [*node.body, *node.orelse], self.names, passed, self.numbers.arguments
        )
        code, functions = [], []
        for arm, side, name in zip(self.arms, sides, _FUNCTION_NAMES, strict=True):
            if side is not None:
                functions.append(operands.lambda_of(_lambda_body(subject, self.results, side, self.is_tuple)))
            elif not arm:
                values = [self._unchanged(*pair) for pair in zip(self.results, self.names, strict=True)]
                values += [expression(COPY, tensor=mutation.parameter) for mutation in self.mutations]
                functions.append(operands.lambda_of(tuple_of(values) if self.is_tuple else values[0]))
            else:
                functions.append(subject.fresh(name))
                reading = self.numbers.unwrapped(Liveness(arm, self.names).at_start)
                code.append(function(functions[-1], operands.parameters, [*reading, *self._traced_body(arm)]))
        return [*code, *self._receiving(operands.call(self.condition, functions))]

    def _unchanged(self, result: Result, name: str) -> Any:
        if name in self.numbers.arguments:
            return expression("{name}.clone()", name=name)
        return result.returned(self.subject, name, None)

    def _all_tensors(self) -> bool:
        return all(result.is_tensor for result in self.results)

    def _traced_body(self, arm: list[ast.stmt]) -> list[Any]:
        subject = self.subject
        if self.returns:
            jumps = [jump.value for jump in in_scope(arm) if isinstance(jump, ast.Return) and jump.value]
            copy = "tuple(" + COPY.format(tensor="t") + " for t in {tensor})" if self.is_tuple else COPY
            return [self._without_logs(arm, {value: expression(copy, tensor=value) for value in jumps})]
        copies, updated, renamed = [], [], self.numbers.counter_updates(subject, arm)
        for mutation in self.mutations:
            is_rebound = mutation.parameter in _rebound(arm)
            targets = f"{mutation.updated} = {mutation.parameter}" if is_rebound else mutation.parameter
            copies.append(statements(f"{targets} = {COPY}", tensor=mutation.parameter))
            updated.append(mutation.updated if is_rebound else mutation.parameter)
            paths = [n for n in in_scope(arm) if isinstance(n, ast.Attribute) and ast.unparse(n) == mutation.holder]
            renamed |= dict.fromkeys(paths, mutation.parameter)
        pairs = zip(self.results, self.names, strict=True)
        values = [self._returned_variable(result, name, arm) for result, name in pairs]
        return [*copies, self._without_logs(arm, renamed), statements("return {values}", values=[*values, *updated])]

    def _returned_variable(self, result: Result, name: str, arm: list[ast.stmt]) -> Any:
        if name in self.numbers.counters:
            return expression("{name}.clone()", name=name)
        return result.returned(self.subject, name, only_source(self.subject, name, arm))

    def _receiving(self, run: Any) -> list[Any]:
        """Return the statements that take the results of the call `run`, and write the changed tensors back."""
        if not self.mutations and len(self.results) == 1 or self.returns:
            return [self._finish(run if self.is_tuple else self.results[0].received(run))]
        holders = {mutation.holder for mutation in self.mutations}
        targets = [self.subject.fresh(f"next_{name}") if name in holders else name for name in self.names]
        code = [assignment([*targets, *(mutation.updated for mutation in self.mutations)], run)]
        code += [
            statements("{old}.copy_({new})", old=mutation.holder, new=mutation.updated) for mutation in self.mutations
        ]
        for name, target, result in zip(self.names, targets, self.results, strict=True):
            if target != name or result.needs_item:
                code.append(assignment([name], result.received(target)))
        return code


def _lambda_body(subject: Subject, results: list[Result], values: list[Inlined], is_tuple: bool = False) -> Any:
    codes = [
        value.code if value.is_branch and result.is_tensor else result.returned(subject, value.code, value.node)
        for result, value in zip(results, values, strict=True)
    ]
    return tuple_of(codes) if is_tuple else codes[0]


def _rebound(body: Sequence[ast.stmt]) -> set[str]:
    """Return the variables that get another object. `x += 1` keeps its tensor."""
    augmented = {node.target for node in in_scope(body) if isinstance(node, ast.AugAssign)}
    names = [node for node in in_scope(body) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return {name.id for name in names if name not in augmented}


def _is_assigned(subject: Subject, node: ast.expr) -> bool:
    parent = subject.parent(node)
    return isinstance(parent, ast.Assign) and all(isinstance(target, ast.Name) for target in parent.targets)


def _later_uses(subject: Subject, statement: ast.stmt) -> list[ast.Name]:
    """Return the reads of the variables that `statement` assigns, after it. In a loop, all of them."""
    names = assigned_names([statement])
    found = [node for node in subject.draft.parents if isinstance(node, ast.Name) and node.id in names]
    reads = [n for n in found if isinstance(n.ctx, ast.Load) or isinstance(subject.parent(n), ast.AugAssign)]
    return [node for node in reads if is_in_loop(subject, statement) or node.lineno > (statement.end_lineno or 0)]


def _is_exact_literal(node: ast.expr) -> bool:
    """Return whether it is a number that each floating dtype holds exactly, so that eager mode can use the tensor."""
    match node:
        case ast.Constant(int() | float() as number) | ast.UnaryOp(operand=ast.Constant(int() | float() as number)):
            return abs(number) < 256 and max(float(number).as_integer_ratio()) <= 256
    return False
