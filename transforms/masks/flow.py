"""Follows a dropped mask from its shortcut to every use: through assignments, tuples, calls and returns."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.program import Unit, names_overlap
from rewriter.analysis.references import Function, Instance
from rewriter.analysis.signatures import argument_nodes, parameters_of
from rewriter.analysis.values import UNSURE, Kind
from rewriter.transforms.masks.comparison import Answered, Rejoined, Runs, Together
from rewriter.transforms.masks.dropped import (
    CLASS,
    Condition,
    Difference,
    Dropped,
    Variables,
    either,
    merged,
    narrowed,
    rebound,
    renamed,
    with_conditions,
)
from rewriter.transforms.masks.execution import UNREADABLE, Differs, Execution, Raises, Undecided, attention_called
from rewriter.transforms.masks.history import Scope
from rewriter.transforms.masks.terms import NONE, Algebra, Term

MAX_CALL_DEPTH = 16
_CLOSURES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
Branch = ast.If | ast.IfExp


def agree_everywhere(shortcut: Branch, runs: Runs) -> bool:
    """Return whether the model computes the same in both `runs`, which part at `shortcut`."""
    try:
        _walk_outwards(_Walk(runs.eager.scope, runs.eager.algebra.has_half_precision, origins={shortcut: runs}))
    except (Differs, Undecided, Raises):
        return False
    return True


def _walk_outwards(walk: _Walk) -> None:
    """Walk a function, and then each caller that gets a dropped mask from it."""
    unit = walk.scope.unit
    if not (result := renamed(walk.function({}), {})):
        return
    if unit.is_root or not unit.callers:
        raise Differs
    for caller in unit.callers:
        scope = walk.scope_of(caller)
        if not (sites := scope.calls_to(unit)):
            raise Differs
        _walk_outwards(_Walk(scope, walk.has_half_precision, walk.depth + 1, results=dict.fromkeys(sites, result)))


@dataclasses.dataclass
class _Walk:
    """Both runs of one function, in step. Each method raises `Differs` at a use that may tell them apart."""

    scope: Scope
    has_half_precision: bool
    depth: int = 0
    origins: dict[Branch, Runs] = dataclasses.field(default_factory=dict)
    """The shortcut, if it is in this function."""
    results: dict[ast.AST, Difference] = dataclasses.field(default_factory=dict)
    """The calls that return a dropped mask."""
    _result: Difference = None
    _jumps: Variables | None = None
    _holders: set[str] = dataclasses.field(default_factory=set)
    """The variables that differ at any time."""
    _reached: set[ast.AST] = dataclasses.field(default_factory=set)

    def scope_of(self, unit: Unit) -> Scope:
        if unit.facts is None or self.depth >= MAX_CALL_DEPTH:
            raise Differs
        return Scope(self.scope.program, unit, unit.facts)

    def function(self, arguments: Variables) -> Difference:
        """Walk the function with these differences in its arguments, and return how its result differs."""
        body = self.scope.node.body
        self._holders.update(arguments)
        self._block(body, arguments)
        # A closure reads its variables when it is called, which may be at any later time.
        closures = [node for statement in body for node in ast.walk(statement) if isinstance(node, _CLOSURES)]
        if self._holders.intersection(read_names(closures)) or {*self.origins, *self.results} - self._reached:
            raise Differs
        return self._result

    # Statements

    def _block(self, body: Sequence[ast.stmt], variables: Variables | None) -> Variables | None:
        for statement in body:
            if variables is not None:
                self._check_unchanged(statement, variables)
                variables = self._statement(statement, variables)
        return variables

    def _check_unchanged(self, statement: ast.stmt, variables: Variables) -> None:
        """Raise if the statement may write to the tracer's mask, through any variable: it must stay uniform."""
        for name in variables:
            if self.scope.value_before(name, statement).storage & self.scope.mutated_by(statement):
                raise Differs

    def _statement(self, node: ast.stmt, variables: Variables) -> Variables | None:
        match node:
            case ast.If():
                return self._if(node, variables)
            case ast.For() | ast.While():
                return self._loop(node, variables)
            case ast.With(items, body):
                self._require_same([item.context_expr for item in items], variables)
                return self._block(body, variables)
            case ast.Assign(targets, value):
                difference = self._difference(value, variables)
                for target in targets:
                    variables = self._assign(target, difference, variables)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._assign(target, self._difference(value, variables), variables)
            case ast.Return(value):
                self._result = either(self._result, self._difference(value, variables) if value else None)
                return None
            case ast.Break() | ast.Continue():
                self._jumps = merged(self._jumps, variables)
                return None
            case ast.Assert(test) if name := self._tested(test, variables):
                list(self._runs(node, name, variables).on_each_path(lambda runs: runs.check(node)))
            case ast.Expr(value):
                self._difference(value, variables)
            case ast.FunctionDef() | ast.ClassDef():
                pass
            case _:
                # Inside `try` or `match`, an assignment or a return is not followed.
                if variables.keys() & {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}:
                    raise Differs
        return None if isinstance(node, ast.Raise) else variables

    def _assign(self, target: ast.expr, difference: Difference, variables: Variables) -> Variables:
        if isinstance(target, ast.Name):
            if difference:
                self._holders.add(target.id)
            return rebound(variables, target.id, difference)
        if isinstance(target, (ast.Tuple, ast.List)):
            parts = difference or (None,) * len(target.elts)
            if not isinstance(parts, tuple) or len(parts) != len(target.elts):
                raise Differs
            for inner, part in zip(target.elts, parts, strict=True):
                variables = self._assign(inner, part, variables)
            return variables
        if difference:
            raise Differs
        self._require_same(ast.iter_child_nodes(target), variables)
        return variables

    def _loop(self, node: ast.For | ast.While, variables: Variables) -> Variables | None:
        outer, head = self._jumps, None
        while variables != head:
            head, self._jumps = variables, None
            self._require_same([node.iter if isinstance(node, ast.For) else node.test], head)
            inside = self._assign(node.target, None, head) if isinstance(node, ast.For) else head
            end = self._block(node.body, inside)
            variables = merged(head, end, self._jumps) or {}
        self._jumps = outer
        return merged(variables, self._block(node.orelse, variables))

    def _if(self, node: ast.If, variables: Variables) -> Variables | None:
        arms, parted = self._branch(node, variables)
        ends = [self._block(node.body if truth else node.orelse, inside) for truth, inside in arms.items()]
        for outcome in parted:
            if isinstance(outcome, Answered):
                self._result = either(self._result, outcome.result)
                continue
            end = variables
            for name, difference in outcome.variables.items():
                end = self._assign(ast.Name(name), difference, end)
            ends.append(end)
        if parted:
            self._check_copies(node)
        return merged(*ends)

    def _check_copies(self, node: ast.If) -> None:
        """Raise if a later write would show that the general path, as in `x = x * ones`, has made a copy of `x`."""
        scope, before = self.scope, self.scope.facts.before.get(node, {})
        returned = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Return) and inner.value]
        shared: set[Any] = set()
        for name in before.keys() & {*assigned_names([node]), *read_names(returned)}:
            others = frozenset().union(*(value.storage for other, value in before.items() if other != name))
            shared |= {token for token in before[name].storage if isinstance(token, str) or token in others}
        rest = scope.later(node)
        if any(shared & scope.mutated_by(statement) for statement in (scope.node.body if rest is None else rest)):
            raise Differs
        if not shared & scope.facts.result.storage:
            return
        for outer in map(self.scope_of, scope.unit.callers):
            for site in outer.calls_to(scope.unit):
                later = outer.later(outer.statement_of(site)) or outer.node.body
                if any(outer.facts.value(site).storage & outer.mutated_by(statement) for statement in later):
                    raise Differs

    # Branches

    def _branch(self, node: Branch, variables: Variables) -> tuple[dict[bool, Variables], list[Rejoined | Answered]]:
        """Return the variables in each arm when both runs take it, and the outcomes when they part."""
        arms = {truth: self._narrowed(node.test, truth, variables) for truth in (True, False)}
        name = self._tested(node.test, variables)
        if node in self.origins:
            self._reached.add(node)
            if variables.keys() & set(read_names([node])):
                raise Differs
            runs = self.origins[node]
        elif name is None:
            self._require_same([node.test], variables)
            return arms, []
        else:
            runs = self._runs(node, name, variables)
        outcomes = list(runs.on_each_path(lambda pair: pair.branch(node)))
        for truth in (truth for truth in arms if Together(truth) not in outcomes):
            arms[truth] = {other: difference for other, difference in arms[truth].items() if other != name}
        return arms, [outcome for outcome in outcomes if not isinstance(outcome, Together)]

    def _tested(self, test: ast.expr, variables: Variables) -> str | None:
        """Return the variable with a dropped mask that `test` reads."""
        return next((name for name in read_names([test]) if name in variables), None)

    def _runs(self, node: ast.AST, name: str, variables: Variables) -> Runs:
        """Return the runs in which `name` differs. Other variables may differ too, so they cannot be read."""
        dropped, mask = variables[name], Term("variable", label=(name, None))
        if not isinstance(dropped, Dropped):
            raise Differs
        algebra, start = Algebra(self.has_half_precision, {mask: dropped.fill}), self.scope.statement_of(node)
        others = dict.fromkeys(variables, UNREADABLE)
        return Runs(*(Execution(self.scope, start, algebra, variables=others | {name: term}) for term in (NONE, mask)))

    def _narrowed(self, test: ast.expr, truth: bool, variables: Variables) -> Variables:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._narrowed(operand, not truth, variables)
            case ast.Compare(
                ast.Attribute(ast.Name(owner), name), [ast.Eq() | ast.NotEq() as operator], [ast.Constant(value)]
            ) if self._is_fixed(name):
                return narrowed(variables, Condition(owner, name, value, truth == isinstance(operator, ast.Eq)))
            case ast.Call(function, [ast.Name(owner), cls]) if (
                self.scope.facts.external(function) == "builtins.isinstance"
            ):
                if len(classes := self.scope.facts.value(cls).references) == 1:
                    return narrowed(variables, Condition(owner, CLASS, next(iter(classes)), truth))
        return variables

    def _is_fixed(self, attribute: str) -> bool:
        """Return whether no forward pass writes an attribute of this name."""
        stored = self.scope.program.stored.values()
        return not any(names_overlap(name, attribute) for names in stored for name in names)

    # Expressions

    def _require_same(self, nodes: Iterable[ast.AST], variables: Variables) -> None:
        if any(self._difference(node, variables) for node in nodes):
            raise Differs

    def _difference(self, node: ast.AST, variables: Variables) -> Difference:
        self._reached.add(node)
        match node:
            case ast.Name(name):
                return variables.get(name)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                parts = tuple(self._difference(item, variables) for item in items)
                return parts if any(parts) else None
            case ast.Subscript(owner, ast.Constant(int(index))):
                whole = self._difference(owner, variables)
                if whole and not (isinstance(whole, tuple) and index < len(whole)):
                    raise Differs
                return whole[index] if isinstance(whole, tuple) else None
            case ast.IfExp():
                arms, parted = self._branch(node, variables)
                values = [self._difference(node.body if truth else node.orelse, arms[truth]) for truth in arms]
                return functools.reduce(either, [*values, *(o.result for o in parted if isinstance(o, Answered))])
            case ast.Call():
                return either(self._call(node, variables), self.results.get(node))
            case ast.FunctionDef() | ast.Lambda():
                return None
        self._require_same(ast.iter_child_nodes(node), variables)
        return self.results.get(node)

    def _call(self, node: ast.Call, variables: Variables) -> Difference:
        if attention_called(self.scope, node) and (name := self._tested(node, variables)):
            outcomes = self._runs(node, name, variables).on_each_path(lambda runs: runs.expression(node))
            return functools.reduce(either, (outcome.result for outcome in outcomes), None)
        self._require_same([node.func], variables)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        given: dict[ast.expr, Difference] = {a: found for a in arguments if (found := self._difference(a, variables))}
        if not given:
            return None
        if ast.unparse(node.func).rpartition(".")[2] in contracts.CHECKPOINTERS and node.args:
            node = ast.Call(node.args[0], node.args[1:], node.keywords)
        callee = node.func
        callee = callee.value if isinstance(callee, ast.Attribute) and callee.attr == "__call__" else callee
        results = [self._enter(function, node, owner, given) for function, owner in self._functions(callee)]
        return functools.reduce(either, results)

    def _functions(self, callee: ast.expr) -> Iterator[tuple[Function, ast.expr | None]]:
        """Yield every function that a call may run, and the expression for its receiver."""
        value = self.scope.facts.value(callee)
        if value.may_be(UNSURE) or not value.references:
            raise Differs
        for target in value.references:
            if isinstance(target, Function):
                yield target, callee.value if isinstance(callee, ast.Attribute) else None
                continue
            is_module = isinstance(target, Instance) and target.is_module
            forward = self.scope.program.resolver.attribute(target, "forward") if is_module else None
            if forward is None or not forward.only(Kind.STATIC) or not forward.references:
                raise Differs
            for function in forward.references:
                if not isinstance(function, Function):
                    raise Differs
                yield function, callee

    def _enter(
        self, function: Function, call: ast.Call, owner: ast.expr | None, given: dict[ast.expr, Difference]
    ) -> Difference:
        """Walk a callee with the `given` differences in its arguments, and return how its result differs."""
        unit = self.scope.program.unit_of(function.layers[-1].source) if function.layers else None
        if unit is None:
            raise Differs
        signature, is_bound = unit.source.node.args, function.receiver is not None
        parameters = {argument: name for name, argument in argument_nodes(signature, call, is_bound).items()}
        names = {owner.id: parameters_of(signature)[0].arg} if is_bound and isinstance(owner, ast.Name) else {}

        def if_possible(known: frozenset[Condition]) -> frozenset[Condition] | None:
            tests = [c for c in known if c.attribute == CLASS and c.owner in names]
            is_ruled_out = any(self._is_instance(function.receiver, c.value) == (not c.holds) for c in tests)
            return None if is_ruled_out else known

        passed = {node: kept for node, found in given.items() if (kept := with_conditions(found, if_possible))}
        if passed.keys() - parameters.keys():
            raise Differs
        arguments = {parameters[node]: renamed(difference, names) for node, difference in passed.items()}
        walk = _Walk(self.scope_of(unit), self.has_half_precision, self.depth + 1)
        return renamed(walk.function(arguments), {}) if arguments else None

    def _is_instance(self, receiver: Any, cls: Any) -> bool | None:
        """Return whether `receiver` is an instance of `cls`, or `None` if that is not known."""
        own, resolver = getattr(receiver, "cls", None), self.scope.program.resolver
        if isinstance(own, type):
            live = getattr(cls, "cls", cls)
            return issubclass(own, live) if isinstance(live, type) else None
        return cls in resolver.lineage(own) if hasattr(resolver, "lineage") and type(own) is type(cls) else None
