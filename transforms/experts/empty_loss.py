from __future__ import annotations

import ast
import contextlib
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Moved, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.experts.emptiness import at_guard
from rewriter.transforms.experts.known import STATISTIC, MayMatter
from rewriter.transforms.sizes.origins import compared_with_zero, operation_of
from rewriter.transforms.traced_forms import beside

_HEAD = "self.head = nn.Linear(4, 4)"
_ROWS = "rows, labels = x[:, 0] > 0.5, x.argmax(-1)\n"
_LOSS = "F.cross_entropy(self.head(x[rows]), labels[rows])"


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("tensor-branch",),
    needs_torch=(2, 10),
    fixes=[
        Example(_ROWS + f"if rows.any():\n    y = {_LOSS}\nelse:\n    y = x.new_zeros(())\nreturn y", _HEAD),
        Example(_ROWS + f"y = self.head(x).sum()\nif rows.sum() > 0:\n    y = y + {_LOSS} / 2\nreturn y", _HEAD),
        Example(_ROWS + f"if not rows.any():\n    return x.sum() * 0\nreturn {_LOSS}", _HEAD),
    ],
    leaves=[
        Example(_ROWS + "if rows.any():\n    y = x[rows].max()\nelse:\n    y = x.sum()\nreturn y"),
        Example(_ROWS + "if rows.any():\n    y = x[rows].mean() * x.sum()\nelse:\n    y = x.sum()\nreturn y"),
    ],
)
def empty_loss(subject: Subject) -> Outcomes:
    """Choose with `torch.where` between a loss or a mean over `x[mask]` and its fallback for an empty mask.

    Over no rows the loss is NaN, which `torch.where` drops. The rule applies only if that NaN meets no weight, so that
    the gradients stay finite.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.If):
        if subject.decides(node.test):
            with contextlib.suppress(MayMatter):
                traced = beside(subject, node, _as_where(subject, node), subject.tracing)
                yield Edit(node, "Tensor values decide whether there are rows to reduce.", [Replace(node, traced)])


def _as_where(subject: Subject, node: ast.If) -> list[Any]:
    """Return statements that run both arms and choose with `torch.where`. Raise `MayMatter` unless that is exact."""
    if (asked := compared_with_zero(subject, node.test)) is None:
        raise MayMatter(node)
    count, when_empty = asked
    test = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
    if not subject.value(test).only(ARRAYS) or subject.traits.category(test) != "bool":
        raise MayMatter(node)
    work, otherwise = (node.orelse, node.body) if when_empty else (node.body, node.orelse)
    name, before = "", work[:-1]
    match work[-1:], otherwise:
        case [ast.Return(ast.expr() as value)], [ast.Return(ast.expr() as default)]:
            loss = value
        case [ast.Assign([ast.Name(name)], value)], [ast.Assign([ast.Name(other)], default)] if name == other:
            loss = value
        case [ast.Assign([ast.Name(name)], ast.BinOp(default, ast.Add(), loss) as value)], []:
            if ast.unparse(default) != name:
                raise MayMatter(node)
        case _:
            raise MayMatter(node)
    fallback = subject.effects([default])
    is_cheap = fallback.may_run_needlessly and not (fallback.writes or fallback.steep)
    is_0d = _is_0d(subject, loss) and (not otherwise or _is_0d(subject, default))
    if not (is_cheap and is_0d and subject.value(default).only(Kind.TENSOR)):
        raise MayMatter(node)
    read = {inner.id for part in (node.test, default) for inner in ast.walk(part) if isinstance(inner, ast.Name)}
    run = at_guard(subject, node, count)
    run.live = subject.live_after(node) | read
    run.prove(before)
    effects = subject.effects([loss])
    if run.value(loss) is not STATISTIC or effects.writes or effects.obstacles or name in assigned_names(before):
        raise MayMatter(loss)
    arms = [default, value] if when_empty == (test is node.test) else [value, default]
    target = f"{name} =" if name else "return"
    chosen = statements(target + " torch.where({test}, {arms})", test=test, arms=arms)
    return [Moved(before, {}), chosen] if before else [chosen]


def _is_0d(subject: Subject, node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_0d(subject, node.left) and _is_0d(subject, node.right)
    operation, arguments = operation_of(subject, node)
    if operation in contracts.LOSSES:
        return len(arguments) == 2 or (len(node.args) == 2 and "reduction" not in ast.unparse(node))  # type: ignore[attr-defined]
    if operation in ("zeros", "new_zeros"):
        size = arguments[1] if operation == "new_zeros" else arguments[0]
        return isinstance(size, ast.Tuple | ast.List) and not size.elts
    return subject.traits.is_scalar(arguments[0] if operation in ("tensor", "as_tensor") else node)
