"""Whether the model catches an exception, which a graph could only turn into a fatal assertion."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping

from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import always_leaves
from rewriter.analysis.program import Program, Unit, reachable
from rewriter.analysis.syntax import name_of
from rewriter.sources.module import parents_in

OPERATOR_ERRORS = ("RuntimeError", "IndexError", "ValueError")


def is_caught(program: Program, unit: Unit, parents: Mapping[ast.AST, ast.AST], node: ast.AST, error: str) -> bool:
    """Return whether the function, or one of its callers, handles the exception named `error` from `node`."""
    if _is_handled(parents, node, error):
        return True
    callees = reachable([unit], lambda callee: callee.callers)
    callers = {caller for callee in callees for caller in callee.callers}
    return any(_handles_call(program, caller.facts, callees, error) for caller in callers if caller.facts is not None)


def _handles_call(program: Program, facts: Facts, callees: set[Unit], error: str) -> bool:
    """Return whether a function handles the exception around a call of one of `callees`."""
    if not any(isinstance(node, (ast.Try, ast.With)) for node in facts.before):
        return False
    sites: dict[ast.AST, ast.AST] = {inner: outer for outer, inner in facts.forwarded.items()}
    calls = [call for call in facts.callees if any(unit in callees for _, unit in callee_units(program, facts, call))]
    return any(_is_handled(parents_in(facts.function), sites.get(call, call), error) for call in calls)


def _is_handled(parents: Mapping[ast.AST, ast.AST], node: ast.AST, error: str) -> bool:
    while (outer := parents.get(node)) is not None:
        caught: list[ast.expr | None] = []
        if isinstance(outer, ast.Try) and node in outer.body:
            caught = [handler.type for handler in outer.handlers if not always_leaves(handler.body, (ast.Raise,))]
        elif isinstance(outer, ast.With) and node in outer.body:
            managers = [item.context_expr for item in outer.items if isinstance(item.context_expr, ast.Call)]
            caught = [kind for call in managers if ast.unparse(call.func).endswith("suppress") for kind in call.args]
        if any(_may_match(kind, error) for kind in caught):
            return True
        node = outer
    return False


def _may_match(handled: ast.expr | None, error: str) -> bool:
    if isinstance(handled, ast.Tuple):
        return any(_may_match(kind, error) for kind in handled.elts)
    raised, caught = (getattr(builtins, name, None) for name in (error, name_of(handled)))
    return issubclass(raised, caught) if isinstance(raised, type) and isinstance(caught, type) else True
