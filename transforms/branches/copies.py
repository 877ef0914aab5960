"""A traced branch hands back copies. Finds the code that could tell them from the originals."""

from __future__ import annotations

import ast

from rewriter.analysis.aliases import Aliased, check_results_may_be_copies
from rewriter.analysis.effects import callee_units, passed_arguments, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import Liveness, assigned_names, in_scope
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS, NUMBERS, Kind, storage_of
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable
from rewriter.transforms.branches.logic import is_identity_test

_LAYOUT = ("stride", "storage_offset", "data_ptr")
_TYPE_TESTS = ("builtins.isinstance", "builtins.type", "builtins.hasattr", "torch.is_tensor")


def require_copies_suffice(subject: Subject, node: ast.If | ast.IfExp, results: list[str]) -> None:
    """Raise if later code changes a shared result in place, or asks for its identity, its layout or its type."""
    statement = subject.statement_of(node)
    loops = [outer for outer in subject.ancestors(node) if isinstance(outer, (ast.For, ast.While))]
    start, inside = (loops[-1] if loops else node).lineno, set(in_scope([node]))
    mutated = subject.effects(subject.scope_of(node).body).mutated
    later = [target for target in mutated if target.lineno > start and target not in inside]
    storage = _result_storage(subject, node, results)
    try:
        check_results_may_be_copies(subject.facts, statement, results, subject.live_after(statement), later)
        returned = [jump.value for jump in subject.find(ast.Return) if jump.value and jump.lineno >= start]
        if any(isinstance(token, str) for value in returned for token in storage & storage_of(subject.value(value))):
            _check_callers(subject.program, subject.unit, set())
    except Aliased as error:
        raise Unlowerable(str(error), "Compute a new tensor there, and do not change one in place.") from error
    for test in subject.find(ast.Compare):
        if is_identity_test(test) and test.lineno > start and test not in inside:
            left, right = subject.value(test.left), subject.value(test.comparators[0])
            if left.storage & right.storage & storage and left.may_be(ARRAYS | Kind.INPUT):
                raise Unlowerable(f"decides the answer to `{ast.unparse(test)}`", "Keep a flag, and test that.")
    for use in subject.find(ast.Name):
        is_later = use.lineno > start and use not in inside
        if use.id in results and is_later and (revealing := _revealing_use(subject, use)):
            raise Unlowerable(f"decides the answer to `{ast.unparse(revealing)}`", "Keep a flag, and test that.")


def _revealing_use(subject: Subject, use: ast.Name) -> ast.AST | None:
    """Return the code that can tell the result of a branch from a contiguous copy, or a number from a 0-d tensor."""
    parent, value = subject.parent(use), subject.value(use)
    if isinstance(parent, ast.Attribute):
        return parent if parent.attr in _LAYOUT else None
    call = subject.parent(parent) if isinstance(parent, ast.keyword) else parent
    if not isinstance(call, ast.Call):
        return None
    name, is_either = subject.facts.external(call.func), value.may_be(NUMBERS) and value.may_be(ARRAYS | Kind.INPUT)
    if name == "builtins.id" or (is_either and name == "builtins.hasattr"):
        return call
    return call if is_either and _tests_type(subject.program, subject.facts, call, use, set()) else None


def _tests_type(program: Program, facts: Facts, call: ast.Call, argument: ast.expr, seen: set[Unit]) -> bool:
    """Return whether a function that the call reaches asks for the type of the argument."""
    for function, unit in callee_units(program, facts, call):
        if unit.facts is None or unit in seen:
            continue
        seen.add(unit)
        names = [name for name, node in passed_arguments(facts, call, function, unit).items() if node is argument]
        for site in unit.facts.calls.values():
            for given in (node for node in site.node.args if name_of(node) in names):
                if site.name in _TYPE_TESTS or _tests_type(program, unit.facts, site.node, given, seen):
                    return True
    return False


def _result_storage(subject: Subject, node: ast.If | ast.IfExp, results: list[str]) -> frozenset[object]:
    """Return the memory that the results of the branch may share."""
    if isinstance(node, ast.IfExp):
        return storage_of(subject.value(node))
    after = subject.facts.after.get(node, {})
    values = [after[name] for name in results if name in after]
    values += [subject.value(jump.value) for jump in in_scope([node]) if isinstance(jump, ast.Return) and jump.value]
    return frozenset().union(*map(storage_of, values))


def _check_callers(program: Program, unit: Unit, seen: set[Unit]) -> None:
    """Raise if a caller changes in place what the function may hand back, while it still uses what it passed."""
    seen.add(unit)
    for caller in (caller for caller in unit.callers if caller not in seen):
        if (facts := caller.facts) is None:
            continue
        mutated, liveness = unit_effects(program, caller).mutated, Liveness(facts.function.body)
        calls = {call for call in facts.callees if unit in dict(callee_units(program, facts, call)).values()}
        shared = frozenset().union(*(storage_of(facts.value(call)) for call in calls))
        for statement in (node for node in in_scope(facts.function.body) if node in facts.before):
            if isinstance(statement, ast.Assign) and calls.intersection(ast.walk(statement)):
                later = [target for target in mutated if target.lineno > statement.lineno]
                live = liveness.after[statement]
                check_results_may_be_copies(facts, statement, assigned_names([statement]), live, later)
        if any(isinstance(token, str) for token in shared & storage_of(facts.result)):
            _check_callers(program, caller, seen)
