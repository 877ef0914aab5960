from __future__ import annotations

import ast

from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.masks.uniformity import PREMISE, skippable_test

_BIAS = """
def padding_bias(keep, dtype):
    if keep.all():
        return None
    return (~keep).to(dtype) * {lowest}
"""
_ATTEND = (
    "keep = x @ x.T > -1\nmask = None if keep.all() else keep\nreturn F.scaled_dot_product_attention(x, x, x, {})"
)
_ADD = "bias = padding_bias(x > 0, x.dtype)\nif bias is not None:\n    x = x + bias\nreturn x.softmax(-1)"


@rule(
    Stage.GUARD,
    attempt="plain",
    instead_of=("optional-tensor",),
    fixes=[
        Example(_ADD, outside=_BIAS.format(lowest="torch.finfo(dtype).min")),
        Example("keep = (x > 0).long()\nif not torch.all(keep == 1):\n    x = (x * keep).to(x.dtype)\nreturn x"),
        Example(_ATTEND.format("attn_mask=mask")),
    ],
    leaves=[
        Example(_ADD, outside=_BIAS.format(lowest="-math.inf")),
        Example(_ATTEND.format("attn_mask=mask, is_causal=mask is None")),
        Example("keep = x > 0\nif not keep.all():\n    x = x * keep + 1\nreturn x"),
    ],
)
def mask_shortcut(subject: Subject) -> Outcomes:
    """Always apply a mask while tracing, where eager mode skips one that masks nothing and the numbers are the same.

    The mask is followed from the test to every use, through calls, returns and tuples. Each use must change nothing:
    a product with ones, a sum with zeros, a `masked_fill` of no element, or attention whose `is_causal` is false.
    """
    for branch in subject.find(ast.If, ast.IfExp):
        if subject.decides(branch.test) and (test := skippable_test(subject, branch)) and subject.decides(test.node):
            reason = "Tensor values decide whether a mask is skipped."
            note = f"A traced model always applies the mask, which gives the same numbers. {PREMISE}"
            yield Edit(branch, reason, [test.left_to_eager(subject)], note)
