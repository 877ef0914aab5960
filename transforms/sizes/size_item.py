from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.host_reads import index_parts, reads_number, size_arguments
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Mark
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.obstacles import tensor_bounds
from rewriter.transforms.sizes.origins import operation_of, origin

_COUNT = "count = (x[:, 0] > 0).sum()\n"


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("host-value", "data-shape"),
    fixes=[
        Example(_COUNT + "return x[: int(count)].sum(0) * float(x.detach().max()) + int(x.detach().min())"),
        Example(_COUNT + "y = torch.zeros_like(x)\ny[:count] = x[:count]\nreturn y + x.repeat(count, 1).sum(0)"),
        Example("rows = x[x[:, 0] > 0]\nreturn rows.sum(0) / max(len(rows), 1)"),
    ],
    leaves=[Example(_COUNT + "return x[:count].sum(0) * int(x.shape[0] / 2)")],
)
def size_item(subject: Subject) -> Outcomes:
    """Read a tensor that is used as a Python number with `.item()`, which export can trace.

    That covers `int(n)` and `float(n)`, a tensor that is given for a size, and one that bounds an assigned slice.
    `int` and `float` of an unbacked number become `torch.sym_int` and `torch.sym_float`, and `len` of a selection
    becomes `.shape[0]`.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Call):
        name, site = subject.facts.external(node.func), subject.facts.calls.get(node)
        if name in ("builtins.int", "builtins.float") and site and len(site.inputs) == 1 and reads_number(site):
            if (code := _converted(subject, name.removeprefix("builtins."), node.args[0])) is not None:
                reason = f"`{ast.unparse(node.func)}` needs a tensor's value in Python."
                yield Edit(node, reason, [Replace(node, code)], prepares=[subject.statement_of(node)])
        elif name == "builtins.len" and site and site.args[0].only(Kind.RAGGED) and _is_one_tensor(subject, node):
            code = expression("{tensor}.shape[0]", tensor=node.args[0])
            reason = "`len` asks for a length that tensor values decide."
            yield Edit(node, reason, [Replace(node, code)], prepares=[subject.statement_of(node)])
    for user in subject.find(ast.Call, ast.Subscript):
        numbers = [(size, _number(subject, size)) for size in _tensor_sizes(subject, user)]
        if numbers and all(code is not None for _, code in numbers):
            changes = [Replace(size, code) for size, code in numbers]
            yield Edit(user, "A tensor is given for a size.", changes, prepares=[user])


def _is_one_tensor(subject: Subject, node: ast.Call) -> bool:
    """Return whether `len` is given a tensor. The analysis does not tell a tuple of results from its items."""
    source = origin(subject, node.args[0])
    operation, arguments = operation_of(subject, source)
    is_found = operation in contracts.SELECTORS and len(arguments) == (2 if operation == "masked_select" else 1)
    if isinstance(source, ast.Call) and torch_layers(subject.value(source.func)) & contracts.ROW_WISE_LAYERS:
        return True
    return is_found or isinstance(source, ast.Subscript | ast.BinOp) or operation in contracts.SAME_ELEMENTS


def _number(subject: Subject, node: ast.expr) -> Any:
    """Return code that gives `node` as a Python number, or `None` if the text does not show how."""
    value = subject.value(node)
    if value.only(ARRAYS):
        return expression("{tensor}.item()", tensor=node)
    if not value.may_be(ARRAYS | UNSURE):
        return None if value.marks & (Mark.NUMPY | Mark.TEXT) else node
    return expression("{n}.item() if torch.is_tensor({n}) else {n}", n=node) if isinstance(node, ast.Name) else None


def _converted(subject: Subject, kind: str, node: ast.expr) -> Any:
    """Return traceable code for `int(node)` or `float(node)`, as `kind` says, or `None` if there is none."""
    category, is_tensor = subject.traits.category(node), subject.value(node).only(ARRAYS)
    if category == "bool":
        return expression("{mask}.long().item()", mask=node) if is_tensor and kind == "int" else None
    number = _number(subject, node)
    if number is None or (category == kind and (is_tensor or subject.value(node).only(Kind.HOST))):
        return number
    return expression(f"torch.sym_{kind}({{number}})", number=number)


def _tensor_sizes(subject: Subject, node: ast.Call | ast.Subscript) -> Iterator[ast.expr]:
    """Yield the tensors that a call takes for sizes, or that bound an assigned slice."""
    if isinstance(node, ast.Subscript):
        if not isinstance(node.ctx, ast.Load) and subject.value(node.value).only(ARRAYS | UNSURE):
            slices = [part for part in index_parts(node) if isinstance(part, ast.Slice)]
            yield from (bound for part in slices for bound in tensor_bounds(subject, part))
        return
    site = subject.facts.calls.get(node)
    if site is None or not size_arguments(site) or site.operation in contracts.TENSOR_SIZED | {"tensor_split"}:
        return
    first, keywords = contracts.SIZE_ARGUMENTS[site.operation]
    takes_tensor_first = bool(site.name) and site.operation not in contracts.FACTORIES
    given = node.args[first + 1 :] if takes_tensor_first else node.args[first:]
    for argument in [*given, *(keyword.value for keyword in node.keywords if keyword.arg in keywords)]:
        parts = argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]
        is_whole_list = site.operation == "pad" and parts == [argument]
        if not is_whole_list and not any(isinstance(part, ast.Starred) for part in parts):
            yield from (part for part in parts if subject.value(part).only(ARRAYS))
