from __future__ import annotations

import ast

from rewriter.engine.code import Change, InsertBefore, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.experts.emptiness import empty_guard_of

_HEAD = "self.head = nn.Linear(4, 4)"
_ROWS = "rows, y = x[:, 0] > 0, x.clone()\n"
NOTE = "A traced model runs it on no rows, so its weights get zero gradients where eager mode leaves `None`."


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("tensor-branch",),
    fixes=[
        Example(
            """
            chosen, out = x.argmax(-1), torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                (rows,) = torch.where(chosen == index)
                if rows.numel() == 0:
                    continue
                out.index_add_(0, rows, expert(x[rows]))
            return out
            """,
            "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))",
        ),
        Example(_ROWS + "if rows.any():\n    y[rows] = self.head(x[rows] - x[rows].mean(0))\nreturn y", _HEAD),
    ],
    leaves=[
        Example(_ROWS + "if rows.any():\n    y[rows] = x[rows].max()\nreturn y"),
        Example(_ROWS + "if rows.any():\n    y[rows] = self.head(x[rows].mean(0))\nreturn y", _HEAD),
        Example(_ROWS + "if rows.any():\n    y[rows] = x[rows] + torch.rand(4)\nreturn y"),
        Example(_ROWS + "if rows.any():\n    y = y + 1\nreturn y"),
    ],
)
def empty_guard(subject: Subject) -> Outcomes:
    """Leave a test that only skips work on no rows, such as `if mask.any()` or `if n == 0: continue`, to eager mode.

    Export and `fullgraph=True` trace a selection of any size, 0 included, and stop only at the test. The rule follows
    the work into its callees, and applies only if on no rows it writes nothing, draws nothing, cannot fail, and sends
    no NaN to a gradient.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.If):
        if not subject.decides(node.test) or (guard := empty_guard_of(subject, node)) is None:
            continue
        template = "not {tracing} and {test}" if guard.when_empty else "{tracing} or {test}"
        changes: list[Change] = [Replace(guard.test, expression(template, tracing=subject.tracing, test=guard.test))]
        if guard.must_be_bool is not None:
            check = "if {tracing}:\n    assert {mask}.dtype == torch.bool"
            changes.append(InsertBefore(node, statements(check, tracing=subject.tracing, mask=guard.must_be_bool)))
        yield Edit(node, "Tensor values decide whether there are rows to work on.", changes, NOTE)
