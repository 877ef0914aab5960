from __future__ import annotations

import ast

from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, Symbolic

_MASK = """
def can_skip(mask, length):
    if torch.compiler.is_exporting() or (mask is not None and isinstance(mask, torch.fx.Proxy)):
        return False
    return length == 1 and (mask is None or bool(mask.all()))
"""


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[Example("return x if can_skip(None, x.shape[1]) else x.tril(8)", outside=_MASK)],
    leaves=[Example("return x + 1 if torch.compiler.is_exporting() else 1 + x")],
)
def fx_guard(subject: Subject) -> Outcomes:
    """A guard that keeps export from a shortcut on sizes is widened, so that torch.fx skips that shortcut too.

    Such a guard asks whether a tensor is an fx proxy, which says nothing where that tensor is `None`.
    """
    symbolic = Symbolic.of(subject)
    hidden = [node for node in subject.facts.excluded if isinstance(node, ast.Compare)]
    if not any(
        "fx" in subject.facts.excluded[node] - subject.unit.excluded and symbolic.may_be_number(node)
        for node in hidden
    ):
        return
    for guard in subject.find(ast.BoolOp):
        if not isinstance(guard.op, ast.Or) or any(map(subject.helper, guard.values)):
            continue
        certain = [subject.value(part).true_under for part in guard.values if not isinstance(part, ast.BoolOp)]
        if "fx" in subject.value(guard).true_under and "export" in frozenset().union(*certain):
            if not any("fx" in tracers for tracers in certain):
                wider = expression("{rt}.is_tracing() or {guard}", guard=guard)
                reason = "Where the optional tensor is None, the guard lets torch.fx reach a shortcut on sizes."
                yield Edit(guard, reason, [Replace(guard, wider)], "torch.fx takes the path that export takes.")
