from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.liveness import Liveness, always_leaves, assigned_names
from rewriter.analysis.values import ARRAYS, NONE, NUMBERS, UNBOUND, UNKNOWN, Kind, Value, join_all
from rewriter.engine.code import Moved, Replace, call, expression, statements
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.exits import ends_function, exits_in
from rewriter.transforms.jax_source.arms import SAME_FORM, UnlowerableInJax, function, require_arrays, require_pure
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.modules import ModuleUse, module_use
from rewriter.transforms.jax_source.shapes import SCALAR, form_of, has_axes, is_gentle, shapes_differ
from rewriter.transforms.jax_source.spelling import Spelling

GATED = """
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            if x.mean() > 0:
                x = nn.Dense(4, name="up")(x)
            return x
"""
_LAMBDA_LENGTH = 40


@jax_rule(
    Stage.LOWER,
    fixes=[
        JaxExample("if jnp.abs(x).max() > 2:\n    x = jnp.clip(x, -2, 2)\nreturn x"),
        JaxExample("if x.min() > 0:\n    y = jnp.log(x)\nelse:\n    y = x @ x.T @ x\nreturn y"),
        JaxExample("norm = jnp.linalg.norm(x)\nreturn x * (1 / norm if norm > 1 else 1)"),
        JaxExample("return Gated().init_with_output(jax.random.key(0), x)[0]", outside=GATED),
    ],
    leaves=[JaxExample("if x.ndim == 1:\n    x = x[None]\nreturn x")],
    refuses=[
        JaxExample("if x.sum() > 0:\n    x = x[:2]\nreturn x"),
        JaxExample('if jnp.isnan(x).any():\n    raise ValueError("NaN")\nreturn x'),
    ],
)
def jax_branch(subject: JaxSubject) -> Outcomes:
    """An `if` on array values becomes `jnp.where`, `jax.lax.cond`, or Flax's `cond`.

    `jnp.where` is for sides that are cheap, of one shape, and cannot put NaN into a gradient. Sides that use a
    module's variables go through Flax's `cond`. Submodules that they build inline are built above it, under the same
    names.
    """
    for node in subject.find(ast.If, ast.IfExp):
        if subject.decides(node.test):
            try:
                yield _Lowering(subject, node).edit()
            except UnlowerableInJax as error:
                yield error.refusal(node)


@dataclasses.dataclass
class _Lowering:
    subject: JaxSubject
    node: Any

    def __post_init__(self) -> None:
        subject, node = self.subject, self.node
        self.spelling = Spelling(subject, node)
        self.is_statement = isinstance(node, ast.If)
        arms = [node.body, node.orelse] if self.is_statement else [[node.body], [node.orelse]]
        self.arms = [[] if all(isinstance(part, ast.Pass) for part in arm) else arm for arm in arms]
        self.code = [*self.arms[0], *self.arms[1]]
        self.returns = self.is_statement and bool(exits_in(self.code, ast.Return))
        live = subject.live_after(node) if self.is_statement and not self.returns else ()
        self.results = [name for name in assigned_names(self.code) if name in live]
        self.values = [self._only_expression(arm) for arm in self.arms]
        # The flag of a loop is a Python bool in the first step, where it may also bind variables for the first time.
        self.starts_static = isinstance(node.test, ast.Name) and subject.value(node.test).may_be(Kind.STATIC)

    def edit(self) -> Edit:
        subject, node = self.subject, self.node
        if any(inner in subject.facts.tests for inner in ast.walk(node.test) if inner is not node.test):
            raise UnlowerableInJax("its condition cannot be traced", "Combine the parts with `&` and `|`.")
        require_pure(subject, node, [node.test, *self.code], tests=[node.test])
        if self.is_statement and (
            exits_in(self.code, ast.Break, ast.Continue) or (self.returns and not ends_function(subject, node))
        ):
            raise UnlowerableInJax("leaves a loop or the function in a way that cannot be restructured", "Use a flag.")
        use, outcomes = module_use(subject, node, self.arms), self._outcomes()
        for name, sides in outcomes.items():
            require_arrays(name, *sides, allow_none=self.starts_static and not use.family)
        _require_no_identity_test(subject, node, self.results)
        note = ""
        if not use.family and (picked := self._where()) is not None:
            code = self._ending(picked)
        elif use.family:
            code = self._lifted(use)
            note = "`init` creates the variables of both sides." * (use.family == contracts.LINEN and bool(use.calls))
        else:
            code = self._cond([value for sides in outcomes.values() for value in sides])
            note = "jax raises while tracing if the two sides differ in shape or dtype."
        return Edit(node, "The branch depends on array values.", [Replace(node, code), *self.spelling.changes], note)

    # What the sides give

    def _only_expression(self, arm: list[Any]) -> ast.expr | None:
        match arm:
            case [ast.expr() as value] | [ast.Return(value=ast.expr() as value)]:
                return value
            case [ast.Assign(targets=[ast.Name(id=name)], value=value)] if self.results == [name]:
                return value
        return None

    def _outcomes(self) -> dict[str, list[Value]]:
        facts = self.subject.facts
        if not self.is_statement:
            return {"the result": [facts.value(arm[0]) for arm in self.arms]}
        if self.returns:
            return {"the result": [self._returned(arm) for arm in self.arms]}
        ends = [facts.after.get(arm[-1], {}) if arm else facts.before[self.node] for arm in self.arms]
        return {f"`{name}`": [end.get(name, UNBOUND) for end in ends] for name in self.results}

    def _returned(self, arm: list[ast.stmt]) -> Value:
        values = [self.subject.value(jump.value) if jump.value else NONE for jump in exits_in(arm, ast.Return)]
        return join_all([*values, *([] if always_leaves(arm, (ast.Return,)) else [NONE])])

    def _forms(self) -> list[frozenset[str] | None]:
        """The shape of each side's one result, where the text shows it."""
        subject = self.subject
        scalars = form_of(subject, self.node.test)
        forms = [None if value is None else form_of(subject, value, scalars) for value in self.values]
        if len(self.results) == 1 and not self.arms[1]:  # The variable stays as it is.
            target = (
                next(n for n in ast.walk(self.arms[0][0]) if getattr(n, "id", "") == self.results[0])
                if self.values[0]
                else None
            )
            kept = subject.facts.before[self.node].get(self.results[0], UNKNOWN)
            forms[1] = SCALAR if kept.only(NUMBERS | Kind.HOST) else target and form_of(subject, target, scalars)  # type: ignore[arg-type]
            if self.values[0] and target and forms[1] and shapes_differ(subject, self.values[0], target):  # type: ignore[arg-type]
                raise UnlowerableInJax("its two sides give arrays of different shapes", SAME_FORM)
        elif self.values[0] and self.values[1] and shapes_differ(subject, self.values[0], self.values[1]):
            raise UnlowerableInJax("its two sides give arrays of different shapes", SAME_FORM)
        if SCALAR in forms and not self._may_broadcast():
            if any(
                form and has_axes(subject, form, self.node.test) and all(map(str.isidentifier, form)) for form in forms
            ):
                raise UnlowerableInJax("one side gives a number where the other gives an array", SAME_FORM)
        return forms

    def _may_broadcast(self) -> bool:
        """Whether the result is only ever combined with an array, so that a number stands for an array full of it."""
        subject, uses = self.subject, [self.node]
        if self.is_statement or isinstance(subject.parent(self.node), ast.Assign):
            statement = subject.statement_of(self.node)
            names = self.results if self.is_statement else assigned_names(statement.targets)  # type: ignore[attr-defined]
            later = [n for n in ast.walk(subject.scope_of(self.node)) if isinstance(n, ast.Name) and n.id in names]
            uses = [n for n in later if isinstance(n.ctx, ast.Load) and n.lineno > (statement.end_lineno or 0)]
        others = [
            (p.right if p.left is n else p.left) if isinstance(p := subject.parent(n), ast.BinOp) else None
            for n in uses
        ]
        return bool(others) and all(o and subject.value(o).only(ARRAYS) and form_of(subject, o) for o in others)

    # The three forms

    def _test(self) -> Any:
        """Python takes the truth of one number only. `jnp.where` would take any array, and `cond` only a scalar."""
        if form_of(self.subject, self.node.test) == SCALAR:
            return self.node.test
        return call(self.spelling.name("jax.numpy.reshape"), self.node.test, expression("()"))

    def _ending(self, value: Any) -> Any:
        if not self.is_statement:
            return value
        template = "return {value}" if self.returns else "{names} = {value}" if self.results else "{value}"
        return statements(template, names=self.results, value=value)

    def _where(self) -> Any:
        forms, sides = self._forms(), list(self.values)
        if None in forms or (forms[0] != forms[1] and not (SCALAR in forms and self._may_broadcast())):
            return None
        if sides[1] is None:
            kept = self.subject.facts.before[self.node][self.results[0]]
            sides[1] = self.results[0] if kept.only(ARRAYS | NUMBERS | Kind.HOST) else None  # type: ignore[assignment]
        if not all(side and (isinstance(side, str) or is_gentle(self.subject, side)) for side in sides):
            return None
        return call(self.spelling.name("jax.numpy.where"), self._test(), *sides)

    def _functions(
        self, leading: list[str], replacing: dict[Any, Any], named: bool
    ) -> tuple[list[Any], list[Any], list[str]]:
        """The definitions of the two sides, how to refer to them, and the variables that they take."""
        incoming = [Liveness(arm, self.results).at_start for arm in self.arms] if self.is_statement else []
        operands = [name for name in assigned_names(self.code) if any(name in live for live in incoming)]
        for name in operands:
            require_arrays(f"`{name}`", self.subject.facts.before[self.node].get(name, UNBOUND))
        parameters, definitions, sides = [*leading, *operands], [], list[Any]()
        for arm, value, name in zip(self.arms, self.values, ("if_true", "if_false"), strict=True):
            is_short = not arm or (value is not None and len(ast.unparse(value)) <= _LAMBDA_LENGTH)
            if not self.is_statement or (is_short and not named):
                inside = {node: new for node, new in replacing.items() if value and node in ast.walk(value)}
                body = Moved(value, inside) if value else self.results or "None"
                sides.append(expression("lambda {names}: {body}", names=parameters, body=body))
            else:
                sides.append(self.subject.fresh_at(self.node, name))
                result = self.results or (None if arm else "None")
                definitions.append(function(sides[-1], parameters, arm, replacing, result))
        return definitions, sides, parameters

    def _cond(self, outcomes: list[Value]) -> Any:
        definitions, sides, operands = self._functions([], {}, named=False)
        if self.starts_static or any(value.holds(NUMBERS | Kind.HOST) for value in outcomes):
            broadcast = "True" if len(outcomes) == 2 and not self.starts_static and self._may_broadcast() else None
            run = call(self.spelling.helper("_cond"), self.node.test, *sides, *operands, broadcast=broadcast)
        else:
            run = call(self.spelling.name("jax.lax.cond"), self._test(), *sides, *operands)
        return [*definitions, self._ending(run)] if self.is_statement else run

    def _lifted(self, use: ModuleUse) -> Any:
        self._forms()
        creates = use.family == contracts.LINEN and bool(use.calls)
        if creates and not self.is_statement:
            raise UnlowerableInJax("calls a submodule inside an expression", "Write it as an `if` statement.")
        if creates and use.writes:
            what = "both calls submodules and writes variables, which `init` would then do twice"
            raise UnlowerableInJax(what, "Write the variable after the branch, with `jnp.where`.")
        definitions, sides, operands = self._functions([use.receiver, *use.captured], use.replacing, named=creates)
        run = call(self.spelling.name(f"{use.family}cond"), self._test(), *sides, *operands)
        if not self.is_statement:
            return run
        rehearsed = [call(side, *operands) for side, arm in zip(sides, self.arms, strict=True) if arm and creates]
        template = "if {module}.is_initializing():  # Both sides must find their variables.\n    {calls}"
        rehearsal = [statements(template, module=use.receiver, calls=rehearsed)] if creates else []
        return [*use.hoisted, *definitions, *rehearsal, self._ending(run)]


def _require_no_identity_test(subject: JaxSubject, node: ast.AST, results: list[str]) -> None:
    """A flag that becomes an array would fail `flag is True` without a sign."""
    names = results or assigned_names([subject.statement_of(node)])
    for test in (inner for inner in ast.walk(subject.scope_of(node)) if isinstance(inner, ast.Compare)):
        is_identity = isinstance(test.ops[0], (ast.Is, ast.IsNot)) and getattr(test.left, "id", "") in names
        if is_identity and isinstance(getattr(test.comparators[0], "value", None), bool):
            raise UnlowerableInJax(f"sets a flag that `{ast.unparse(test)}` tests", "Test the flag's truth instead.")
