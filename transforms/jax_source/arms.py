"""Shared by the rules that move code into functions for jax to trace: what such code may not do."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from rewriter.analysis import contracts as common
from rewriter.analysis.effects import is_log_call
from rewriter.analysis.liveness import Liveness, assigned_names
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import ARRAYS, Kind, Value
from rewriter.jax_source.callables import body_of
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.arms import Unlowerable, stale_in_closures
from rewriter.transforms.jax_source.hazards import outer_names, own_variables, python_read, writes_in

SAME_FORM = "Give both sides the same structure and shapes, or make the decision a static argument."


class UnlowerableInJax(Unlowerable):
    values = "array values"


def called_from(subject: JaxSubject, nodes: Sequence[ast.AST]) -> list[Any]:
    """Return the functions that the code calls, at any depth."""
    calls = [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    return sorted(subject.reach.below(subject.reach.callees(calls)), key=lambda function: function.lineno)


def require_pure(subject: JaxSubject, at: ast.AST, nodes: Sequence[ast.AST], tests: Sequence[ast.AST] = ()) -> None:
    """Raise unless the code may be traced once, whether it is then run or not. `tests` are the caller's to lower."""
    facts, scope = subject.program.all_facts, subject.program.scopes[at]
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, (ast.Raise, ast.Assert)):
            raise UnlowerableInJax(
                "raises an error", "Use `jax.experimental.checkify`, or check the result in the caller."
            )
        if isinstance(node, (ast.Try, ast.Delete, ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)):
            raise UnlowerableInJax(f"holds `{ast.unparse(node)[:30].splitlines()[0]}`", "Move that out of it.")
        if is_name(node, "super"):
            raise UnlowerableInJax("calls `super()`", "Call it through a method of this class.")
        if node not in tests and (node in facts.tests or python_read(facts, node)):
            raise UnlowerableInJax(
                f"holds code, on line {subject.place(node)[1]}, that cannot be traced", "Fix that first."
            )
        if reason := _side_effect(subject, node):
            raise UnlowerableInJax(*reason)
    _require_no_writes(subject, nodes, outer_names(scope), _made_in(nodes), "")
    for function in called_from(subject, nodes):
        name = f"calls `{function.name if isinstance(function, ast.FunctionDef) else 'lambda'}`, which "
        inside = list(ast.walk(function))
        if any((n in facts.tests or python_read(facts, n)) and "jax" not in facts.excluded[n] for n in inside):
            raise UnlowerableInJax(f"{name}cannot be traced", "Fix that function first.")
        for what, advice in filter(None, (_side_effect(subject, node) for node in inside)):
            raise UnlowerableInJax(name + what, advice)
        _require_no_writes(subject, body_of(function), outer_names(function), own_variables(function), name)
    if isinstance(scope, ast.FunctionDef) and (stale := stale_in_closures(subject, at, nodes)):
        raise UnlowerableInJax(f"sets `{min(stale)}`, which a closure reads", "Pass it to that function instead.")


def _made_in(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the variables that the code binds to a new list, dictionary or object."""
    new = (ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.Call)
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, new)]
    incoming = Liveness([node for node in nodes if isinstance(node, ast.stmt)]).at_start
    return set(assigned_names(assignments)) - incoming


def _side_effect(subject: JaxSubject, node: ast.AST) -> tuple[str, str] | None:
    facts = subject.program.all_facts
    name = facts.external(node.func) if isinstance(node, ast.Call) else ""
    if is_log_call(facts, node):
        return "prints, which would happen once, while it is traced", "Use `jax.debug.print`."
    if name.startswith(common.HOST_RANDOM):
        return "draws from a generator on the host", "Use `jax.random` with a key."
    return (f"calls `{name}`", "Move that call out of it.") if name.startswith(common.OUTSIDE_WORLD) else None


def _require_no_writes(
    subject: JaxSubject, nodes: Sequence[ast.AST], outer: list[str], own: set[str], who: str
) -> None:
    for write in writes_in(subject.program.all_facts, nodes, outer):
        if write.root not in own and not (write.is_to_variable and subject.program.family_at(write.node)):
            raise UnlowerableInJax(
                f"{who}changes `{ast.unparse(write.target)}`", "Compute a new value, and return it."
            )


def require_arrays(name: str, *values: Value, allow_none: bool = False) -> None:
    """Raise unless jax can choose among `values`."""
    if any(value.may_be(Kind.UNBOUND) for value in values):
        raise UnlowerableInJax(f"does not always set {name}", "Give it a value of the right shape beforehand.")
    if len({value.only(Kind.NONE) for value in values}) > 1 and not allow_none:
        raise UnlowerableInJax(f"decides whether {name} is None", SAME_FORM)
    if any(value.names() or (value.references and not value.may_be(ARRAYS)) for value in values):
        raise UnlowerableInJax(f"sets {name} to a string, a function or a module", "Choose between their results.")
    if len({len(value.items) for value in values if value.items is not None}) > 1:
        raise UnlowerableInJax(f"decides how many items {name} has", SAME_FORM)
    if any(value.only(Kind.CONTAINER) for value in values) and any(value.only(ARRAYS) for value in values):
        if not any(value.only(ARRAYS) and value.fed for value in values) or any(v.items for v in values):
            raise UnlowerableInJax(f"decides whether {name} is an array or a tuple", SAME_FORM)
    if all(value.items is not None for value in values):
        for items in zip(*(value.items or () for value in values), strict=True):
            require_arrays(name, *items)
