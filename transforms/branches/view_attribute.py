from __future__ import annotations

import ast

from rewriter.analysis.liveness import in_scope
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS

_VIEWS = ("T", "mT", "H", "mH", "real", "imag")
_PROPERTIES = ("shape", "ndim", "dtype", "device")
_WEIGHT = "self.weight = nn.Parameter(torch.randn(4, 4))"


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    fixes=[
        Example("if x.sum() > 0:\n    x = x @ self.weight.T @ self.weight\nreturn x", _WEIGHT),
        Example("return x @ x.T if x.sum() > 0 else x @ x.mT / 2", target="export"),
        Example("if x.sum() < 0:\n    return x\nreturn x @ x.T @ x", target="export"),
        Example("while x.norm() > 1:\n    x = x @ self.weight.T @ self.weight / 99\nreturn x", _WEIGHT),
    ],
    leaves=[
        Example("if x.sum() > 0:\n    x = x.to(self.weight.dtype) @ self.weight.T\nreturn x", _WEIGHT),
        Example("if x.sum() > 0:\n    x = -x\nreturn x @ x.T"),
    ],
)
def view_attribute(subject: Subject) -> Outcomes:
    """`x.T` becomes `x[...].T` in a branch or a loop on tensor values that reads `x` too.

    Dynamo passes such an attribute to `torch.cond` as an operand of its own, and rejects it for sharing memory with
    `x`. The view of a view is computed inside. The same holds for `mT`, `H`, `mH`, `real` and `imag`.
    """
    views = [
        node for node in subject.find(ast.Attribute) if node.attr in _VIEWS and _is_tensor_path(subject, node.value)
    ]
    if not views:
        return
    branches = [node for node in subject.find(ast.If, ast.IfExp, ast.While) if subject.decides(node.test)]
    regions = [_conditional_code(subject, branch) for branch in branches]
    for view in views:
        if any(view in region and _has_other_use(subject, view, region) for region in regions):
            reason = f"`torch.cond` would take `{ast.unparse(view)}` for an operand that shares memory with another."
            yield Edit(view, reason, [Replace(view.value, expression("{tensor}[...]", tensor=view.value))])


def _is_tensor_path(subject: Subject, node: ast.expr) -> bool:
    """Return whether `node` is a tensor that is reached from a variable by attributes and constant keys alone."""
    root = node
    while isinstance(root, ast.Attribute) or _is_item(subject, root):
        root = root.value  # type: ignore[attr-defined]
    return isinstance(root, ast.Name) and subject.value(node).only(ARRAYS | Kind.INPUT)


def _is_item(subject: Subject, node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and subject.value(node.value).only(Kind.CONTAINER)


def _conditional_code(subject: Subject, branch: ast.If | ast.IfExp | ast.While) -> set[ast.AST]:
    """Return the nodes that run inside the operator. After an early exit, that is all the later code."""
    nodes = set(ast.walk(branch))
    if any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in in_scope([branch])):
        nodes |= {node for node in subject.find(ast.Name, ast.Attribute, ast.Subscript) if node.lineno > branch.lineno}
    return nodes if isinstance(branch, ast.While) else nodes - set(ast.walk(branch.test))


def _has_other_use(subject: Subject, view: ast.Attribute, region: set[ast.AST]) -> bool:
    """Return whether the region needs the tensor in another way. An assignment counts: the other arm hands it on."""
    tensor = ast.unparse(view.value)
    uses = [node for node in region if type(node) is type(view.value) and ast.unparse(node) == tensor]
    return any(attribute_of(subject.parent(use)) not in (view.attr, *_PROPERTIES) for use in uses)
