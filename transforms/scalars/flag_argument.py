from __future__ import annotations

import ast

from rewriter.analysis.contracts import FLAG_KEYWORDS
from rewriter.analysis.host_reads import reads_number
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.sizes.origins import is_pure, origin

_ATTENTION = "heads = x[None, None]\nreturn F.scaled_dot_product_attention(heads, heads, heads, is_causal={})"


@rule(
    Stage.GUARD,
    fixes=[
        Example(_ATTENTION.format("bool(x.sum() > 0)")),
        Example("largest = (x.sum() > 0).item()\nreturn x.topk(2, largest=largest)[0]"),
    ],
    leaves=[Example(_ATTENTION.format("len(x) > 1"))],
)
def flag_argument(subject: Subject) -> Outcomes:
    """Replace a torch call whose flag, such as `is_causal`, comes from tensor values by a choice between two calls.

    torch takes only a Python `bool` there. The choice is then lowered like any other.
    """
    for node in subject.find(ast.Call):
        if node not in subject.facts.calls or not subject.traits.operation(node)[0]:
            continue
        for flag in (word.value for word in node.keywords if word.arg in FLAG_KEYWORDS):
            if _is_read_from_tensor(subject, flag) and is_pure(subject, [*node.args, *node.keywords]):
                on, off = (Moved(node, {flag: answer}) for answer in ("True", "False"))
                code = expression("{on} if {flag} else {off}", on=on, flag=flag, off=off)
                yield Edit(node, "Tensor values decide a flag of this call.", [Replace(node, code)], prepares=[node])
                break


def _is_read_from_tensor(subject: Subject, flag: ast.expr) -> bool:
    source = origin(subject, flag)
    sites = [subject.facts.calls[part] for part in ast.walk(source) if part in subject.facts.calls]
    is_read = any(reads_number(site) and site.inputs[0].may_be(ARRAYS) for site in sites)
    is_tested = any(part in subject.facts.tests and subject.value(part).only(ARRAYS) for part in ast.walk(source))
    return subject.value(flag).may_be(Kind.HOST) and (is_read or is_tested)
