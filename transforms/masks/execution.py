"""Runs a few statements on symbolic values."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.effects import is_log_call
from rewriter.analysis.libraries import is_in_place
from rewriter.analysis.references import External, Function
from rewriter.analysis.signatures import argument_nodes, defaults_of, parameters_of
from rewriter.analysis.values import ARRAYS, NUMBERS, UNSURE, Mark
from rewriter.transforms.masks.history import Scope
from rewriter.transforms.masks.terms import NONE, Algebra, Term, attribute, constant

MAX_DEPTH = 12
UNREADABLE = Term("unreadable")
"""The value of a variable that may differ between two runs in a way that is not being compared."""
_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.BitAnd: "and", ast.BitOr: "or"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Invert: "invert"},
}
_PURE = (
    contracts.CHEAP_AND_SAFE
    | contracts.UNBOUNDED_SLOPE
    | contracts.KEEP_VALUES
    | contracts.SHAPE_FUNCTIONS
    | contracts.STATIC_MEMBERS
) | contracts.words("finfo iinfo matmul bmm einsum len isinstance")


class Differs(Exception):
    """The shortcut and the general path are not known to agree."""


@dataclasses.dataclass
class Undecided(Exception):
    """A test has no answer yet. The caller tries both."""

    condition: Term


@dataclasses.dataclass
class Raises(Exception):
    condition: Term | None
    """The last test that had to be decided on the way."""


@dataclasses.dataclass
class Execution:
    """One way through the code from `start` on. Variables that it has not bound are looked up in what came before."""

    scope: Scope
    start: ast.stmt
    algebra: Algebra
    decisions: dict[Term, bool] = dataclasses.field(default_factory=dict)
    variables: dict[str, Term] = dataclasses.field(default_factory=dict)
    answers: dict[ast.expr, bool] = dataclasses.field(default_factory=dict)
    """Tests whose truth is given."""
    calls: list[Term] = dataclasses.field(default_factory=list)
    """The calls that may have an effect, in order."""
    depth: int = 0
    last_condition: Term | None = None

    def run(self, body: Sequence[ast.stmt]) -> Term | None:
        """Run the statements, and return their result, or `None` if they reach their end."""
        for statement in body:
            match statement:
                case ast.Return(value):
                    return NONE if value is None else self.evaluate(value)
                case ast.If(test, body, orelse):
                    if (result := self.run(body if self.truth(test) else orelse)) is not None:
                        return result
                case ast.Assert(test) if self.truth(test):
                    pass
                case ast.Raise() | ast.Assert():
                    raise Raises(self.last_condition)
                case ast.Assign([target], value):
                    self._bind(target, self.evaluate(value))
                case ast.AugAssign(ast.Name(name), operator, value):
                    self._in_place(Term(_name_of(operator), (self.lookup(name), self.evaluate(value))))
                case ast.Expr(value) if not is_log_call(self.scope.facts, value):
                    self.evaluate(value)
                case ast.Pass() | ast.Expr():
                    pass
                case _:
                    raise Differs
        return None

    def _bind(self, target: ast.expr, value: Term) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple):
            is_literal = value.operation == "tuple" and len(value.args) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._bind(part, value.args[index] if is_literal else Term("index", (value, constant(index))))
        else:
            raise Differs

    def _in_place(self, term: Term) -> Term:
        """Return the tensor after an in-place operation. Terms do not model writes, so it must change nothing."""
        tensor = term.args[0]
        if self.algebra.simplified(term) not in (tensor, Term("widened", (tensor,))):
            raise Differs
        return tensor

    def truth(self, test: ast.expr) -> bool:
        """Return the truth of `test`. Raise `Undecided` if it depends on a setting that has no answer yet."""
        match test:
            case _ if test in self.answers:
                return self.answers[test]
            case ast.BoolOp(operator, values):
                return (all if isinstance(operator, ast.And) else any)(map(self.truth, values))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.truth(operand)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
                return self._is_none(self.evaluate(left)) == isinstance(operator, ast.Is)
        term = self.evaluate(test)
        if term.operation == "constant":
            return bool(term.label)
        fill = self.algebra.fill(term.args[0]) if term.operation in ("all", "any") and len(term.args) == 1 else None
        if fill is not None and fill.truth == (term.operation == "all"):
            return fill.truth
        if test in self.scope.facts.tests or self.algebra.fill(term) is not None:
            raise Differs
        return self._decided(term)

    def _is_none(self, term: Term) -> bool:
        if term.operation == "constant" or self.algebra.fill(term) is not None:
            return term == NONE
        return self._decided(Term("is none", (term,)))

    def _decided(self, condition: Term) -> bool:
        if condition not in self.decisions:
            raise Undecided(condition)
        self.last_condition = condition
        return self.decisions[condition]

    def lookup(self, name: str) -> Term:
        term = self.variables.get(name) or self.initial(name)
        if term == UNREADABLE:
            raise Differs
        return term

    def initial(self, name: str) -> Term:
        """Return the value of a variable at `start`: its definition if that is a pure expression, else a symbol."""
        scope = self.scope
        if self.depth < MAX_DEPTH and (definition := scope.definition(name, self.start)) is not None:
            before = Execution(scope, definition, self.algebra, depth=self.depth + 4)
            try:
                term = before.evaluate(definition.value)
                # A `None` may be one side of a shortcut, and is not the same in both runs.
                if not before.calls and term != NONE:
                    return term
            except (Differs, Undecided, Raises):
                pass
        value, change = scope.value_before(name, self.start), scope.last_change(name, self.start)
        is_setting = value.only(NUMBERS) or not value.may_be(ARRAYS | UNSURE)
        term = Term("setting" if is_setting else "variable", label=(name, change or scope.node))
        if Mark.MASK in value.marks:
            self.algebra.booleans.add(term)
        return term

    def evaluate(self, node: ast.expr) -> Term:
        if isinstance(node, (ast.Name, ast.Attribute)) and (name := self.scope.facts.external(node)):
            return constant(float("inf")) if name in contracts.INFINITIES else Term("library", label=name)
        match node:
            case ast.Name(name):
                return self.lookup(name)
            case ast.Constant(value):
                return constant(value)
            case ast.Attribute(owner, name):
                return attribute(self.evaluate(owner), name)
            case ast.IfExp(test, body, orelse):
                return self.evaluate(body if self.truth(test) else orelse)
            case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return self._flag(node)
            case ast.UnaryOp(operator, operand):
                return self._applied(_name_of(operator), [operand])
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._applied(_name_of(operator), [left, right])
            case ast.Subscript(owner, index):
                return self._applied("index", [owner, index])
            case ast.Slice(lower, upper, step):
                return self._applied("slice", [end or ast.Constant(None) for end in (lower, upper, step)])
            case ast.Tuple(items) | ast.List(items):
                return self._applied(type(node).__name__.lower(), items)
            case ast.Call():
                return self._call(node)
        raise Differs

    def _flag(self, node: ast.expr) -> Term:
        """Evaluate `and`, `or`, `not` or `is None`. Like Python, `a or b` gives an operand, and not its truth."""
        match node:
            case ast.BoolOp(operator, [*first, last]):
                ending = (part for part in first if self.truth(part) == isinstance(operator, ast.Or))
                return self.evaluate(next(ending, last))
            case ast.UnaryOp() | ast.Compare(comparators=[ast.Constant(None)]):
                return constant(self.truth(node))
        raise Differs

    def _applied(self, operation: str, nodes: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()) -> Term:
        args = tuple(map(self.evaluate, nodes))
        named = {keyword.arg or "**": self.evaluate(keyword.value) for keyword in keywords}
        return self._built(operation, args, named)

    def _built(self, operation: str, args: tuple[Term, ...], keywords: dict[str, Term]) -> Term:
        """Return the simplified term for an operation, with one form for its different spellings."""
        if operation == "USub" and args[0].number is not None:
            return constant(-args[0].number)
        if operation == "ne":
            return Term("invert", (self._built("eq", args, keywords),))
        if operation == "eq" and len(args) == 2 and args[0].number is not None:
            args = args[::-1]
        if operation == contracts.ATTENTION[0]:
            keywords |= zip(contracts.ATTENTION_OPTIONS, args[contracts.ATTENTION[2] :], strict=False)
            args = args[: contracts.ATTENTION[2]]
        return self.algebra.simplified(Term(operation, args, tuple(sorted(keywords.items()))))

    def _call(self, node: ast.Call) -> Term:
        facts, function = self.scope.facts, node.func
        if (library := attention_called(self.scope, node)) is not None:
            owner = [] if facts.external(function) else [function]
            return self._effect(self._applied(library, [*owner, *node.args], node.keywords))
        name = facts.external(function)
        if name == "builtins.float" and ast.unparse(node).lower() in ("float('inf')", "float('-inf')"):
            return constant(float(ast.literal_eval(node.args[0])))
        if name.startswith("torch.") or name in ("builtins.len", "builtins.isinstance"):
            operation, args = name.rpartition(".")[2], node.args
        elif isinstance(function, ast.Attribute) and not name and not facts.value(function).references:
            operation, args = function.attr, [function.value, *node.args]
            if operation == "where" and node.args:  # `x.where(mask, y)` is `torch.where(mask, x, y)`.
                args[:2] = args[1], args[0]
        else:
            return self._inlined(node) or self._effect(self._applied("call", [function, *node.args], node.keywords))
        if is_in_place(operation) and args:
            terms = tuple(map(self.evaluate, args))
            keywords = tuple((keyword.arg or "**", self.evaluate(keyword.value)) for keyword in node.keywords)
            return self._in_place(Term(operation.rstrip("_"), terms, keywords))
        term = self._applied(operation, args, node.keywords)
        is_pure = operation in _PURE and not any(keyword.arg in ("out", "inplace") for keyword in node.keywords)
        return term if is_pure else self._effect(term)

    def _effect(self, term: Term) -> Term:
        """Record a call that may have an effect. Its result is named by its place, since equal calls may differ."""
        self.calls.append(term)
        return Term("call", label=len(self.calls))

    def _inlined(self, node: ast.Call) -> Term | None:
        """Return the result of a function whose source is known, if it is given a uniform tensor."""
        references = list(self.scope.facts.value(node.func).references)
        function = references[0] if len(references) == 1 else None
        if not isinstance(function, Function) or len(function.layers) != 1 or self.depth >= MAX_DEPTH:
            return None
        unit = self.scope.program.unit_of(function.layers[0].source)
        if unit is None or unit.facts is None:
            return None
        signature, is_bound = unit.source.node.args, function.receiver is not None
        given = argument_nodes(signature, node, is_bound)
        if len(given) != len(node.args) + len(node.keywords):
            return None
        trial = dataclasses.replace(self, calls=list(self.calls))
        if not any(self.algebra.fill(trial.evaluate(argument)) for argument in given.values()):
            return None
        bound = {name: self.evaluate(argument) for name, argument in given.items()}
        if is_bound and isinstance(node.func, ast.Attribute):
            bound[parameters_of(signature)[0].arg] = self.evaluate(node.func.value)
        for name, default in defaults_of(signature).items():
            if isinstance(default, ast.Constant):
                bound.setdefault(name, constant(default.value))
        scope, body = Scope(self.scope.program, unit, unit.facts), unit.source.node.body
        inner = Execution(scope, body[0], self.algebra, self.decisions, bound, calls=self.calls, depth=self.depth + 1)
        return inner.run(body) or NONE


def attention_called(scope: Scope, node: ast.Call) -> str | None:
    """Return the name of the attention function or layer of torch that `node` calls, if its masks are known."""
    references = list(scope.facts.value(node.func).references)
    if len(references) != 1:
        return None
    target = references[0]
    cls = getattr(target, "cls", None)
    if isinstance(cls, type) and cls.__module__.startswith("torch.nn."):
        name = f"torch.nn.{cls.__name__}"
    else:
        name = target.name if isinstance(target, External) else ""
    return name if name in contracts.NEUTRAL_MASKS else None


def _name_of(operator: ast.AST) -> str:
    return _OPERATORS.get(type(operator), type(operator).__name__)
