from __future__ import annotations

import ast

from rewriter.analysis.values import Mark
from rewriter.engine.code import Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.private_lists import appends_to, has_one_name
from rewriter.transforms.emulated.sites import candidates


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[Example("found = [0]\nfound.extend((x[0] > 0).nonzero().flatten().tolist())\nreturn x * found[-1]")],
    leaves=[Example("rows = [x[0]]\nrows.extend(x.unbind(0))\nreturn torch.stack(rows)")],
)
def data_extend(subject: Subject) -> Outcomes:
    """`list.extend` traces when tensor values decide how many items it adds.

    `rt.extended` extends the list in eager mode. While tracing it gives a proxy, which takes over the list's name.
    """
    for node in candidates(subject, ast.Expr):
        if (name := appends_to(node, "extend")) is not None and has_one_name(subject, node, name):
            more = node.value.args[0]  # type: ignore[attr-defined]
            if Mark.UNEVEN in subject.value(more).marks | subject.facts.before[node][name].marks:
                code = statements("{name} = {rt}.extended({name}, {more})", name=name, more=more)
                yield Edit(node, f"Tensor values decide how much `{name}` grows.", [Replace(node, code)])
