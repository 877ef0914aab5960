from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import ARRAYS, NUMBERS
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.shapes.both_sides import Branch, branches_in, lowered
from rewriter.transforms.shapes.plain_windows import plain_windows
from rewriter.transforms.shapes.sizes import BLOCKS, NEEDS_HELPERS, Sizes

REASON = "The branch pins an export to lengths on the example's side of the test."
NOTE = "An export with a dynamic length computes both sides."


@rule(
    Stage.RESPELL,
    BLOCKS,
    fixes=[
        Example(
            "n = x.shape[1]\nspill = n % 3\nif spill:\n    x = F.pad(x, (0, 3 - spill))\n"
            "x = x.view(3, -1, 3).softmax(2).flatten(1)\nif spill:\n    x = x[:, :n]\nreturn x",
            target="export",
        ),
        Example("spill = x.shape[1] % 3\nif spill:\n    x = F.pad(x, (0, 3 - spill))\nreturn x.view(3, -1, 3).sum(2)"),
        Example(
            "table = self.table\nif x.shape[1] != 6:\n    table = F.interpolate(table, x.shape[1], mode='linear')\n"
            "return x + table[0]",
            "self.table = nn.Parameter(torch.randn(1, 1, 6))",
        ),
    ],
    leaves=[
        Example("if x.dim() == 2:\n    x = F.pad(x, (0, x.shape[1]))\nreturn x"),
        Example("if x.shape[1] % 2:\n    raise ValueError('odd length')\nreturn x + 1"),
        Example("if x.shape[1] == 1:\n    x = F.pad(x, (0, x.shape[0]))\nreturn x"),
    ],
)
def length_branch(subject: Subject) -> Outcomes:
    """A branch that pads to a window, cuts to a limit, resizes a table or rescales a tensor exports for every length.

    For export, padding to a window is done by a ceiling division, and cut off by `index_select`. All else goes through
    `rt.by_size`, which is a Python `if` for every tracer but a torch.export or ONNX export in which the length is
    dynamic. There both sides run, and the test picks. Other tests of shapes stay: rank checks, validation, tests for a
    single step, and tests of one input against another.
    """
    for branch in branches_in(subject.program, Sizes(subject.facts)):
        if plain := plain_windows(subject, branch.node):
            yield Edit(branch.node, REASON, [plain])
        elif is_length_branch(branch) and (changes := lowered(subject, branch)):
            if subject.options.plain:
                yield Refusal(branch.node, REASON, NEEDS_HELPERS)
            else:
                yield Edit(branch.node, REASON, changes, NOTE)


def is_length_branch(branch: Branch) -> bool:
    sizes = branch.sizes
    if isinstance(branch.node, ast.While) or not (sizes.tests_length(branch.node.test) or _uses_amount(branch)):
        return False
    if branch.effects.stores or branch.effects.called_stores or branch.effects.draws:
        return False
    if any(inner.resizes(node) for inner, nodes in branch.code() for node in nodes):
        return True
    own = next(branch.code())[1]
    return any(map(sizes.slices, own)) or _picks_an_amount(branch) or _only_rescales(branch)


def _only_rescales(branch: Branch) -> bool:
    """Whether the sides hold arithmetic on tensors, such as `x = x * scale`, and no more of it runs than that."""
    assignments = [node for part in branch.body for node in ast.walk(part) if isinstance(node, ast.Assign)]
    own = [node for node in next(branch.code())[1] if isinstance(node, ast.stmt) and not isinstance(node, ast.If)]
    is_arithmetic = all(
        isinstance(node.value, ast.BinOp) and ast.unparse(node.targets[0]) == ast.unparse(node.value.left)
        for node in assignments
    )
    are_tensors = all(node in assignments and branch.sizes.facts.value(node.value).only(ARRAYS) for node in own)  # type: ignore[attr-defined]
    return bool(assignments) and is_arithmetic and are_tensors and not branch.effects.units


def _uses_amount(branch: Branch) -> bool:
    """Whether it pads or cuts by the very number that it tests."""
    sizes, name = branch.sizes, branch.sizes.tested_amount(branch.node.test)
    users = [node for node in next(branch.code())[1] if sizes.resizes(node) or sizes.slices(node)] if name else []
    return name in read_names(users)


def _picks_an_amount(branch: Branch) -> bool:
    """Whether the sides only compute a number, for other code to pad or cut by."""
    sizes, facts = branch.sizes, branch.sizes.facts
    values = [getattr(part, "value", part) if isinstance(part, ast.stmt) else part for part in branch.body]
    if not values or not all(facts.value(value).only(NUMBERS) for value in values):
        return False
    if facts.result.only(NUMBERS):
        return sizes.rounds(branch.node.test)
    users = [node for node in facts.excluded if sizes.resizes(node) or sizes.slices(node)]
    used = {source for node in users for inner in ast.walk(node) for source in sizes.behind(inner)}
    return branch.node in used or any(getattr(source, "id", None) in assigned_names(branch.body) for source in used)
