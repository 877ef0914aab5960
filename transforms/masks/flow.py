"""Follows a dropped mask from its shortcut to every use: through assignments, tuples, calls and returns."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.program import Unit, names_overlap
from rewriter.analysis.references import Function, Instance
from rewriter.analysis.signatures import argument_nodes, parameters_of
from rewriter.analysis.values import UNSURE, Kind
from rewriter.transforms.masks.comparison import Answered, Rejoined, Runs, Together
from rewriter.transforms.masks.dropped import (
    CLASS,
    Carried,
    Condition,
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
    """Whether the model computes the same in both `runs`, which part at `shortcut`."""
    try:
        _leave(_Walk(runs.eager.scope, runs.eager.algebra.has_half_precision, origins={shortcut: runs}))
    except (Differs, Undecided, Raises):
        return False
    return True


def _leave(walk: _Walk) -> None:
    """Walk a function, and then each caller that gets a dropped mask from it."""
    unit, program = walk.scope.unit, walk.scope.program
    if not (result := renamed(walk.function({}), {})):
        return
    if unit.is_root or not unit.callers:
        raise Differs
    for caller in unit.callers:
        scope = walk.scope_of(caller)
        sites = [n for n in scope.facts.callees if any(u is unit for _, u in callee_units(program, scope.facts, n))]
        if not sites:
            raise Differs
        _leave(_Walk(scope, walk.has_half_precision, walk.depth + 1, results=dict.fromkeys(sites, result)))


@dataclasses.dataclass
class _Walk:
    """Both runs of one function, in step. Each method raises `Differs` at a use that may tell them apart."""

    scope: Scope
    has_half_precision: bool
    depth: int = 0
    origins: dict[Branch, Runs] = dataclasses.field(default_factory=dict)
    """The shortcut, if it is in this function."""
    results: dict[ast.AST, Carried] = dataclasses.field(default_factory=dict)
    """The calls that return a dropped mask."""
    _result: Carried = None
    _jumps: Variables | None = None
    _carriers: set[str] = dataclasses.field(default_factory=set)
    _reached: set[ast.AST] = dataclasses.field(default_factory=set)

    def scope_of(self, unit: Unit) -> Scope:
        if unit.facts is None or self.depth >= MAX_CALL_DEPTH:
            raise Differs
        return Scope(self.scope.program, unit, unit.facts)

    def function(self, arguments: Variables) -> Carried:
        body = self.scope.node.body
        self._carriers.update(arguments)
        self._block(body, arguments)
        # A closure reads its variables when it is called, which may be at any later time.
        closures = [node for statement in body for node in ast.walk(statement) if isinstance(node, _CLOSURES)]
        if self._carriers.intersection(read_names(closures)) or {*self.origins, *self.results} - self._reached:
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
        """The tracer's mask may share memory with another variable, through which it could stop being uniform."""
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
                self._unused([item.context_expr for item in items], variables)
                return self._block(body, variables)
            case ast.Assign(targets, value):
                carried = self._carried(value, variables)
                return functools.reduce(lambda known, target: self._assign(target, carried, known), targets, variables)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._assign(target, self._carried(value, variables), variables)
            case ast.Return(value):
                self._result = either(self._result, self._carried(value, variables) if value else None)
                return None
            case ast.Break() | ast.Continue():
                self._jumps = merged(self._jumps, variables)
                return None
            case ast.Assert(test) if name := self._tested(test, variables):
                list(self._runs(node, name, variables).on_each_path(lambda runs: runs.check(node)))
            case ast.Expr(value):
                self._carried(value, variables)
            case ast.FunctionDef() | ast.ClassDef():
                pass
            case _:
                # Inside `try` or `match`, an assignment or a return is not followed.
                if variables.keys() & {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}:
                    raise Differs
        return None if isinstance(node, ast.Raise) else variables

    def _assign(self, target: ast.expr, carried: Carried, variables: Variables) -> Variables:
        if isinstance(target, ast.Name):
            self._carriers.update([target.id] if carried else [])
            return rebound(variables, target.id, carried)
        if isinstance(target, (ast.Tuple, ast.List)):
            parts = carried or (None,) * len(target.elts)
            if not isinstance(parts, tuple) or len(parts) != len(target.elts):
                raise Differs
            for inner, part in zip(target.elts, parts, strict=True):
                variables = self._assign(inner, part, variables)
            return variables
        if carried:
            raise Differs
        self._unused(ast.iter_child_nodes(target), variables)
        return variables

    def _loop(self, node: ast.For | ast.While, variables: Variables) -> Variables | None:
        outer, head = self._jumps, None
        while variables != head:
            head, self._jumps = variables, None
            self._unused([node.iter if isinstance(node, ast.For) else node.test], head)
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
            for name, carried in outcome.variables.items():
                end = self._assign(ast.Name(name), carried, end)
            ends.append(end)
        if parted:
            self._check_copies(node)
        return merged(*ends)

    def _check_copies(self, node: ast.If) -> None:
        """`x = x * ones` makes a copy, so a later write to `x` no longer reaches what shared its memory."""
        scope, before = self.scope, self.scope.facts.before.get(node, {})
        returned = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Return) and inner.value]
        shared: set[Any] = set()
        for name in before.keys() & {*assigned_names([node]), *read_names(returned)}:
            others = frozenset().union(*(value.storage for other, value in before.items() if other != name))
            shared |= {token for token in before[name].storage if isinstance(token, str) or token in others}
        rest = scope.later(node)
        if any(shared & scope.mutated_by(statement) for statement in (scope.node.body if rest is None else rest)):
            raise Differs
        for caller in scope.unit.callers if shared & scope.facts.result.storage else ():
            outer = self.scope_of(caller)
            for site in outer.facts.callees:
                if any(unit is scope.unit for _, unit in callee_units(scope.program, outer.facts, site)):
                    storage = outer.facts.value(site).storage
                    if any(
                        storage & outer.mutated_by(s) for s in outer.later(outer.statement_of(site)) or outer.node.body
                    ):
                        raise Differs

    # Branches

    def _branch(self, node: Branch, variables: Variables) -> tuple[dict[bool, Variables], list[Rejoined | Answered]]:
        """The variables in each arm when both runs take it, and the outcomes when they part."""
        arms = {truth: self._narrowed(node.test, truth, variables) for truth in (True, False)}
        name = self._tested(node.test, variables)
        if node in self.origins:
            self._reached.add(node)
            if variables.keys() & set(read_names([node])):
                raise Differs
            runs = self.origins[node]
        elif name is None:
            self._unused([node.test], variables)
            return arms, []
        else:
            runs = self._runs(node, name, variables)
        outcomes = list(runs.on_each_path(lambda pair: pair.branch(node)))
        for truth in (truth for truth in arms if Together(truth) not in outcomes):
            arms[truth] = {other: carried for other, carried in arms[truth].items() if other != name}
        return arms, [outcome for outcome in outcomes if not isinstance(outcome, Together)]

    def _tested(self, test: ast.expr, variables: Variables) -> str | None:
        """The variable with a dropped mask that `test` reads."""
        return next((name for name in read_names([test]) if name in variables), None)

    def _runs(self, node: ast.AST, name: str, variables: Variables) -> Runs:
        """The runs in which `name` differs. Whether other variables do too is not known, so they cannot be read."""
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
        """Whether no forward pass writes an attribute of this name."""
        return not any(
            names_overlap(name, attribute) for names in self.scope.program.stored.values() for name in names
        )

    # Expressions

    def _unused(self, nodes: Iterable[ast.AST], variables: Variables) -> None:
        if any(self._carried(node, variables) for node in nodes):
            raise Differs

    def _carried(self, node: ast.AST, variables: Variables) -> Carried:
        self._reached.add(node)
        match node:
            case ast.Name(name):
                return variables.get(name)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                parts = tuple(self._carried(item, variables) for item in items)
                return parts if any(parts) else None
            case ast.Subscript(owner, ast.Constant(int(index))):
                whole = self._carried(owner, variables)
                if whole and not (isinstance(whole, tuple) and index < len(whole)):
                    raise Differs
                return whole[index] if isinstance(whole, tuple) else None
            case ast.IfExp():
                arms, parted = self._branch(node, variables)
                values = [self._carried(node.body if truth else node.orelse, inside) for truth, inside in arms.items()]
                return functools.reduce(either, [*values, *(o.result for o in parted if isinstance(o, Answered))])
            case ast.Call():
                return either(self._call(node, variables), self.results.get(node))
            case ast.FunctionDef() | ast.Lambda():
                return None
        self._unused(ast.iter_child_nodes(node), variables)
        return self.results.get(node)

    def _call(self, node: ast.Call, variables: Variables) -> Carried:
        if attention_called(self.scope, node) and (name := self._tested(node, variables)):
            outcomes = self._runs(node, name, variables).on_each_path(lambda runs: runs.expression(node))
            return functools.reduce(either, (outcome.result for outcome in outcomes), None)
        self._unused([node.func], variables)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        given: dict[ast.expr, Carried] = {
            argument: carried for argument in arguments if (carried := self._carried(argument, variables))
        }
        if not given:
            return None
        if ast.unparse(node.func).rpartition(".")[2] in contracts.CHECKPOINTERS and node.args:
            node = ast.Call(node.args[0], node.args[1:], node.keywords)
        callee = node.func
        callee = callee.value if isinstance(callee, ast.Attribute) and callee.attr == "__call__" else callee
        results = [self._enter(function, node, owner, given) for function, owner in self._functions(callee)]
        return functools.reduce(either, results)

    def _functions(self, callee: ast.expr) -> Iterator[tuple[Function, ast.expr | None]]:
        """Every function that a call may run, and the expression for its receiver."""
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
        self, function: Function, call: ast.Call, owner: ast.expr | None, given: dict[ast.expr, Carried]
    ) -> Carried:
        unit = self.scope.program.unit_of(function.layers[-1].source) if function.layers else None
        if unit is None:
            raise Differs
        signature, is_bound = unit.source.node.args, function.receiver is not None
        parameters = {argument: name for name, argument in argument_nodes(signature, call, is_bound).items()}
        names = {owner.id: parameters_of(signature)[0].arg} if is_bound and isinstance(owner, ast.Name) else {}

        def if_possible(known: frozenset[Condition]) -> frozenset[Condition] | None:
            tests = [c for c in known if c.attribute == CLASS and c.owner in names]
            return (
                None if any(self._is_instance(function.receiver, c.value) == (not c.holds) for c in tests) else known
            )

        passed = {node: kept for node, carried in given.items() if (kept := with_conditions(carried, if_possible))}
        if passed.keys() - parameters.keys():
            raise Differs
        arguments = {parameters[node]: renamed(carried, names) for node, carried in passed.items()}
        walk = _Walk(self.scope_of(unit), self.has_half_precision, self.depth + 1)
        return renamed(walk.function(arguments), {}) if arguments else None

    def _is_instance(self, receiver: Any, cls: Any) -> bool | None:
        """`None` if that is not known."""
        own, resolver = getattr(receiver, "cls", None), self.scope.program.resolver
        if isinstance(own, type):
            live = getattr(cls, "cls", cls)
            return issubclass(own, live) if isinstance(live, type) else None
        return cls in resolver.lineage(own) if hasattr(resolver, "lineage") and type(own) is type(cls) else None
