from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.traced_forms import in_place_of, stands_alone

# Each function that torch has by the same name, and the arguments on which `math` raises an error.
_OUTSIDE_DOMAIN = {
    **dict.fromkeys(("log", "log2", "log10"), "<= 0"),
    "sqrt": "< 0",
    "log1p": "<= -1",
    "exp": "> 709.782712893384",
    **dict.fromkeys(("sin", "cos", "tanh", "atan", "erf", "isnan", "isinf", "isfinite"), ""),
}
_NO_DOUBLES_IN_ONNX = ("atan", "erf")


@rule(
    Stage.LOWER,
    attempt="plain",
    instead_of=("host-value",),
    fixes=[
        Example("scale = x.abs().max().item()\nreturn x / math.sqrt(scale + 1)"),
        Example("return x * math.cos(x.mean())"),
    ],
    leaves=[Example("return x / math.sqrt(x.shape[-1])")],
)
def math_function(subject: Subject) -> Outcomes:
    """Trace a `math` function of a tensor's value, such as `math.sqrt`, as torch's function on a 0-d float64 tensor.

    The result is a Python number again. Where `math` would raise an error, the traced model asserts.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        package, _, name = subject.facts.external(node.func).rpartition(".")
        if package != "math" or name not in _OUTSIDE_DOMAIN or len(node.args) != 1:
            continue
        if name in _NO_DOUBLES_IN_ONNX and "onnx" in subject.options.tracers:
            continue
        if (tensor := _as_double(subject, node.args[0])) is None:
            continue
        before = []
        if outside := _OUTSIDE_DOMAIN[name]:
            if not stands_alone(subject, node) or subject.effects([subject.statement_of(node)]).draws:
                continue
            argument = subject.fresh("argument")
            check = f'torch._assert_async(~({{argument}} {outside}), "math domain error")'
            before = [statements("{argument} = {tensor}\n" + check, argument=argument, tensor=tensor)]
            tensor = argument
        traced = expression(f"{{tensor}}.{name}().item()", tensor=tensor)
        reason = f"`math.{name}` reads a tensor's value into Python."
        yield Edit(node, reason, [in_place_of(subject, node, traced, subject.tracing, before)])


def _as_double(subject: Subject, node: ast.expr) -> Any:
    operation, arguments = subject.traits.operation(node)
    tensor = arguments[0] if operation == "item" else node
    if subject.value(tensor).only(Kind.TENSOR):
        return expression("{tensor}.double()", tensor=tensor)
    if subject.value(node).may_be(DATA) and subject.traits.is_number(node):
        return expression("torch.full((), {number}, dtype=torch.float64)", number=node)
    return None
