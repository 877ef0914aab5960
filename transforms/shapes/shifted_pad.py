from __future__ import annotations

import ast

from rewriter.analysis.host_reads import index_parts
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.sizes.origins import integer

_EITHER = "{{padded}}[{}] if torch.compiler.is_exporting() and {{tensor}}.numel() > 0 else {{node}}"


@rule(
    Stage.GUARD,
    EXPORTERS,
    fixes=[Example("return F.pad(x.sum(1).cumsum(0)[:-1], (1, 0))", target="export")],
    leaves=[Example("return F.pad(x.sum(1)[:-1], (0, 1))", target="export")],
)
def shifted_pad(subject: Subject) -> Outcomes:
    """`F.pad(x[:-1], (1, 0))` pads first and cuts afterwards under export, so that it does not pin the length.

    With two items the slice has one, and export pins each size of 1. A patch leaves this out unless it is asked for
    all edits.
    """
    if subject.options.is_minimal:
        return
    for node in subject.find(ast.Call):
        match node:
            case ast.Call(_, [ast.Subscript(tensor) as cut, ast.Tuple([left, right])], []):
                is_pad = subject.facts.external(node.func) == "torch.nn.functional.pad"
            case _:
                continue
        parts = [ast.unparse(part) for part in index_parts(cut)]
        is_shift = set(parts[:-1]) <= {":", "..."} and parts[-1] == ":-1" and (integer(left), integer(right)) == (1, 0)
        if is_pad and is_shift and subject.value(tensor).fed and "export" not in subject.facts.excluded[node]:
            effects = subject.effects([tensor])
            if not (effects.writes or effects.draws or _is_done(subject, node)):
                padded = Moved(node, {cut: tensor})
                code = expression(_EITHER.format(", ".join(parts)), padded=padded, tensor=tensor, node=node)
                reason = "The slice pins an export whose example has two items."
                yield Edit(node, reason, [Replace(node, code)], blocks=())


def _is_done(subject: Subject, node: ast.Call) -> bool:
    choice = subject.parent(node)
    return isinstance(choice, ast.IfExp) and "is_exporting" in ast.unparse(choice.test)
