"""Runs a function's statements on what is known of its values, and collects the facts."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterable

from rewriter.analysis import contracts, data_dependence, libraries
from rewriter.analysis.expressions import Path
from rewriter.analysis.facts import Facts, Variables
from rewriter.analysis.helper_calls import HelperEvaluator
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.references import Nested
from rewriter.analysis.signatures import bind_arguments, parameters_of
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    NONE,
    NOTHING,
    UNBOUND,
    UNKNOWN,
    UNSURE,
    Kind,
    Mark,
    Place,
    Value,
    choose,
    container_of,
    join,
    reference,
)

MAX_PASSES, FRESH_DEPTH = 4, 2


@dataclasses.dataclass
class _Exits:
    """The ways out of the function and the loop that are being run."""

    result: Value = NOTHING
    decided_at: Place | None = None
    breaks: list[Path] = dataclasses.field(default_factory=list)
    continues: list[Path] = dataclasses.field(default_factory=list)


class Interpreter(HelperEvaluator):
    """Runs one function. A statement's handler returns whether control goes on to the next statement."""

    def run(self, arguments: dict[str, Value]) -> Facts:
        self._exits, self._running, self._branch = _Exits(), [self.facts.function], self.place(self.facts.function)
        self._depth, self._settled = 0, dict[ast.stmt, Variables]()
        self.facts.result = self._body(self.facts.function, arguments)
        # A nested function that is only handed on, or returned, runs with arguments that are not known.
        while pending := [node for node, was_called in self.nested.items() if not was_called]:
            node = pending[-1]
            assert isinstance(node, (ast.FunctionDef, ast.Lambda))
            arguments = bind_arguments(node.args, None, None)
            for parameter in parameters_of(node.args):
                own = self.program.decorated_receiver(self.unit) if parameter.arg == "self" else NOTHING
                arguments[parameter.arg] = own if own.kind else join(UNKNOWN, libraries.declared(parameter.annotation))
            variables = self._last_variables()
            with self.along(Path(variables, self.facts.excluded.get(node, frozenset()))):
                self.run_nested(node, {name: value.but(fed=True) for name, value in arguments.items()})
        return self.facts

    def _last_variables(self) -> dict[str, Value]:
        merged: dict[str, Value] = dict(self.path.variables)
        for variables in self.facts.after.values():
            merged |= {name: value for name, value in variables.items() if name not in merged}
        return merged

    def run_nested(self, node: ast.FunctionDef | ast.Lambda, arguments: dict[str, Value]) -> Value:
        self.nested[node] = True
        if node in self._running:
            return UNKNOWN
        outer, self._exits = self._exits, _Exits()
        self._running.append(node)  # type: ignore[arg-type]
        with self.along(self.path):
            result = self._body(node, arguments)
        self._running.pop()
        self._exits = outer
        return result

    def _body(self, node: ast.FunctionDef | ast.Lambda, arguments: dict[str, Value]) -> Value:
        own = {
            name: value if value.storage else value.but(storage=frozenset([name])) for name, value in arguments.items()
        }
        self.path = dataclasses.replace(self.path, variables={**self.path.variables, **own})
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body)
        if self.block(node.body):
            self._add_result(NONE)
        is_generator = any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in self.facts.values)
        return container_of(UNKNOWN) if is_generator and self._exits.result.only(Kind.NONE) else self._exits.result

    def _add_result(self, value: Value) -> None:
        exits = self._exits
        is_in_branch = self._branch != self.place(self.facts.function)
        if self.path.decided and exits.decided_at is None and is_in_branch:
            exits.decided_at = self._branch
        exits.result = choose(exits.result, value, exits.decided_at) if exits.decided_at else join(exits.result, value)

    def block(self, body: Iterable[ast.stmt]) -> bool:
        facts = self.facts
        for statement in body:
            self.statement = statement
            self.mark(statement)
            facts.before[statement] = _merged([facts.before.get(statement), self.path.variables])
            if not getattr(self, f"_{type(statement).__name__}", self._other_statement)(statement):
                return False
            facts.after[statement] = _merged([facts.after.get(statement), self.path.variables])
        return True

    def _branch_to(self, path: Path | None, body: list[ast.stmt]) -> Path | None:
        """Run `body` from `path`. Return the path at its end, or `None` if control does not get there."""
        if path is None:
            return None
        with self.along(path):
            return self.path if self.block(body) else None

    def _meet(self, start: Path, ends: Iterable[Path | None], deciding: ast.stmt | None = None) -> bool:
        """Go on from wherever the `ends` lead. Tensor values choose among them in the statement `deciding`."""
        paths = [path for path in ends if path is not None]
        if not paths:
            return False
        traced = [path for path in paths if not path.excluded >= self.program.tracers] or paths
        variables = dict(_merged([path.variables for path in paths]))
        if len(traced) < len(paths):  # What only eager mode computes is no tracer's concern.
            for name, value in _merged([path.variables for path in traced]).items():
                variables[name] = value.but(
                    kind=value.kind | variables[name].kind & ~DATA, constants=variables[name].constants
                )
        if deciding is not None and len(paths) > 1:
            either = functools.partial(choose, place=self.place(deciding))
            for name in assigned_names([deciding]):
                variables[name] = functools.reduce(either, (path.variables.get(name, UNBOUND) for path in paths))
        self.path = Path(variables, frozenset.intersection(*(path.excluded for path in paths)), start.decided)
        return True

    # Assignments

    def assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            is_new = value.may_be(ARRAYS | UNSURE | Kind.CONTAINER) and not value.storage
            self.bind(target.id, self.record(target, value.but(storage=frozenset([target])) if is_new else value))
        elif isinstance(target, (ast.Tuple, ast.List)):
            exact = value.items is not None and len(value.items) == len(target.elts)
            others = self.element(value.but(items=()) if exact else value)
            for index, part in enumerate(target.elts):
                self.assign(part, join(value.items[index], others) if exact and value.items else others)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, container_of(value))
        elif isinstance(target, ast.Attribute):
            owner, name = self.evaluate(target.value), self.attribute_name(target)
            self.record(target, value)
            if not self.call_setters(target, owner, name, value):
                self.store(target, target.value, name, value)
        elif isinstance(target, ast.Subscript):
            container = self.evaluate(target.value)
            self.evaluate(target.slice)
            self.record(target, value)
            if container.may_be(Kind.CONTAINER):
                self.grow(target.value, value)
            elif value.is_fed() and isinstance(target.value, ast.Name) and target.value.id in self.path.variables:
                self.bind(target.value.id, container.but(fed=True))

    def _Assign(self, node: ast.Assign) -> bool:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)
            value = self.facts.values.get(target, value) if len(node.targets) > 1 else value
        return True

    def _AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))
        return True

    def _AugAssign(self, node: ast.AugAssign) -> bool:
        old = self.evaluate(node.target)
        value = self.arithmetic(node.op, old, self.evaluate(node.value)).but(storage=old.storage)
        self.assign(node.target, value)
        return True

    def _Delete(self, node: ast.Delete) -> bool:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.bind(target.id, UNBOUND)
        return True

    def _Import(self, node: ast.Import | ast.ImportFrom) -> bool:
        for alias, name in self.unit.source.module.imported_by(node).items():
            self.bind(alias, self.program.resolver.imported(name))
        return True

    _ImportFrom = _Import

    def _FunctionDef(self, node: ast.FunctionDef) -> bool:
        self.nested.setdefault(node, False)
        self.bind(node.name, reference(Nested(node)))
        return True

    # Control flow

    def _Return(self, node: ast.Return) -> bool:
        self._add_result(NONE if node.value is None else self.as_traced(self.evaluate(node.value)))
        return False

    def _Raise(self, node: ast.Raise) -> bool:
        self._evaluate_message(node.exc)
        return False

    def _Assert(self, node: ast.Assert) -> bool:
        true, _ = self.split(node.test, self.test(node.test))
        self._evaluate_message(node.msg)
        self.path = dataclasses.replace(self.path, variables=(true or self.path).variables)
        return True

    def _evaluate_message(self, node: ast.expr | None) -> None:
        """Evaluate an error's message as eager code. It may read tensor values: a tracer stops here anyway."""
        if node is not None:
            with self.along(Path(self.path.variables, contracts.TRACERS)):
                self.evaluate(node)

    def _If(self, node: ast.If) -> bool:
        test = self.test(node.test)
        start, outer, decides = self.path, self._branch, self.decides(node.test, test)
        true, false = self.split(node.test, test)
        if decides:
            self._branch = self.place(node)
        self.branches += (node,)
        ends = [self._branch_to(true, node.body), self._branch_to(false, node.orelse)]
        self._branch, self.branches = outer, self.branches[:-1]
        return self._meet(start, ends, node if decides else None)

    def _For(self, node: ast.For | ast.While) -> bool:
        exits, start = self._exits, self.path
        outer = exits.breaks, exits.continues
        items = self.evaluate(node.iter) if isinstance(node, ast.For) else NOTHING
        element = data_dependence.loop_element(items, self.element(items))
        # Each pass of an outer loop runs this one again. Deep in a nest it goes on from where it settled.
        self._depth += 1
        if self._depth > FRESH_DEPTH and node in self._settled:
            self.path = dataclasses.replace(start, variables=_merged([start.variables, self._settled[node]]))
        was_long = self.is_in_long_loop
        self.is_in_long_loop |= Mark.LONG in items.marks
        for _ in range(MAX_PASSES):
            exits.breaks, exits.continues, head = [], [], self.path
            if isinstance(node, ast.For):
                done: Path | None = head
                self.assign(node.target, element if element.kind else UNKNOWN)
                decides = data_dependence.is_uneven(items)
                inside: Path | None = dataclasses.replace(self.path, decided=self.path.decided or decides)
            else:
                test = self.test(node.test)
                decides, (inside, done) = self.decides(node.test, test), self.split(node.test, test)
            end = self._branch_to(inside, node.body)
            decides |= not start.decided and any(path.decided for path in (*exits.breaks, *exits.continues))
            self._meet(start, [head, end, *exits.continues], node if decides else None)
            if self.path.variables == head.variables:
                break
        self.is_in_long_loop, self._settled[node] = was_long, self.path.variables
        self._depth -= 1
        breaks, (exits.breaks, exits.continues) = exits.breaks, outer
        end = self._branch_to(done and dataclasses.replace(self.path, decided=start.decided or decides), node.orelse)
        return self._meet(start, [end, *breaks], node if decides else None)

    _While = _For

    def _Break(self, node: ast.Break) -> bool:
        self._exits.breaks.append(self.path)
        return False

    def _Continue(self, node: ast.Continue) -> bool:
        self._exits.continues.append(self.path)
        return False

    def _With(self, node: ast.With) -> bool:
        for item in node.items:
            self.evaluate(item.context_expr)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, UNKNOWN)
        return self.block(node.body)

    def _Try(self, node: ast.Try) -> bool:
        start = self.path
        end = self._branch_to(start, node.body)
        caught = Path(_merged([start.variables, end.variables if end else None]), start.excluded, start.decided)
        ends = [self._branch_to(end, node.orelse)]
        for handler in node.handlers:
            variables = {**caught.variables, handler.name: UNKNOWN} if handler.name else caught.variables
            ends.append(self._branch_to(dataclasses.replace(caught, variables=variables), handler.body))
        goes_on = self._meet(start, ends)
        return self.block(node.finalbody) and goes_on

    def _Match(self, node: ast.Match) -> bool:
        self.evaluate(node.subject)
        for name in assigned_names(case.pattern for case in node.cases):
            self.bind(name, UNKNOWN)
        start = self.path
        return self._meet(start, [start, *(self._branch_to(start, case.body) for case in node.cases)])

    def _other_statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Expr):
            self.evaluate(node.value)
        elif isinstance(node, (ast.ClassDef, ast.AsyncFunctionDef)):
            self.bind(node.name, UNKNOWN)
        return True


def _merged(snapshots: list[dict[str, Value] | None]) -> dict[str, Value]:
    present = [variables for variables in snapshots if variables is not None]
    first = present[0]
    if all(variables is first for variables in present):
        return first
    for other in present[1:]:
        first = {name: join(first.get(name, UNBOUND), other.get(name, UNBOUND)) for name in first | other}
    return first
