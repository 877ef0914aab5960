"""Shared by the rules that move code into functions which the runtime calls: what goes in, and what may not."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from rewriter.analysis.aliases import Aliased, mutated_holders
from rewriter.analysis.effects import Draws, Effects
from rewriter.analysis.facts import Store, Variables
from rewriter.analysis.handlers import OPERATOR_ERRORS, is_caught
from rewriter.analysis.liveness import Liveness, assigned_names, in_scope, local_names, read_names
from rewriter.analysis.references import External, Function
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.state import modules_of, state_of
from rewriter.analysis.values import ARRAYS, Kind, Value
from rewriter.engine.code import Change, InsertBefore, Moved, expression, literal, statements, tuple_of
from rewriter.engine.rule import Refusal
from rewriter.engine.subject import Subject

MOVE_OUT = "Make this decision in the caller, outside the traced model."
_LAZY = frozenset(f"builtins.{name}" for name in ("map", "zip", "filter", "enumerate", "reversed"))


class Unlowerable(Exception):
    """`what` completes the sentence "The branch ..."."""

    values = "tensor values"

    def __init__(self, what: str, advice: str = MOVE_OUT) -> None:
        self.what, self.advice = what, advice

    def refusal(self, at: ast.AST, noun: str = "branch") -> Refusal:
        return Refusal(at, f"The {noun} depends on {self.values} and {self.what}.", self.advice)


def attribute_writes(subject: Subject, effects: Effects) -> list[Store]:
    """`self.total += x` on a tensor is a change in place, and rebinds nothing."""
    in_place = [node for node in effects.mutated if subject.value(node).only(ARRAYS)]
    return [store for store in effects.stores if store.node not in in_place]


def require_traceable(subject: Subject, at: ast.AST, nodes: Sequence[ast.AST], effects: Effects) -> None:
    """Raise unless the code can run conditionally inside a graph."""
    if effects.obstacles:
        raise Unlowerable(effects.obstacles[0])
    if effects.blockers:
        line = subject.place(effects.blockers[0])[1]
        raise Unlowerable(f"holds code, on line {line}, that cannot be traced", "Fix that line first.")
    if stuck := sorted(unit.source.qualname for unit in effects.units & subject.stuck):
        raise Unlowerable(f"calls `{stuck[0]}`, which cannot be traced", "Fix that function first.")
    if any(node in subject.facts.excluded and _deletes_or_catches(node) for node in in_scope(nodes)):
        raise Unlowerable("deletes an item or catches errors", "Move that statement out of it.")
    raises = any(isinstance(node, (ast.Raise, ast.Assert)) for node in in_scope(nodes))
    if (effects.risky or raises) and is_in_try(subject, at):
        raise Unlowerable("may raise inside a `try`; a graph cannot catch errors", "Test for the error's cause.")
    for store in (store for store in effects.stores if store.value.names() or _is_function(store.value)):
        if store.name in state_of(subject.program, modules_of(subject.facts, store.owner)).carried:
            raise Unlowerable(f"keeps a function or a string in `{store.name}`", "Keep an index in a buffer.")
    if used := [name for name in read_names(nodes) if _is_shared_iterator(subject, name, nodes)]:
        raise Unlowerable(f"advances `{used[0]}`, which has effects outside it", "Make it a list.")
    assigned = set(assigned_names(nodes))
    if stale := assigned & subject.liveness(at).captured(set(read_names(nodes)) - assigned):
        raise Unlowerable(f"sets `{min(stale)}`, which a closure reads", "Pass it to that function as an argument.")
    scope = subject.scope_of(at)
    if shared := [name for name in assigned if name not in local_names(scope) and not _in_lambda(subject, at)]:
        raise Unlowerable(f"writes the outer variable `{shared[0]}`", "Keep it in a buffer of the module.")


def _is_function(value: Value) -> bool:
    return any(isinstance(target, (External, Function)) for target in value.references)


def _is_shared_iterator(subject: Subject, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Return whether the variable holds a generator, `map`, `zip` or `filter` that matters outside `nodes`.

    It does so if other code reads it too, or if its items are made with side effects.
    """
    inside = {inner for node in nodes for inner in ast.walk(node)}
    outside = [node for node in subject.find(ast.Name) if node.id == name and node not in inside]
    sources = [getattr(subject.parent(node), "value", None) for node in outside if isinstance(node.ctx, ast.Store)]
    calls = [subject.facts.external(source.func) for source in sources if isinstance(source, ast.Call)]
    is_lazy = any(isinstance(source, ast.GeneratorExp) for source in sources) or not _LAZY.isdisjoint(calls)
    effects = subject.effects(source for source in sources if is_lazy and source is not None)
    return is_lazy and (len(outside) > len(sources) or effects.writes or bool(effects.draws))


def _deletes_or_catches(node: ast.AST) -> bool:
    if isinstance(node, ast.Delete):
        return not all(isinstance(target, ast.Name) for target in node.targets)
    return isinstance(node, ast.Try)


def _in_lambda(subject: Subject, node: ast.AST) -> bool:
    return any(isinstance(outer, ast.Lambda) for outer in subject.ancestors(node))


def is_in_try(subject: Subject, node: ast.AST) -> bool:
    """Return whether the model may catch an error from `node`: one that it raises itself, or else an operator's."""
    jumps = [jump.exc for jump in ast.walk(node) if isinstance(jump, ast.Raise) and jump.exc]
    errors = [ast.unparse(error.func if isinstance(error, ast.Call) else error) for error in jumps]
    errors += ["AssertionError"] if isinstance(node, ast.Assert) else []
    parents = subject.draft.parents
    return any(is_caught(subject.program, subject.unit, parents, node, error) for error in errors or OPERATOR_ERRORS)


def draws_keyword(subject: Subject, at: ast.AST, effects: Effects) -> Any:
    if effects.draws is Draws.NEVER:
        return None
    receiver = subject.receiver_name(at)
    return f"{receiver}.training" if receiver and effects.draws is Draws.IN_TRAINING else "True"


def variables_at(subject: Subject, node: ast.AST) -> Variables:
    """The variables as the arms of a branch at `node` find them."""
    statement = subject.statement_of(node)
    heads = [node.test] if hasattr(node, "test") else [node] * isinstance(node, ast.expr)
    walruses = [n.target for head in heads for n in ast.walk(head) if isinstance(n, ast.NamedExpr)]
    loaded = [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(node, ast.expr)]
    return {**subject.facts.before[statement], **{name.id: subject.value(name) for name in (*loaded, *walruses)}}


@dataclasses.dataclass
class Operands:
    """The parameters of a set of arms, and the arguments for them."""

    subject: Subject
    at: ast.AST
    names: list[str]
    arguments: list[Any]
    mutates: list[int]
    replacing: dict[ast.AST, Any]
    """What must be spelled differently inside an arm."""
    preamble: list[Change]

    @classmethod
    def of(
        cls, subject: Subject, at: ast.AST, arms: Sequence[Sequence[Any]], results: Iterable[str], effects: Effects
    ) -> Operands:
        """Each arm is a list of statements, or of one expression, and ends by returning the variables `results`."""
        variables, nodes = variables_at(subject, at), [node for arm in arms for node in arm]
        needed: list[str] = []
        for arm in arms:
            if not arm or isinstance(arm[0], ast.stmt):
                incoming = Liveness(arm, results).at_start
                needed += [name for name in dict.fromkeys([*assigned_names(arm), *results]) if name in incoming]
        own = _visible_names(subject, at)
        tensors = [name for name in read_names(nodes) if name in own and name in variables]
        tensors = [
            n for n in tensors if variables[n].holds(ARRAYS | Kind.INPUT) and not variables[n].may_be(Kind.UNBOUND)
        ]
        try:
            holders = mutated_holders(subject.facts, effects.mutated, nodes, variables)
        except Aliased as error:
            raise Unlowerable(str(error), "Compute a new tensor, and do not change one in place.") from error
        self = cls(subject, at, [], [], [], explicit_super(subject, nodes), [])
        for text in dict.fromkeys([*needed, *tensors, *holders]):
            self._add(text, variables, nodes)
            self.mutates += [len(self.names) - 1] * (text in holders)
        return self

    def _add(self, text: str, variables: Variables, nodes: Sequence[ast.AST]) -> None:
        name, argument = text, text
        if "." in text:
            name = self.subject.fresh(f"own_{text.rpartition('.')[2].strip('_')}")
            paths = [
                n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Attribute) and ast.unparse(n) == text
            ]
            self.replacing |= dict.fromkeys(paths, name)
        elif text not in variables:
            argument = expression("{rt}.UNBOUND")  # type: ignore[assignment]
        elif variables[text].may_be(Kind.UNBOUND):
            self.preamble += bound_for_certain(self.subject, self.at, text)
        self.names.append(name)
        self.arguments.append(argument)

    def moved(self, arm: Any) -> Moved:
        inside = {n for node in (arm if isinstance(arm, list) else [arm]) for n in ast.walk(node)}
        return Moved(arm, {node: code for node, code in self.replacing.items() if node in inside})

    def function(self, name: str, arm: list[ast.stmt], result: Any = None) -> Any:
        ending = [] if result is None else [statements("return {result}", result=result)]
        return statements(
            "def {name}({names}):\n    {body}", name=name, names=self.names, body=[self.moved(arm), *ending]
        )

    def lambda_of(self, arm: Any) -> Any:
        return expression(
            "lambda {names}: {arm}", names=self.names, arm=self.moved(arm) if isinstance(arm, ast.AST) else arm
        )

    def passed(self) -> list[Any]:
        return [tuple_of(self.arguments)] if self.arguments else []

    def mutates_keyword(self) -> Any:
        return literal(tuple(self.mutates)) if self.mutates else None


def _visible_names(subject: Subject, node: ast.AST) -> set[str]:
    names: set[str] = set()
    for outer in subject.ancestors(node):
        if isinstance(outer, (ast.FunctionDef, ast.Lambda)):
            names.update(local_names(outer))
        names.update(assigned_names(loop.target for loop in getattr(outer, "generators", ())))
    return names


def explicit_super(subject: Subject, nodes: Iterable[ast.AST]) -> dict[ast.AST, Any]:
    """`super()` finds its instance only directly inside a method."""
    calls = [
        n for n in in_scope(nodes) if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "super" and not n.args
    ]
    return (
        dict.fromkeys(calls, expression("super(__class__, {own})", own=subject.node.args.args[0].arg)) if calls else {}
    )


def bound_for_certain(subject: Subject, at: ast.AST, name: str) -> list[Change]:
    """The change, if one is needed, after which `name` can be read at `at`."""
    scope = subject.scope_of(at)
    if name in [parameter.arg for parameter in parameters_of(scope.args)]:
        return []
    for outer in (at, *subject.ancestors(at)):
        if outer is scope:
            break
        block: Sequence[Any] = subject.draft.block_of(outer) if isinstance(outer, ast.stmt) else [outer]
        earlier = [s for s in block[: block.index(outer)] if isinstance(s, ast.Assign)]
        if name in assigned_names(target for statement in earlier for target in statement.targets):
            return []
    first = scope.body[ast.get_docstring(scope) is not None]
    return [InsertBefore(first, statements("{name} = {rt}.UNBOUND", name=name))]


def assignment(names: Sequence[str], value: Any) -> Any:
    return (
        statements("{names} = {value}", names=list(names), value=value)
        if names
        else statements("{value}", value=value)
    )
