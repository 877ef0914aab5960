from __future__ import annotations

import ast

from rewriter.analysis.construction import initialiser_of
from rewriter.analysis.contracts import FLOATING_LAYERS
from rewriter.analysis.data_dependence import is_torch_layer, torch_layers
from rewriter.engine.code import Replace, call, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS, TORCH_COMPILERS

_NOTE = "Export still fails if the layer does have another dtype: convert it before."


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    fixes=[
        Example("return self.dense.to(x.dtype)(x)", "self.dense = nn.Linear(4, 4)"),
        Example("return self.dense.to(x.dtype)(x)", "self.dense = nn.Linear(4, 4)", target="export"),
        Example(
            "self.dense = self.dense.to(x.dtype)\nreturn self.dense(x)",
            "self.dense = nn.Linear(4, 4)",
            target="export",
        ),
        Example("self.rates = self.rates.to(x.dtype)\nreturn x * self.rates", "self.rates = nn.Buffer(torch.ones(4))"),
    ],
    leaves=[Example("return x * self.rates.to(x.dtype)", "self.rates = nn.Buffer(torch.ones(4))")],
)
def idle_conversion(subject: Subject) -> Outcomes:
    """A `.to()` that converts a layer or replaces a buffer no longer stops a tracer when it has nothing to convert.

    Export fails on `layer.to(dtype)` even if the layer has that dtype. `torch.compile` fails when `.to()` hands back
    the `nn.Buffer` itself, and that is assigned to the module.
    """
    for node in subject.find(ast.Call):
        if not isinstance(node.func, ast.Attribute) or node.func.attr != "to":
            continue
        target, keywords = node.func.value, {keyword.arg or "": keyword.value for keyword in node.keywords}
        if "" in keywords or any(isinstance(argument, ast.Starred) for argument in node.args):
            continue
        change = Replace(node, call("{rt}.convert_to", target, *node.args, **keywords))
        if any(map(is_torch_layer, subject.value(target).references)) and "device" not in ast.unparse(node):
            reason = "The forward pass converts a layer's weights in place."
            if subject.is_torch_only and len(node.args) == 1 and not keywords:
                if _is_guarded(subject, node):
                    continue
                change = _unless_idle(subject, node, target) or change
            yield Edit(node, reason, [change], _NOTE, blocks=EXPORTERS)
        elif _replaces_buffer(subject, node, target):
            yield Edit(node, "An `nn.Buffer` object is assigned to the module.", [change], blocks=("compile",))


def _is_guarded(subject: Subject, node: ast.Call) -> bool:
    tests = [outer.test for outer in subject.ancestors(node) if isinstance(outer, (ast.If, ast.IfExp))]
    return any(f".dtype != {ast.unparse(node.args[0])}" in ast.unparse(test) for test in tests)


def _unless_idle(subject: Subject, node: ast.Call, layer: ast.expr) -> Replace | None:
    """For a layer with no buffers, where it and the dtype can be evaluated twice."""
    kinds, dtype = torch_layers(subject.value(layer)), node.args[0]
    if (
        not kinds
        or not kinds <= FLOATING_LAYERS
        or any(isinstance(part, ast.Call) for part in (*ast.walk(layer), *ast.walk(dtype)))
    ):
        return None
    test = expression(
        "not {tracing} or any({weight}.dtype != {dtype} for {weight} in {layer}.parameters())",
        tracing=subject.tracing,
        weight=subject.fresh("param"),
        dtype=dtype,
        layer=layer,
    )
    match statement := subject.parent(node):
        case ast.Expr():
            pass
        case ast.Assign([target]) if ast.unparse(target) == ast.unparse(layer):
            pass  # A module's `to` returns the module, so the assignment changes nothing.
        case _:
            return Replace(node, expression("{node} if {test} else {layer}", node=node, test=test, layer=layer))
    return Replace(statement, statements("if {test}:\n    {node}", test=test, node=node))


def _replaces_buffer(subject: Subject, node: ast.Call, target: ast.expr) -> bool:
    statement, path = subject.parent(node), ast.unparse(target)
    if not isinstance(statement, ast.Assign) or path not in map(ast.unparse, statement.targets):
        return False
    initialiser = initialiser_of(subject.unit.source)
    return initialiser is not None and any(
        isinstance(setting, ast.Assign)
        and path in map(ast.unparse, setting.targets)
        and ast.unparse(getattr(setting.value, "func", setting.value)).endswith("Buffer")
        for setting in ast.walk(initialiser.node)
    )
