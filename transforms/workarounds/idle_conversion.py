from __future__ import annotations

import ast

from rewriter.analysis.contracts import FLOATING_LAYERS
from rewriter.analysis.data_dependence import is_torch_layer, torch_layers
from rewriter.analysis.operators import argument
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.engine.code import Replace, call, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS, TORCH_COMPILERS
from rewriter.transforms.spellings import assignments_of, keywords_of
from rewriter.transforms.state.attributes import initial_values
from rewriter.transforms.workarounds.conversions import is_under_dtype_test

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
        Example("return self.dense.to(dtype=x.dtype)(x)", "self.dense = nn.Linear(4, 4)", target="export"),
        Example(
            "self.rates = self.rates.to(dtype=x.dtype)\nreturn x * self.rates",
            "self.rates: torch.Tensor = Kept(torch.ones(4))",
            "from torch.nn import Buffer as Kept",
        ),
    ],
    leaves=[Example("return x * self.rates.to(x.dtype)", "self.rates = nn.Buffer(torch.ones(4))")],
)
def idle_conversion(subject: Subject) -> Outcomes:
    """A `.to()` on a layer or a buffer no longer stops a tracer when it has nothing to convert.

    Export fails on `layer.to(dtype)` even if the layer has that dtype. `torch.compile` fails when `.to()` hands back
    the `nn.Buffer` itself, and that is assigned to the module.
    """
    for node in subject.find(ast.Call):
        site = subject.facts.calls.get(node)
        if site is None or site.open_ended or not isinstance(node.func, ast.Attribute) or node.func.attr != "to":
            continue
        target = node.func.value
        change = Replace(node, call("{rt}.convert_to", target, *node.args, **keywords_of(node)))
        if any(map(is_torch_layer, subject.value(target).references)) and not _names_device(node):
            is_alone = len(node.args) + len(node.keywords) == 1
            if subject.is_torch_only and (dtype := argument(site, 0, "dtype")) and is_alone:
                if is_under_dtype_test(subject, node, dtype):
                    continue
                change = _unless_idle(subject, node, target, dtype) or change
            reason = "The forward pass converts a layer's weights in place."
            yield Edit(node, reason, [change], _NOTE, blocks=EXPORTERS)
        elif _replaces_buffer(subject, node, target):
            yield Edit(node, "An `nn.Buffer` object is assigned to the module.", [change], blocks=("compile",))


def _names_device(node: ast.Call) -> bool:
    """Return whether an argument is called a device. The analysis does not tell a device from a dtype."""
    parts = [part for given in (*node.args, *node.keywords) for part in ast.walk(given)]
    return any("device" in word for word in (*keywords_of(node), *map(name_of, parts), *map(attribute_of, parts)))


def _unless_idle(subject: Subject, node: ast.Call, layer: ast.expr, dtype: ast.expr) -> Replace | None:
    """Put the call under a test of the dtypes, if the layer has no buffers and both can be evaluated twice."""
    kinds = torch_layers(subject.value(layer))
    has_calls = any(isinstance(part, ast.Call) for part in (*ast.walk(layer), *ast.walk(dtype)))
    if not kinds or not kinds <= FLOATING_LAYERS or has_calls:
        return None
    test = expression(
        "not {tracing} or any({weight}.dtype != {dtype} for {weight} in {layer}.parameters())",
        tracing=subject.tracing,
        weight=subject.fresh("param"),
        dtype=dtype,
        layer=layer,
    )
    statement = subject.parent(node)
    # A module's `to` returns the module, so an assignment to the layer itself changes nothing.
    if isinstance(statement, ast.Expr) or _assigned_paths(statement) == [ast.unparse(layer)]:
        return Replace(statement, statements("if {test}:\n    {node}", test=test, node=node))
    return Replace(node, expression("{node} if {test} else {layer}", node=node, test=test, layer=layer))


def _assigned_paths(statement: ast.AST) -> list[str]:
    return [ast.unparse(target) for target, _ in assignments_of(statement)]


def _replaces_buffer(subject: Subject, node: ast.Call, target: ast.expr) -> bool:
    if (path := ast.unparse(target)) not in _assigned_paths(subject.parent(node)):
        return False
    return any(subject.unit.source.module.dotted(value).endswith("Buffer") for value in initial_values(subject, path))
