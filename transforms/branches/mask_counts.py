"""Recognises the size of `x[mask]`, which is a sum over the mask and needs no selection."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import expression
from rewriter.engine.subject import Subject


def as_mask_sum(subject: Subject, node: ast.expr) -> Any:
    """Return the 0-d tensor that equals `node`, if that is the length or the number of elements of `x[mask]`."""
    match node:
        case ast.Call(func=ast.Attribute(value=selection, attr="numel" | "nelement"), args=[]):
            counts_elements = True
        case (
            ast.Call(func=ast.Name(id="len"), args=[selection])
            | ast.Call(func=ast.Attribute(value=selection, attr="size"), args=[ast.Constant(value=0)])
            | ast.Subscript(value=ast.Attribute(value=selection, attr="shape"), slice=ast.Constant(value=0))
        ):
            counts_elements = False
        case _:
            return None
    match selection:
        case ast.Subscript(value=ast.Name() as tensor, slice=ast.Name() as mask) if _is_mask(subject, mask):
            if not subject.value(tensor).may_be(ARRAYS | Kind.INPUT):
                return None
            if not counts_elements or _has_shape_of(subject, mask, tensor):
                return expression("{mask}.sum()", mask=mask)
            return expression("{mask}.sum() * {tensor}.shape[{mask}.dim() :].numel()", mask=mask, tensor=tensor)
    return None


def _is_mask(subject: Subject, node: ast.Name) -> bool:
    return subject.value(node).only(Kind.TENSOR | Kind.INPUT) and subject.traits.category(node) == "bool"


def _has_shape_of(subject: Subject, node: ast.expr, tensor: ast.Name) -> bool:
    traits = subject.traits
    if isinstance(node, ast.Name):
        match traits.definitions(node):
            case [ast.expr() as source] if source.lineno < node.lineno:
                return _has_shape_of(subject, source, tensor)
        return False
    operation, arguments = traits.operation(node)
    if operation == "to":
        return _has_shape_of(subject, arguments[0], tensor)
    match operation, arguments:
        case "expand_as", [_, ast.Name() as other]:
            return other.id == tensor.id and traits.definitions(other) == traits.definitions(tensor)
    return False
