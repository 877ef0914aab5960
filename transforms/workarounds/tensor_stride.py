from __future__ import annotations

import ast

from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.WORKAROUND,
    ("onnx",),
    fixes=[Example("y = x.clone()\nreturn y.as_strided((2, 2, 4), (y.stride()[0], *y.stride()))")],
    leaves=[Example("return x.clone().as_strided((2, 2), (4, 1))")],
)
def tensor_stride(subject: Subject) -> Outcomes:
    """For ONNX, `tensor.stride()` is computed from the sizes: its exporter cannot convert a stride that is dynamic.

    A patch leaves this out unless it is asked for all edits.
    """
    if subject.options.is_minimal:
        return
    for node in subject.find(ast.Call, guarded=True):
        match node:
            case ast.Call(ast.Attribute(tensor, "stride"), [], []) if subject.value(tensor).may_be(ARRAYS):
                change = Replace(node, call("{rt}.strides", tensor))
                yield Edit(node, "ONNX cannot convert a dynamic stride.", [change], blocks=())
