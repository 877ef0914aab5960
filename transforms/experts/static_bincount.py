from __future__ import annotations

import ast

from rewriter.analysis.host_reads import is_of_tensor
from rewriter.engine.code import Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.experts.hits import BINCOUNT_NOTE, BINCOUNT_REASON
from rewriter.transforms.sizes.origins import is_pure, operation_of
from rewriter.transforms.traced_forms import in_place_of, stands_alone

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_SORTED = "ids, order = x.argmax(-1).sort()\nrows, pieces, start = x[order], [], 0\n"
_RUNS = "for expert, n in zip(self.experts, ids.bincount().tolist()):\n"
_COUNTED = "{ids}.new_zeros({size}).index_add(0, {ids}, torch.ones_like({ids}))"


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("data-shape",),
    fixes=[
        Example("return x * sum(n * n for n in torch.bincount(x.argmax(-1), minlength=4).tolist())"),
        Example(
            _SORTED + _RUNS + "    pieces.append(expert(rows[start : start + n]))\n    start += n\n"
            "return torch.cat(pieces)",
            _EXPERTS,
        ),
    ],
    leaves=[
        Example("return x * x.argmax(-1).bincount().max()"),
        Example(_SORTED + _RUNS + "    x = expert(x) + n\nreturn x", _EXPERTS),
    ],
)
def static_bincount(subject: Subject) -> Outcomes:
    """Trace `bincount(ids, minlength=n)` as an `index_add` into `n` zeros, which has a static length."""
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        operation, arguments = operation_of(subject, node)
        lengths = [keyword.value for keyword in node.keywords if keyword.arg == "minlength"]
        if operation != "bincount" or len(arguments) != 2 or not lengths:
            continue
        ids, size = arguments[0], lengths[0]
        if subject.traits.is_static(size) and is_of_tensor(subject.facts.calls[node]) and is_pure(subject, [ids]):
            yield Edit(node, BINCOUNT_REASON, [_counted(subject, node, ids, size)], BINCOUNT_NOTE)


def _counted(subject: Subject, node: ast.Call, ids: ast.expr, size: ast.expr) -> Replace:
    statement, tracing = subject.statement_of(node), subject.tracing
    as_long = expression("{ids}.long()", ids=ids)
    if not stands_alone(subject, node) or subject.effects([statement]).writes:
        counted = expression(_COUNTED, ids=as_long, size=size)
        code = expression("{counted} if {tracing} else {node}", counted=counted, tracing=tracing, node=node)
        return Replace(node, code)
    name = subject.fresh("ids")
    named, counted = statements("{name} = {ids}", name=name, ids=as_long), expression(_COUNTED, ids=name, size=size)
    return in_place_of(subject, node, counted, tracing, [named])
