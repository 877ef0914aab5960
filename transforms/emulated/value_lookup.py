"""Python containers that are indexed by tensor values."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis.host_reads import is_from_values
from rewriter.analysis.values import ARRAYS, Kind, Mark
from rewriter.engine.code import Replace, call, expression, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.sites import candidates, excerpt, wrap
from rewriter.transforms.emulated.windows import as_bounds

_HEADS = "self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example("return self.heads[x[0].argmax()](x)", init=_HEADS),
        Example("return x * self.gains[int(x.sum() > 0)]", init="self.gains = [0.5, 2.0]"),
        Example(
            "return self.heads[f'task_{(x.sum() > 0).long()}'](x)",
            init="self.heads = nn.ModuleDict({'task_0': nn.Linear(4, 4), 'task_1': nn.Tanh()})",
        ),
    ],
    leaves=[Example("return self.heads[x.shape[0]](x)", init=_HEADS)],
)
def value_lookup(subject: Subject) -> Outcomes:
    """A list, a dictionary or a `ModuleList` that is indexed by a tensor's value is looked up inside the graph.

    Numbers and tensors are selected. Of several modules only the chosen one runs, each behind its own `torch.cond`.
    A key may be a name with the value in it, as in `f"expert_{index}"`. A missing key or index is still rejected.
    """
    for node in candidates(subject, ast.Subscript, ast.Call, ast.JoinedStr):
        if isinstance(node, ast.JoinedStr):
            yield from _numbered_name(subject, node)
        elif isinstance(node, ast.Subscript):
            container, key = subject.value(node.value), subject.value(node.slice)
            is_python = container.may_be(Kind.CONTAINER) or container.only(Kind.STATIC | Kind.NONE)
            if is_python and not container.may_be(ARRAYS) and (is_from_values(key) or Mark.TEXT in key.marks):
                ends = (node.slice.lower, node.slice.upper) if isinstance(node.slice, ast.Slice) else (None, None)
                hints = [*as_bounds(subject, ends[0], None), *as_bounds(subject, None, ends[1])]
                for edit in wrap(node, node.value, _reason(node)):
                    yield dataclasses.replace(edit, changes=[*edit.changes, *hints])
        elif (site := subject.facts.calls[node]).name == "builtins.getattr":
            if any(Mark.TEXT in name.marks for name in site.args[1:2]):
                yield from wrap(node, node.func, _reason(node))
        elif Mark.TEXT in subject.value(node).marks and site.operation in ("format", "str") and _is_key(subject, node):
            yield from wrap(node, node.func.value if isinstance(node.func, ast.Attribute) else node.func, "")


def _reason(node: ast.expr) -> str:
    return f"Tensor values pick the item {excerpt(node)}."


def _numbered_name(subject: Subject, node: ast.JoinedStr) -> Outcomes:
    """Rewrite an f-string with one tensor value in it, which serves as a key, as a call of `format`."""
    fields = [part for part in node.values if isinstance(part, ast.FormattedValue)]
    if len(fields) != 1 or fields[0].format_spec is not None or fields[0].conversion != -1:
        return
    if Mark.TEXT in subject.value(node).marks and _is_key(subject, node):
        texts = [None if part in fields else ast.literal_eval(part) for part in node.values]
        pieces = ["{}" if text is None else text.replace("{", "{{").replace("}", "}}") for text in texts]
        method = expression("{rt}.emulate({text}).format", text=literal("".join(pieces)))
        yield Edit(node, "", [Replace(node, call(method, fields[0].value))])


def _is_key(subject: Subject, node: ast.expr) -> bool:
    """Return whether the string `node` serves only to look something up."""
    match parent := subject.parent(node):
        case ast.Assign([ast.Name(name)]):
            uses = [use for use in subject.find(ast.Name) if use.id == name and isinstance(use.ctx, ast.Load)]
            return all(not isinstance(subject.parent(use), ast.Assign) and _is_key(subject, use) for use in uses)
        case ast.Call(function, [_, key, *_]):
            return subject.facts.external(function) == "builtins.getattr" and key is node
    return isinstance(parent, ast.Subscript) and parent.slice is node and isinstance(parent.ctx, ast.Load)
