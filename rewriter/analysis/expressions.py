"""Evaluates expressions to what is known of them."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rewriter.analysis import contracts, data_dependence, helpers, libraries
from rewriter.analysis.facts import Facts, Variables
from rewriter.analysis.references import Config, External, Function, Instance, Nested
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    HOST,
    NONE,
    NOTHING,
    NUMBERS,
    STATIC,
    UNKNOWN,
    UNSURE,
    Kind,
    Mark,
    Place,
    Value,
    choose,
    constant,
    container_of,
    join,
    join_all,
    reference,
    tuple_of,
)
from rewriter.sources.module import mangled

if TYPE_CHECKING:
    from rewriter.analysis.program import Program, Unit

_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: lambda a, b: type(a) is type(b) and a == b,
    ast.IsNot: lambda a, b: type(a) is not type(b) or a != b,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}


@dataclasses.dataclass(frozen=True)
class Path:
    """What holds on one way through a function."""

    variables: Variables
    excluded: frozenset[str] = frozenset()
    decided: bool = False
    """Whether tensor values decide that this way is taken."""


class Evaluator:
    """The base of `statements.Interpreter`. The classes between them add attribute writes, calls and helpers."""

    def __init__(self, program: Program, unit: Unit, facts: Facts, origins: list[int] | None) -> None:
        self.program, self.unit, self.facts, self.origins = program, unit, facts, origins
        self.path = Path({}, unit.excluded)
        self.nested: dict[ast.AST, bool] = {}
        """Each nested function, and whether a call to it was seen."""

    def assign(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    def call_property(self, node: ast.AST, function: Function) -> Value:
        raise NotImplementedError

    def place(self, node: Any) -> Place:
        return self.unit.source.module.path, node.lineno if self.origins is None else self.origins[node.lineno]

    def bind(self, name: str, value: Value) -> None:
        self.path = Path({**self.path.variables, name: value}, self.path.excluded, self.path.decided)

    @contextlib.contextmanager
    def along(self, path: Path) -> Iterator[None]:
        before, self.path = self.path, path
        try:
            yield
        finally:
            self.path = before

    def as_traced(self, value: Value) -> Value:
        """Return `value`, or a static one on a path that only eager mode takes, which is no tracer's concern."""
        is_eager = self.path.excluded >= self.program.tracers and not self.unit.excluded >= self.program.tracers
        return Value(Kind.STATIC) if is_eager and value.may_be(DATA) else value

    def mark(self, node: ast.AST) -> None:
        """Note which tracers the guards keep away from `node`, on every path that reaches it."""
        excluded = self.facts.excluded
        excluded[node] = excluded[node] & self.path.excluded if node in excluded else self.path.excluded

    def record(self, node: ast.AST, value: Value) -> Value:
        self.mark(node)
        self.facts.values[node] = join(self.facts.values.get(node, NOTHING), value)
        return value

    def evaluate(self, node: ast.expr) -> Value:
        handler = getattr(self, f"_{type(node).__name__}", self._other)
        return self.record(node, data_dependence.refined(node, handler(node), self.facts))

    # Tests

    def test(self, node: ast.expr) -> Value:
        """Evaluate an expression whose truth is asked for."""
        value = self.record(node, self._BoolOp(node, True)) if isinstance(node, ast.BoolOp) else self.evaluate(node)
        if isinstance(node, ast.BoolOp):
            parts = [part for part in node.values if part in self.facts.tests]
            decided, guess = bool(parts), all(part in self.facts.guesses for part in parts)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            decided, guess = node.operand in self.facts.tests, node.operand in self.facts.guesses
        else:
            # `if cache:` and `if mask:` ask whether something was passed, whatever its annotation says.
            is_bare = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
            presence = is_bare and value.may_be(Kind.NONE | Kind.CONTAINER) and not value.may_be(Kind.HOST)
            sure = (value.may_be(DATA) and not presence) or (value.may_be(UNSURE | DATA) and self._seen_tested(node))
            sure = sure or Mark.UNEVEN in value.marks
            guess = not sure and value.may_be(Kind.INPUT) and not presence
            decided = sure or guess
        if decided and "compile" in self.path.excluded:
            if not guess:
                self.facts.guarded_tests.add(node)
        elif decided:
            self.facts.tests.add(node)
            if guess:
                self.facts.guesses.add(node)
            else:
                self.facts.guesses.discard(node)
        return value

    def _seen_tested(self, node: ast.expr) -> bool:
        return self.place(node) in self.program.evidence.tested

    def split(self, node: ast.expr, value: Value) -> tuple[Path | None, Path | None]:
        """Return the paths on which the evaluated test `node` is true and false, with `None` for an impossible one."""
        known = value.known_truth() if self.program.resolver.is_live or isinstance(node, ast.Constant) else None
        decided = self.path.decided or self.decides(node, value)
        true, false = (
            Path(
                self._narrowed(node, side, self.path.variables),
                self.path.excluded | kept_away - contracts.EAGER,
                decided,
            )
            for side, kept_away in ((True, value.false_under), (False, value.true_under))
        )
        return None if known is False else true, None if known is True else false

    def decides(self, node: ast.expr, value: Value) -> bool:
        """Return whether a compiled model has to choose by tensor values here."""
        return node in self.facts.tests and "compile" not in value.false_under | value.true_under

    def _narrowed(self, node: ast.expr, truth: bool, variables: Variables) -> Variables:
        """Return `variables`, given that a test for `None` or for a type has the answer `truth`."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._narrowed(node.operand, not truth, variables)
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) == truth:
            for part in node.values:
                variables = self._narrowed(part, truth, variables)
            return variables
        subject, kind = None, Kind.NONE
        match node:
            case ast.Compare(ast.Name() as name, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                subject, truth = name, truth == isinstance(op, ast.Is)
            case ast.Call(func=function, args=[ast.Name() as name, *rest]):
                callee = self.facts.external(function)
                if callee in helpers.NONE_TESTS:
                    subject, truth = name, truth == helpers.NONE_TESTS[callee]
                elif callee == "torch.is_tensor" or (callee == "builtins.isinstance" and self._is_tensor_class(rest)):
                    subject, kind = name, ARRAYS
                elif callee == "builtins.isinstance" and truth and ast.unparse(rest[0]) in ("int", "float", "str"):
                    subject, kind, truth = name, ARRAYS | UNSURE | Kind.CONTAINER | Kind.NONE, False
        if subject is None or subject.id not in variables:
            return variables
        value = variables[subject.id]
        if truth and kind is Kind.NONE:
            value = NONE.but(optional=value.optional)
        elif truth:
            value = Value(value.kind & ARRAYS or Kind.TENSOR, fed=value.fed, storage=value.storage)
        elif value.kind:
            options = None if value.constants is None else value.constants - ({None} if Kind.NONE in kind else set())
            value = value.but(kind=value.kind & ~kind or Kind.STATIC, constants=options or None)
        return {**variables, subject.id: value}

    def _is_tensor_class(self, nodes: list[ast.expr]) -> bool:
        return bool(nodes) and self.facts.external(nodes[0]) == "torch.Tensor"

    # Names, attributes and items

    def _Name(self, node: ast.Name) -> Value:
        if node.id in self.path.variables:
            return self.path.variables[node.id]
        found = self.program.free_variable(self.unit, node.id)
        return found or (reference(External(f"builtins.{node.id}")) if hasattr(builtins, node.id) else UNKNOWN)

    def _Attribute(self, node: ast.Attribute) -> Value:
        if isinstance(node.value, ast.Call) and is_name(node.value.func, "super"):
            self.evaluate(node.value)
            return self.program.inherited(self.unit, node.attr)
        return self.attribute(node, node.value, self.evaluate(node.value), self.attribute_name(node)) or UNKNOWN

    def attribute_name(self, node: ast.Attribute) -> str:
        owner = self.unit.source.owner
        return node.attr if owner is None else mangled(node.attr, owner)

    def attribute(self, node: ast.expr, owner_node: ast.expr, owner: Value, name: str) -> Value | None:
        """Return the value of `owner.name`, or `None` where the owner is known not to have it."""
        if not owner.kind:
            return NOTHING
        found: list[Value | None] = []
        for target in owner.references:
            if isinstance(target, External):
                found.append(_external_attribute(target, name))
            elif isinstance(target, Config):
                found.append(reference(target))
            elif not isinstance(target, Nested):
                found.append(self.program.attribute(self.unit, target, name))
            if isinstance(target, Instance):
                self.facts.loads[node, name] = owner_node
        if not found or owner.may_be(DATA | UNSURE):
            found.append(libraries.attribute_result(owner, name))
        if all(value is None for value in found):
            return None
        value = join_all(value or Value(Kind.UNBOUND) for value in found)
        getters = [r for r in value.references if isinstance(r, Function) and r.is_property]
        if getters:
            return join_all(self.call_property(node, getter) for getter in getters)
        if value.may_be(ARRAYS | Kind.CONTAINER | Kind.UNKNOWN) and not value.storage:
            return value.but(storage=frozenset([f"{ast.unparse(owner_node)}.{name}"]))
        return value

    def _Subscript(self, node: ast.Subscript) -> Value:
        container, index = self.evaluate(node.value), self.evaluate(node.slice)
        if isinstance(node.slice, ast.Slice) and container.may_be(Kind.CONTAINER):
            return container.but(
                items=None, element=self.element(container), head=(), constants=None, storage=frozenset()
            )
        positions = [option for option in index.constants or () if isinstance(option, int)]
        if container.items and len(positions) == 1 and -len(container.items) <= positions[0] < len(container.items):
            return join(container.items[positions[0]], self.element(container.but(items=()), index))
        if len(positions) == 1 and 0 <= positions[0] < len(container.head):
            return join(container.head[positions[0]], self.element(container.but(items=()), index))
        if container.constants is not None and container.names() and not positions:
            return STATIC if isinstance(node.slice, ast.Slice) else NOTHING  # A string takes no other key.
        result = self.element(container, index)
        if result.only(Kind.INPUT) and isinstance(node.slice, ast.Tuple) and not any(p.names() for p in index.parts()):
            result = result.but(kind=Kind.TENSOR)  # No other input takes several indices.
        return result.but(fed=True) if index.is_fed() and result.kind else result

    def element(self, container: Value, key: Value | None = None) -> Value:
        """Return `container[key]`, or with no key the item that a loop over it sees."""
        if key is None and (item := data_dependence.iteration_result(container)) is not None:
            return item
        found = [self.program.resolver.item(target, key) for target in container.references]
        values = [*container.parts(), *(value for value in found if value is not None)]
        values += [value for name, value in container.named if key is not None and name in key.names()]
        if kind := container.kind & (DATA | UNSURE):
            values.append(Value(kind, fed=container.fed, storage=container.storage))
        if not values and container.may_be(NUMBERS):
            return Value(container.kind & NUMBERS)
        return join_all(values)

    def _Slice(self, node: ast.Slice) -> Value:
        return libraries.combined(STATIC, *(self.evaluate(end) for end in (node.lower, node.upper, node.step) if end))

    # Literals

    def _Constant(self, node: ast.Constant) -> Value:
        return constant(node.value)

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [self.evaluate(part) for part in node.values]
        options = [part.constants or () for part in parts]
        has_format = any(isinstance(part, ast.FormattedValue) and part.format_spec for part in node.values)
        if not all(options) or len(parts) > 4 or has_format:
            return STATIC
        return constant(*("".join(map(str, pieces)) for pieces in itertools.product(*options)))

    def _FormattedValue(self, node: ast.FormattedValue) -> Value:
        return self.evaluate(node.value)

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items = [self.evaluate(item) for item in node.elts]
        if isinstance(node, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple_of(items)
        return container_of(join_all(items))

    _List = _Set = _Tuple

    def _Starred(self, node: ast.Starred) -> Value:
        return self.element(self.evaluate(node.value))

    def _Dict(self, node: ast.Dict) -> Value:
        entries = [
            (key and self.evaluate(key), self.evaluate(v)) for key, v in zip(node.keys, node.values, strict=True)
        ]
        return container_of(join_all(value if key else self.element(value) for key, value in entries))

    def _ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        with self.along(self.path):
            for loop in node.generators:
                items = self.evaluate(loop.iter)
                self.assign(loop.target, data_dependence.loop_element(items, self.element(items)))
                for test in loop.ifs:
                    self.path = self.split(test, self.test(test))[0] or self.path
            if isinstance(node, ast.DictComp):
                self.evaluate(node.key)
            return container_of(self.evaluate(node.value if isinstance(node, ast.DictComp) else node.elt))

    _SetComp = _GeneratorExp = _DictComp = _ListComp

    def _Lambda(self, node: ast.Lambda) -> Value:
        self.nested.setdefault(node, False)
        return reference(Nested(node))

    # Operators

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.arithmetic(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def arithmetic(self, op: ast.operator, left: Value, right: Value) -> Value:
        sides = (left, right)
        if any(s.only(Kind.CONTAINER | Kind.NONE | Kind.UNBOUND) and s.may_be(Kind.CONTAINER) for s in sides):
            if not any(side.only(ARRAYS) for side in sides):
                both = container_of(join_all(self.element(s) for s in sides if s.may_be(Kind.CONTAINER | UNSURE)))
                leads = isinstance(op, ast.Add) and not left.may_be(UNSURE) and not left.references
                return both.but(head=left.items or left.head) if leads else both
        if isinstance(op, ast.Add) and left.names() and right.names():
            return constant(*(a + b for a in left.names() for b in right.names()))
        result = libraries.combined(left, right)
        if isinstance(op, ast.BitOr) and left.true_under | right.true_under:
            true_under, false_under = left.true_under | right.true_under, left.false_under & right.false_under
            return STATIC.but(true_under=true_under, false_under=false_under)
        return result

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if not isinstance(node.op, ast.Not):
            value = self.evaluate(node.operand)
            match node:
                case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                    return constant(-number)
            result = libraries.combined(value)
            return result.but(storage=value.storage) if isinstance(node.op, ast.UAdd) else result  # `+x` is `x`.
        value = self.test(node.operand)
        known = value.known_truth()
        if value.only(NUMBERS) and value.may_be(Kind.SHAPE):
            result = Value(Kind.SHAPE)
        elif node.operand in self.facts.tests:
            result = HOST
        else:
            result = STATIC if known is None else constant(not known)
        return result.but(true_under=value.false_under, false_under=value.true_under)

    def _Compare(self, node: ast.Compare) -> Value:
        operands = [self.evaluate(operand) for operand in (node.left, *node.comparators)]
        left, right, op = operands[0], operands[1], node.ops[0]
        options = right.constants
        if isinstance(op, (ast.In, ast.NotIn)) and isinstance(node.comparators[0], (ast.Tuple, ast.List, ast.Set)):
            members = join_all(right.parts()).constants
            exact = all(isinstance(member, ast.Constant) for member in node.comparators[0].elts)
            options = frozenset([members]) if members and exact else None
        if len(node.ops) == 1 and left.constants and options:
            with contextlib.suppress(TypeError):
                return constant(*(_COMPARISONS[type(op)](a, b) for a in left.constants for b in options))
        if isinstance(op, ast.Lt) and Mark.UNIFORM in left.marks and right.constants == {0}:
            return constant(False)
        if isinstance(op, (ast.Is, ast.IsNot)):
            decided = left.optional and left.may_be(Kind.NONE) and right.only(Kind.NONE)
            return HOST if decided and self.program.emulates else STATIC
        if isinstance(op, (ast.In, ast.NotIn)):
            is_key = bool(left.names()) or right.may_be(Kind.CONTAINER) and not left.only(DATA)
            if not is_key and (left.only(DATA) or right.may_be(DATA)):
                return HOST
            members = join_all(right.parts()).constants or frozenset()
            among_numbers = bool(members) and all(type(member) in (int, float) for member in members)
            is_guess = left.may_be(Kind.INPUT | DATA) if among_numbers else not is_key and right.may_be(Kind.INPUT)
            return Value(Kind.INPUT) if is_guess else STATIC
        if any(operand.names() or operand.only(Kind.NONE) for operand in operands):
            return STATIC
        return libraries.combined(
            *(join_all(side.parts()) if side.only(Kind.CONTAINER) and side.parts() else side for side in operands)
        )

    def _BoolOp(self, node: ast.BoolOp, is_test: bool = False) -> Value:
        conjunction = isinstance(node.op, ast.And)
        values: list[Value] = []
        start, stops = self.path, False
        for part in node.values:
            value = self.test(part) if is_test or part is not node.values[-1] else self.evaluate(part)
            true, false = self.split(part, value)
            onward, back = (true, false) if conjunction else (false, true)
            if back is not None or part is node.values[-1]:
                values.append(value if part is node.values[-1] else _short_circuited(value, not conjunction))
            if onward is None:
                stops = True
                break
            self.path = onward
        assigned = {n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr)}
        kept = {name: value for name, value in self.path.variables.items() if name in assigned}
        self.path = dataclasses.replace(start, variables={**start.variables, **kept}) if kept else start
        return self._joined_operands(node, values, stops, is_test)

    def _joined_operands(self, node: ast.BoolOp, values: list[Value], stops: bool, is_test: bool) -> Value:
        conjunction = isinstance(node.op, ast.And)
        result = join_all(values)
        # `x is not None and is_tracing(x)` is as good a guard for the values of `x` as the call alone.
        parts = [self.facts.value(part) for part in node.values if not (conjunction and _is_presence_test(part))]
        true_under = [part.true_under for part in parts] or [frozenset()]
        false_under = [part.false_under for part in parts] or [frozenset()]
        some, every = frozenset.union, frozenset.intersection
        return result.but(
            constants=frozenset([not conjunction]) if stops and is_test else result.constants,
            true_under=(every if conjunction else some)(*true_under),
            false_under=(some if conjunction else every)(*false_under),
        )

    def _IfExp(self, node: ast.IfExp) -> Value:
        test = self.test(node.test)
        sides = []
        for path, arm in zip(self.split(node.test, test), (node.body, node.orelse), strict=True):
            with self.along(path or self.path):
                sides.append(NOTHING if path is None else self.as_traced(self.evaluate(arm)))
        body, orelse = sides
        return choose(body, orelse, self.place(node)) if self.decides(node.test, test) else join(body, orelse)

    def _other(self, node: ast.expr) -> Value:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.evaluate(child)
        return UNKNOWN


def _external_attribute(target: External, name: str) -> Value:
    if target.name == contracts.RUNTIME:
        return helpers.runtime_attribute(name)
    if not target.built:
        return reference(External(f"{target.name}.{name}"))
    return Value(Kind.TENSOR) if name in ("weight", "bias") else STATIC


def _short_circuited(value: Value, truth: bool) -> Value:
    """Return what an operand of `and` or `or` is, given that it ends the evaluation."""
    options = None if value.constants is None else frozenset(c for c in value.constants if bool(c) == truth)
    kind = value.kind & ~Kind.NONE if truth else value.kind
    return value.but(kind=kind, constants=options or None) if kind else NOTHING


def _is_presence_test(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.IsNot)
