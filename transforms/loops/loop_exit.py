from __future__ import annotations

import ast

from rewriter.analysis.syntax import callee_of
from rewriter.engine.code import Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.branches.exits import deciding_branch, exits_in, without_break, without_continue
from rewriter.transforms.loops.plain_loops import flagged_loop

LAYERS = "self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))"


@rule(
    Stage.NORMALISE,
    fixes=[
        Example(
            "for layer in self.layers:\n    x = x + layer(x)\n    if x.max() > 2:\n        break\nreturn x", LAYERS
        ),
        Example(
            "for layer in self.layers:\n    if x.sum() < 0:\n        continue\n    x = layer(x)\nreturn x", LAYERS
        ),
        Example(
            "used = 0\nfor layer in self.layers:\n    if x.max() > 2:\n        break\n"
            "    x = x + layer(x)\n    used += 1\nreturn x * used",
            LAYERS,
            target="export",
        ),
        Example("for row in x:\n    if row.sum() > 1:\n        break\nelse:\n    row = row * 0\nreturn row"),
    ],
    leaves=[
        Example(
            "for index, layer in enumerate(self.layers):\n    if index == 2:\n        break\n"
            "    x = layer(x)\nreturn x",
            LAYERS,
        )
    ],
)
def loop_exit(subject: Subject) -> Outcomes:
    """A `break` or `continue` that depends on tensor values becomes a flag, and the code it skips becomes a branch.

    Eager mode still leaves the loop. A traced `for` loop is unrolled to its full length, and each later iteration is
    skipped by `torch.cond`.
    """
    for loop in subject.find(ast.For, ast.While):
        jumps = [jump for jump in exits_in(loop.body, ast.Break, ast.Continue) if jump in subject.facts.excluded]
        branches = [branch for jump in jumps if (branch := deciding_branch(subject, jump, loop))]
        if isinstance(loop, ast.While) and subject.decides(loop.test) and jumps:
            branches.append(loop)
        if not branches:
            continue
        reason = "Tensor values decide how this loop goes on."
        if isinstance(loop, ast.For) and _is_endless(subject, loop.iter):
            yield Refusal(branches[0], f"{reason} It has no last step to unroll to.", "Write it as a `while` loop.")
        elif exits_in(loop.body, ast.Continue):
            yield Edit(branches[0], reason, [without_continue(subject, loop)], prepares=[loop])
        else:
            try:
                changes = flagged_loop(subject, loop)
            except NoPlainForm:
                changes = [Replace(loop, without_break(subject, loop, leaves_when_eager=True))]
            yield Edit(branches[0], reason, changes, prepares=[loop])


def _is_endless(subject: Subject, items: ast.expr) -> bool:
    return subject.facts.external(callee_of(items)) in ("itertools.count", "itertools.cycle")
