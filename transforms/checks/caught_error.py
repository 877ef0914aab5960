from __future__ import annotations

import ast

from rewriter.analysis.handlers import is_caught
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

_FACTORISATIONS = ("cholesky", "inv", "inverse", "solve", "lu_factor", "ldl_factor")
_TRY = "try:\n    scale = {}\nexcept {}:\n    scale = 1.0\nreturn x * scale"


@rule(
    Stage.REPORT,
    refuses=[
        Example(_TRY.format("torch.linalg.cholesky(x[:, :3])[0, 0]", "RuntimeError")),
        Example(_TRY.format("1 / int((x > 0).sum())", "ZeroDivisionError")),
        Example(_TRY.format("x[x > 0][0]", "IndexError")),
    ],
    leaves=[Example(_TRY.format("1 / len(x)", "ZeroDivisionError")), Example(_TRY.format("x[x > 0][0]", "KeyError"))],
)
def caught_error(subject: Subject) -> Outcomes:
    """Reports a `try` that catches an error which tensor values cause. In a graph that error would be fatal."""
    for node in subject.find(ast.Call, ast.BinOp, ast.Subscript):
        error, advice = _error_of(subject, node)
        if error and is_caught(subject.program, subject.unit, subject.draft.parents, node, error):
            reason = f"Tensor values decide whether this raises {error}, which a graph cannot catch."
            yield Refusal(node, reason, advice)


def _error_of(subject: Subject, node: ast.AST) -> tuple[str, str]:
    """Return the error that the node raises for some values, and what to write instead."""
    match node:
        case ast.Call() if (site := subject.facts.calls.get(node)) and site.operation in _FACTORISATIONS:
            if site.name.startswith("torch.") or (site.receiver and site.receiver.may_be(ARRAYS | UNSURE)):
                return "RuntimeError", "Call the `_ex` function of `torch.linalg`, and test its `info`."
        case ast.BinOp(left, ast.Div() | ast.FloorDiv() | ast.Mod(), right):
            if subject.value(right).may_be(Kind.HOST) and not subject.value(left).may_be(ARRAYS):
                return "ZeroDivisionError", "Test the divisor."
        case ast.Subscript(rows, ast.Constant(int()) | ast.UnaryOp()) if subject.value(rows).may_be(Kind.RAGGED):
            return "IndexError", "Test whether there is any row."
    return "", ""
