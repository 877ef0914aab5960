"""State that is missing or `None` before the first call, and the ways in which code asks about that."""

from __future__ import annotations

import ast

from rewriter.analysis.contracts import JOINERS
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program
from rewriter.analysis.references import Instance
from rewriter.analysis.state import absence_test, early_reads, modules_of
from rewriter.analysis.syntax import ancestors, attribute_of, is_constant, is_name, without_docstring
from rewriter.analysis.values import ARRAYS, UNBOUND, UNSURE, Kind
from rewriter.sources.module import parents_in

_UNSET = Kind.NONE | Kind.UNBOUND


def other_absence_test(program: Program, facts: Facts, node: ast.AST) -> tuple[ast.expr, str] | None:
    """Return the owner and the name of an unset attribute for which `node` tests, other than by `is None`.

    That is `getattr` with a default, a test for a tensor, or a call of a function that only asks `is not None`.
    """
    match node:
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), default]) if name.isidentifier():
            is_none = is_constant(default, None)
            return (owner, name) if not is_none and _starts_as(program, facts, owner, name, Kind.UNBOUND) else None
        case ast.Call(function, [ast.Attribute(owner, name) as held, *rest], []):
            asks_type = facts.external(function) == "builtins.isinstance" and facts.external(rest[0]) == "torch.Tensor"
            asks_type = asks_type or facts.external(function) == "torch.is_tensor"
            is_test = (asks_type and facts.value(held).only(ARRAYS | Kind.INPUT | Kind.NONE)) or (
                not rest and _only_asks_presence(program, facts, node)
            )
            return (owner, name) if is_test and _starts_as(program, facts, owner, name, Kind.NONE) else None
    return None


def _starts_as(program: Program, facts: Facts, owner: ast.expr, name: str, kind: Kind) -> bool:
    return any(
        (program.resolver.attribute(module, name) or UNBOUND).may_be(kind) for module in modules_of(facts, owner)
    )


def _only_asks_presence(program: Program, facts: Facts, call: ast.AST) -> bool:
    functions = [unit.source.node for _, unit in callee_units(program, facts, call)]
    wanted = [f"return {function.args.args[0].arg} is not None" for function in functions if function.args.args]
    bodies = map(without_docstring, functions)
    return bool(functions) and ["\n".join(map(ast.unparse, body)) for body in bodies] == wanted


def unseen_absence(program: Program, modules: set[Instance], names: tuple[str, ...]) -> str:
    """Return the name of state that may be read while it is unset, with no test that a rule can see. Else empty."""
    unset = [n for n in names if any((program.resolver.attribute(m, n) or UNBOUND).may_be(_UNSET) for m in modules)]
    if not unset:
        return ""
    for facts, node, name in early_reads(program, modules):
        if name in unset and "*" not in name and not _is_tested(program, facts, node, name):
            if _takes_unset(facts, node):
                return name
    return ""


def _is_tested(program: Program, facts: Facts, read: ast.AST, name: str) -> bool:
    """Return whether the read is a test for absence, follows one, or is under a test of other state."""
    statement = [outer for outer in _around(facts, read) if isinstance(outer, ast.stmt)][-1]
    for _, known in program.analysed():
        if known is not facts and all(loaded != name for _, loaded in known.loads):
            continue
        for node in known.excluded:
            found = absence_test(node) or other_absence_test(program, known, node)
            if found and found[1] == name:
                is_earlier = node.lineno <= (statement.end_lineno or 0)
                if known is not facts or (is_earlier and not _ends_before(facts, node, read)):
                    return True
    return any(
        isinstance(outer, (ast.If, ast.IfExp)) and outer.test in facts.tests and read not in ast.walk(outer.test)
        for outer in _around(facts, read)
    )


def _ends_before(facts: Facts, test: ast.AST, read: ast.AST) -> bool:
    """Return whether `test` is that of a branch which ends before `read`, and only binds variables."""
    branches = [n for n in _around(facts, test) if isinstance(n, (ast.If, ast.IfExp)) and test in ast.walk(n.test)]
    nodes = [node for branch in branches[-1:] for node in ast.walk(branch)]
    acts = any(isinstance(node, (ast.Return, ast.Raise, ast.Continue)) or node in facts.callees for node in nodes)
    return bool(nodes) and read not in nodes and not acts and not any(node in nodes for node, _ in facts.stores)


def _takes_unset(facts: Facts, read: ast.AST) -> bool:
    """Return whether the code would go on if the attribute were unset. Arithmetic, an index or a method raises."""
    around = _around(facts, read)
    if isinstance(read, ast.Call) or any(isinstance(outer, ast.Try) and outer.handlers for outer in around):
        return True
    if isinstance(around[-1], (ast.BinOp, ast.Attribute, ast.Subscript, ast.AugAssign)):
        tests = [outer.test for outer in around if isinstance(outer, (ast.If, ast.IfExp))]
        return any(attribute_of(n) == "__dict__" or is_name(n, "vars") for test in tests for n in ast.walk(test))
    calls = [facts.calls[outer] for outer in around[-2:] if isinstance(outer, ast.Call) and outer in facts.calls]
    is_joined = any(site.name.startswith("torch.") and site.operation in JOINERS | {"stack"} for site in calls)
    return not is_joined and facts.value(read).may_be(_UNSET | UNSURE)


def _around(facts: Facts, inner: ast.AST) -> list[ast.AST]:
    """Return the nodes that hold `inner`, outermost first."""
    return list(ancestors(parents_in(facts.function), inner))[::-1]
