"""Finds the values that may be NaN or infinite, and that only one side of a branch uses."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.liveness import Liveness, read_names
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind
from rewriter.engine.subject import Subject


def read_on_one_side(subject: Subject, node: ast.If) -> list[tuple[str, list[ast.stmt]]]:
    """Return each tensor variable that one arm reads and that nothing reads otherwise, with that arm."""
    found, variables = [], subject.facts.before[node]
    for arm, other in ((node.body, node.orelse), (node.orelse, node.body)):
        own = Liveness(arm).at_start - Liveness(other, subject.live_after(node)).at_start
        names = [name for name in read_names(arm) if name in own and name in variables]
        found += [(name, arm) for name in names if variables[name].only(ARRAYS | UNSURE) and variables[name].fed]
    return found


def is_tested_for_nan(subject: Subject, node: ast.If, name: str) -> bool:
    """Return whether the test asks if a variable that this function computes is finite."""
    calls = map(subject.traits.operation, ast.walk(node.test))
    is_tested = any(
        operation in contracts.FINITENESS_TESTS and name in read_names(given) for operation, given in calls
    )
    return is_tested and not all(isinstance(token, str) for token in subject.facts.before[node][name].storage)


def is_guarded_singularity(subject: Subject, node: ast.If, name: str) -> bool:
    """Return whether the variable comes from a division, a root or the like, of something that the test reads."""
    variables = subject.facts.before[node]
    tested = {
        read for read in read_names([node.test]) if read in variables and variables[read].may_be(DATA | Kind.INPUT)
    }
    sources = definitions_of(name, node, subject.draft.parents)
    singular = [part for source in sources if source for part in ast.walk(source) if _is_singular(subject, part)]
    return bool(singular) and (name in tested or not tested.isdisjoint(read_names(singular)))


def _is_singular(subject: Subject, node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        varying = {ast.Div: node.right, ast.Pow: node.left}.get(type(node.op))
        is_square = isinstance(node.op, ast.Pow) and isinstance(node.right, ast.Constant) and node.right.value == 2
        return varying is not None and not is_square and subject.value(varying).may_be(DATA | Kind.INPUT)
    return subject.traits.operation(node)[0] in contracts.SINGULAR
