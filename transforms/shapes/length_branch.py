from __future__ import annotations

from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.shapes.both_sides import branches_in, lowered
from rewriter.transforms.shapes.length_tests import is_length_branch, past_the_limit
from rewriter.transforms.shapes.plain_windows import plain_windows
from rewriter.transforms.shapes.sizes import NEEDS_HELPERS, Sizes

REASON = "The branch pins an export to lengths on the example's side of the test."
NOTE = "An export with a dynamic length computes both sides."


@rule(
    Stage.WORKAROUND,
    EXPORTERS,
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
        Example(
            "n, base = x.shape[1], 100.0\nif n > 3:\n    base = base * (2 * n / 3 - 1) ** 1.5\n"
            "return x / base ** torch.linspace(0, 1, 3)[:, None]"
        ),
    ],
    leaves=[
        Example("if x.dim() == 2:\n    x = F.pad(x, (0, x.shape[1]))\nreturn x"),
        Example("if x.shape[1] % 2:\n    raise ValueError('odd length')\nreturn x + 1"),
        Example("if x.shape[1] == 1:\n    x = F.pad(x, (0, x.shape[0]))\nreturn x"),
    ],
)
def length_branch(subject: Subject) -> Outcomes:
    """A branch that pads to a window, cuts to a limit, resizes a table or scales by the length exports at any length.

    For export, padding to a window is done by a ceiling division, and cut off by `index_select`. All else goes through
    `rt.by_size`, which is a Python `if` for every tracer but a torch.export or ONNX export in which the length is
    dynamic. There both sides run, and the test picks. Other tests of shapes stay: rank checks, validation, tests for a
    single step, and tests of one input against another.
    """
    for branch in branches_in(subject.program, Sizes(subject.facts)):
        if plain := plain_windows(subject, branch.node):
            yield Edit(branch.node, REASON, [plain])
        elif is_length_branch(branch) and (changes := lowered(subject, branch, past_the_limit(branch))):
            if subject.options.plain:
                yield Refusal(branch.node, REASON, NEEDS_HELPERS)
            else:
                yield Edit(branch.node, REASON, changes, NOTE)
