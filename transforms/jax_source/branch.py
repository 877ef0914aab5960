from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.liveness import Liveness, always_leaves, assigned_names
from rewriter.analysis.syntax import is_constant, is_name, name_of
from rewriter.analysis.values import ARRAYS, NONE, NUMBERS, UNBOUND, UNKNOWN, Kind, Value, join_all
from rewriter.engine.code import Replace, call, expression, statements
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.arms import MAX_LAMBDA_LENGTH, assignment, function, moved_with, only_expression
from rewriter.transforms.branches.exits import ends_function, exits_in
from rewriter.transforms.branches.logic import is_identity_test
from rewriter.transforms.jax_source.arms import SAME_FORM, UnlowerableInJax, require_arrays, require_pure
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.imports import Imports
from rewriter.transforms.jax_source.modules import ModuleUse, module_use
from rewriter.transforms.jax_source.shapes import SCALAR, has_axes, may_run_anyway, shape_of, shapes_differ

GATED = """
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            if x.mean() > 0:
                x = nn.Dense(4, name="up")(x)
            return x
"""


@jax_rule(
    Stage.LOWER,
    fixes=[
        JaxExample("if jnp.abs(x).max() > 2:\n    x = jnp.clip(x, -2, 2)\nreturn x"),
        JaxExample("if x.min() > 0:\n    y = jnp.log(x)\nelse:\n    y = x @ x.T @ x\nreturn y"),
        JaxExample("norm = jnp.linalg.norm(x)\nreturn x * (1 / norm if norm > 1 else 1)"),
        JaxExample("return Gated().init_with_output(jax.random.key(0), x)[0]", outside=GATED),
    ],
    leaves=[
        JaxExample("if x.ndim == 1:\n    x = x[None]\nreturn x"),
        JaxExample(
            "return jax.jit(head, static_argnames=STATIC)(x, 3)",
            outside='STATIC = ("rows",)\n\n\ndef head(x, rows):\n    return x[:2] if rows > 2 else x',
        ),
    ],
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
        self.imports = Imports(subject, node)
        self.is_statement = isinstance(node, ast.If)
        arms = [node.body, node.orelse] if self.is_statement else [[node.body], [node.orelse]]
        self.arms = [[] if all(isinstance(part, ast.Pass) for part in arm) else arm for arm in arms]
        self.code = [*self.arms[0], *self.arms[1]]
        self.returns = self.is_statement and bool(exits_in(self.code, ast.Return))
        live = subject.live_after(node) if self.is_statement and not self.returns else ()
        self.results = [name for name in assigned_names(self.code) if name in live]
        self.values = [only_expression(arm, self.results) for arm in self.arms]
        # The flag of a loop is a Python bool in the first iteration, which may also bind new variables.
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
            note = "`init` creates the variables of both sides." if use.creates_variables else ""
        else:
            code = self._cond([value for sides in outcomes.values() for value in sides])
            note = "jax raises while tracing if the two sides differ in shape or dtype."
        return Edit(node, "The branch depends on array values.", [Replace(node, code), *self.imports.changes], note)

    # What the sides give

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

    def _shapes(self) -> list[frozenset[str] | None]:
        """Return the shape of each side's one result, where the text shows it. Raise if the two are seen to differ."""
        subject = self.subject
        scalars = shape_of(subject, self.node.test)
        shapes = [None if value is None else shape_of(subject, value, scalars) for value in self.values]
        first, second = self.values
        if len(self.results) == 1 and not self.arms[1]:  # The variable stays as it is.
            name = self.results[0]
            target = next(n for n in ast.walk(self.code[0]) if is_name(n, name)) if first else None
            if subject.facts.before[self.node].get(name, UNKNOWN).only(NUMBERS | Kind.HOST):
                shapes[1] = SCALAR
            elif isinstance(target, ast.Name):
                shapes[1] = shape_of(subject, target, scalars)
                second = target if shapes[1] else None
        if first and second and shapes_differ(subject, first, second):
            raise UnlowerableInJax("its two sides give arrays of different shapes", SAME_FORM)
        if SCALAR in shapes and not self._may_broadcast():
            named = [shape for shape in shapes if shape and all(map(str.isidentifier, shape))]
            if any(has_axes(subject, shape, self.node.test) for shape in named):
                raise UnlowerableInJax("one side gives a number where the other gives an array", SAME_FORM)
        return shapes

    def _may_broadcast(self) -> bool:
        """Return whether the result is only combined with arrays, so that a number stands for an array full of it."""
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
        return bool(others) and all(o and subject.value(o).only(ARRAYS) and shape_of(subject, o) for o in others)

    # The three forms

    def _test(self) -> Any:
        """Return the test as one number, as in Python. `jnp.where` would take any array, and `cond` only a scalar."""
        if shape_of(self.subject, self.node.test) == SCALAR:
            return self.node.test
        return call(self.imports.name("jax.numpy.reshape"), self.node.test, expression("()"))

    def _ending(self, value: Any) -> Any:
        if not self.is_statement:
            return value
        return statements("return {value}", value=value) if self.returns else assignment(self.results, value)

    def _where(self) -> Any:
        shapes, sides = self._shapes(), list(self.values)
        if None in shapes or (shapes[0] != shapes[1] and not (SCALAR in shapes and self._may_broadcast())):
            return None
        if sides[1] is None:
            kept = self.subject.facts.before[self.node][self.results[0]]
            sides[1] = self.results[0] if kept.only(ARRAYS | NUMBERS | Kind.HOST) else None  # type: ignore[assignment]
        if not all(side and (isinstance(side, str) or may_run_anyway(self.subject, side)) for side in sides):
            return None
        return call(self.imports.name("jax.numpy.where"), self._test(), *sides)

    def _functions(
        self, leading: list[str], replacing: dict[Any, Any], named: bool
    ) -> tuple[list[Any], list[Any], list[str]]:
        """Return the definitions of the two sides, how to refer to them, and the variables that they take."""
        incoming = [Liveness(arm, self.results).at_start for arm in self.arms] if self.is_statement else []
        operands = [name for name in assigned_names(self.code) if any(name in live for live in incoming)]
        for name in operands:
            require_arrays(f"`{name}`", self.subject.facts.before[self.node].get(name, UNBOUND))
        parameters, definitions, sides = [*leading, *operands], [], list[Any]()
        for arm, value, name in zip(self.arms, self.values, ("if_true", "if_false"), strict=True):
            is_short = not arm or (value is not None and len(ast.unparse(value)) <= MAX_LAMBDA_LENGTH)
            if not self.is_statement or (is_short and not named):
                body = moved_with(value, replacing) if value else self.results or "None"
                sides.append(expression("lambda {names}: {body}", names=parameters, body=body))
            else:
                sides.append(self.subject.fresh_at(self.node, name))
                result = self.results or (None if arm else "None")
                definitions.append(function(sides[-1], parameters, [moved_with(arm, replacing)], result))
        return definitions, sides, parameters

    def _cond(self, outcomes: list[Value]) -> Any:
        definitions, sides, operands = self._functions([], {}, named=False)
        if self.starts_static or any(value.holds(NUMBERS | Kind.HOST) for value in outcomes):
            broadcast = "True" if len(outcomes) == 2 and not self.starts_static and self._may_broadcast() else None
            run = call(self.imports.helper("_cond"), self.node.test, *sides, *operands, broadcast=broadcast)
        else:
            run = call(self.imports.name("jax.lax.cond"), self._test(), *sides, *operands)
        return [*definitions, self._ending(run)] if self.is_statement else run

    def _lifted(self, use: ModuleUse) -> Any:
        """Lower to Flax's `cond`, which carries the module's variables."""
        self._shapes()
        creates = use.creates_variables
        if creates and not self.is_statement:
            raise UnlowerableInJax("calls a submodule inside an expression", "Write it as an `if` statement.")
        if creates and use.writes:
            what = "both calls submodules and writes variables, which `init` would then do twice"
            raise UnlowerableInJax(what, "Write the variable after the branch, with `jnp.where`.")
        definitions, sides, operands = self._functions([use.receiver, *use.captured], use.replacing, named=creates)
        run = call(self.imports.name(f"{use.family}cond"), self._test(), *sides, *operands)
        if not self.is_statement:
            return run
        if creates:
            calls = [call(side, *operands) for side, arm in zip(sides, self.arms, strict=True) if arm]
            template = "if {module}.is_initializing():  # Both sides must find their variables.\n    {calls}"
            definitions.append(statements(template, module=use.receiver, calls=calls))
        return [*use.hoisted, *definitions, self._ending(run)]


def _require_no_identity_test(subject: JaxSubject, node: ast.AST, results: list[str]) -> None:
    """Raise if a result is tested by `flag is True`, which an array would fail in silence."""
    names = results or assigned_names([subject.statement_of(node)])
    for test in (inner for inner in ast.walk(subject.scope_of(node)) if isinstance(inner, ast.Compare)):
        is_bool = is_constant(test.comparators[0], True) or is_constant(test.comparators[0], False)
        if is_identity_test(test) and name_of(test.left) in names and is_bool:
            raise UnlowerableInJax(f"sets a flag that `{ast.unparse(test)}` tests", "Test the flag's truth instead.")
