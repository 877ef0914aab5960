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
from rewriter.analysis.syntax import callee_of, is_name
from rewriter.analysis.values import ARRAYS, Kind, Value
from rewriter.engine.code import Change, InsertBefore, Moved, expression, literal, statements, tuple_of
from rewriter.engine.rule import Refusal
from rewriter.engine.subject import Subject

MOVE_OUT = "Make this decision in the caller, outside the traced model."
MAX_LAMBDA_LENGTH = 40
_LAZY = frozenset(f"builtins.{name}" for name in ("map", "zip", "filter", "enumerate", "reversed"))


class Unlowerable(Exception):
    """Raised for code that no graph can run conditionally. `what` completes the sentence "The branch ..."."""

    values = "tensor values"

    def __init__(self, what: str, advice: str = MOVE_OUT) -> None:
        self.what, self.advice = what, advice

    def refusal(self, at: ast.AST, noun: str = "branch") -> Refusal:
        return Refusal(at, f"The {noun} depends on {self.values} and {self.what}.", self.advice)


def attribute_writes(subject: Subject, effects: Effects) -> list[Store]:
    """Return the writes that rebind an attribute. `self.total += x` on a tensor does not: it works in place."""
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
    if stale := stale_in_closures(subject, at, nodes):
        raise Unlowerable(f"sets `{min(stale)}`, which a closure reads", "Pass it to that function as an argument.")
    shared = [name for name in assigned_names(nodes) if name not in local_names(subject.scope_of(at))]
    if shared and not is_in_lambda(subject, at):
        raise Unlowerable(f"writes the outer variable `{shared[0]}`", "Keep it in a buffer of the module.")


def stale_in_closures(subject: Subject, at: ast.AST, nodes: Sequence[ast.AST]) -> set[str]:
    """Return the variables that the code assigns, and that a closure which it calls would read from outside."""
    assigned = set(assigned_names(nodes))
    return assigned & subject.liveness(at).captured(set(read_names(nodes)) - assigned)


def _is_function(value: Value) -> bool:
    return any(isinstance(target, (External, Function)) for target in value.references)


def _is_shared_iterator(subject: Subject, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Return whether the variable holds a generator, `map`, `zip` or `filter` that matters outside `nodes`.

    It does so if other code reads it too, or if its items are made with side effects.
    """
    inside = {inner for node in nodes for inner in ast.walk(node)}
    outside = [node for node in subject.find(ast.Name) if node.id == name and node not in inside]
    sources = [value_of(subject.parent(node)) for node in outside if isinstance(node.ctx, ast.Store)]
    calls = [subject.facts.external(source.func) for source in sources if isinstance(source, ast.Call)]
    is_lazy = any(isinstance(source, ast.GeneratorExp) for source in sources) or not _LAZY.isdisjoint(calls)
    effects = subject.effects(source for source in sources if is_lazy and source is not None)
    return is_lazy and (len(outside) > len(sources) or effects.writes or bool(effects.draws))


def _deletes_or_catches(node: ast.AST) -> bool:
    if isinstance(node, ast.Delete):
        return not all(isinstance(target, ast.Name) for target in node.targets)
    return isinstance(node, ast.Try)


def is_in_lambda(subject: Subject, node: ast.AST) -> bool:
    return any(isinstance(outer, ast.Lambda) for outer in subject.ancestors(node))


def is_in_try(subject: Subject, node: ast.AST) -> bool:
    """Return whether the model may catch an error from `node`: one that it raises itself, or else an operator's."""
    jumps = [jump.exc for jump in ast.walk(node) if isinstance(jump, ast.Raise) and jump.exc]
    errors = ["AssertionError"] if isinstance(node, ast.Assert) else [ast.unparse(callee_of(error)) for error in jumps]
    parents = subject.draft.parents
    return any(is_caught(subject.program, subject.unit, parents, node, error) for error in errors or OPERATOR_ERRORS)


def draws_keyword(subject: Subject, at: ast.AST, effects: Effects) -> Any:
    """Return the code for a helper's `draws` argument, which says when the arms draw random numbers."""
    if effects.draws is Draws.NEVER:
        return None
    receiver = subject.receiver_name(at)
    return f"{receiver}.training" if receiver and effects.draws is Draws.IN_TRAINING else "True"


def variables_at(subject: Subject, node: ast.AST) -> Variables:
    """Return the variables as the arms of a branch at `node` find them."""
    statement = subject.statement_of(node)
    heads = [node] if isinstance(node, ast.expr) else []
    if isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert)):
        heads = [node.test]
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
    """The nodes that are written differently inside an arm."""
    preamble: list[Change]

    @classmethod
    def of(
        cls, subject: Subject, at: ast.AST, arms: Sequence[Sequence[Any]], results: Iterable[str], effects: Effects
    ) -> Operands:
        """Collect the variables and the attributes that `arms` need from outside.

        Each arm is a list of statements, or of one expression, and ends by returning the variables `results`.
        """
        variables, nodes = variables_at(subject, at), [node for arm in arms for node in arm]
        needed: list[str] = []
        for arm in arms:
            if not arm or isinstance(arm[0], ast.stmt):
                incoming = Liveness(arm, results).at_start
                needed += [name for name in dict.fromkeys([*assigned_names(arm), *results]) if name in incoming]
        own = _visible_names(subject, at)
        read = {name: variables[name] for name in read_names(nodes) if name in own and name in variables}
        tensors = [name for name, v in read.items() if v.holds(ARRAYS | Kind.INPUT) and not v.may_be(Kind.UNBOUND)]
        try:
            holders = mutated_holders(subject.facts, effects.mutated, nodes, variables)
        except Aliased as error:
            raise Unlowerable(str(error), "Compute a new tensor, and do not change one in place.") from error
        self = cls(subject, at, [], [], [], explicit_super(subject, nodes), [])
        for text in dict.fromkeys([*needed, *tensors, *holders]):
            self._add(text, variables, nodes)
            if text in holders:
                self.mutates.append(len(self.names) - 1)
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
            self.preamble += ensure_bound(self.subject, self.at, text)
        self.names.append(name)
        self.arguments.append(argument)

    def moved(self, arm: Any) -> Moved:
        return moved_with(arm, self.replacing)

    def function(self, name: str, arm: list[ast.stmt], result: Any = None) -> Any:
        return function(name, self.names, [self.moved(arm)], result)

    def lambda_of(self, arm: Any) -> Any:
        body = self.moved(arm) if isinstance(arm, ast.AST) else arm
        return expression("lambda {names}: {body}", names=self.names, body=body)

    def passed(self) -> list[Any]:
        return [tuple_of(self.arguments)] if self.arguments else []

    def mutates_keyword(self) -> Any:
        return literal(tuple(self.mutates)) if self.mutates else None


def _visible_names(subject: Subject, node: ast.AST) -> set[str]:
    names: set[str] = set()
    for outer in subject.ancestors(node):
        if isinstance(outer, (ast.FunctionDef, ast.Lambda)):
            names.update(local_names(outer))
        elif isinstance(outer, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            names.update(assigned_names(loop.target for loop in outer.generators))
    return names


def explicit_super(subject: Subject, nodes: Iterable[ast.AST]) -> dict[ast.AST, Any]:
    """Return the form with arguments of each `super()`, which finds its instance only directly inside a method."""
    calls = [n for n in in_scope(nodes) if isinstance(n, ast.Call) and is_name(n.func, "super") and not n.args]
    return {call: expression("super(__class__, {own})", own=subject.node.args.args[0].arg) for call in calls}


def ensure_bound(subject: Subject, at: ast.AST, name: str) -> list[Change]:
    """Return the change, if one is needed, after which `name` can be read at `at`."""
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
    first = scope.body[0 if ast.get_docstring(scope) is None else 1]
    return [InsertBefore(first, statements("{name} = {rt}.UNBOUND", name=name))]


def assignment(names: Sequence[Any], value: Any) -> Any:
    return statements("{names} = {value}" if names else "{value}", names=list(names), value=value)


def function(name: str, parameters: list[str], body: list[Any], result: Any = None) -> Any:
    """Return the definition of a function that runs `body`, and returns `result` if that is given."""
    ending = [] if result is None else [statements("return {result}", result=result)]
    return statements("def {name}({parameters}):\n    {body}", name=name, parameters=parameters, body=[*body, *ending])


def moved_with(code: Any, replacing: dict[Any, Any]) -> Moved:
    """Return an expression or a list of statements, with those of the replacements that lie inside it."""
    inside = {inner for node in (code if isinstance(code, list) else [code]) for inner in ast.walk(node)}
    return Moved(code, {node: new for node, new in replacing.items() if node in inside})


def only_expression(arm: Sequence[ast.AST], results: list[str]) -> ast.expr | None:
    """Return the expression that is all there is to an arm: it is returned, or assigned to the only result."""
    match arm:
        case [ast.expr() as value] | [ast.Return(value=ast.expr() as value)]:
            return value
        case [ast.Assign(targets=[ast.Name(id=name)], value=value)] if results == [name]:
            return value
    return None


def value_of(node: ast.AST | None) -> ast.expr | None:
    """Return the value of an assignment, a `return` or an expression statement, and `None` for anything else."""
    has_value = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr, ast.Return, ast.Expr)
    return node.value if isinstance(node, has_value) else None
