from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.contracts import words
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import is_constant, is_name
from rewriter.analysis.values import ARRAYS, NUMBERS, UNSURE
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import named_arguments, variables_in

# These keep the largest element of a tensor.
_REARRANGING = words("unsqueeze view reshape expand expand_as repeat contiguous clone long flatten")
REASON = "A length is computed from the values of the positions."


@rule(
    Stage.GUARD,
    (),
    fixes=[
        Example(
            "positions = torch.arange(x.shape[1]).unsqueeze(0)\nlength = positions.max() + 1\n"
            "if length > 2:\n    x = x / length\nreturn x"
        )
    ],
    leaves=[Example("steps = torch.arange(x.shape[1]) * 2\nreturn x / (steps.max() + 1)")],
)
def length_from_shape(subject: Subject) -> Outcomes:
    """`positions.max() + 1` is taken from a shape, where the positions provably come from `torch.arange`.

    Elsewhere the length stays a tensor, and branches on it are lowered: the shape is wrong for cached decoding,
    offsets, left padding and packed sequences. An unsafe rewrite assumes that none of those occur.
    """
    for node in subject.find(ast.BinOp):
        if not isinstance(node.op, ast.Add) or not is_constant(node.right, 1):
            continue
        positions = _largest_of(subject, node.left)
        if positions is None or not _is_used_as_number(subject, node):
            continue
        if (length := _proven_length(subject, positions, node)) is not None:
            yield Edit(node, REASON, [Replace(node, length)])
        elif isinstance(positions, ast.Name) and "position" in positions.id:
            assumes = f"`{positions.id}` counts from 0, as it does without a cache, offsets, left padding or packing"
            yield Edit(node, REASON, [Replace(node, expression("{own}.shape[-1]", own=positions))], assumes=assumes)


def _largest_of(subject: Subject, node: ast.expr) -> ast.expr | None:
    """Return `x` for `x.max()`, also inside `int(...)` or before `.item()`."""
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    if site is None or len(site.inputs) != 1:
        return None
    inner = named_arguments(site, "input").get("input")
    if site.operation in ("item", "int"):
        return _largest_of(subject, inner) if inner else None
    is_largest = site.operation in ("max", "amax") and not site.name.startswith("builtins.")
    return inner if is_largest and site.inputs[0].may_be(ARRAYS | UNSURE) else None


def _is_used_as_number(subject: Subject, node: ast.expr) -> bool:
    """Return whether a Python number, which has none of a tensor's methods, can take the place of `node`."""
    parent = subject.parent(node)
    names = assigned_names(parent.targets) if isinstance(parent, ast.Assign) else []
    uses = [node, *(name for name in subject.find(ast.Name) if name.id in names and isinstance(name.ctx, ast.Load))]
    for use in uses:
        outer = subject.parent(use)
        callee = subject.facts.external(outer.func) if isinstance(outer, ast.Call) else ""
        needs_tensor = callee.startswith("torch.") and callee != "torch.arange"
        if needs_tensor or isinstance(outer, (ast.Attribute, ast.Return)):
            return False
    return True


def _proven_length(subject: Subject, positions: ast.expr, use: ast.expr) -> Any:
    """Return the end of the `torch.arange` from which `positions` comes, or `None`."""
    node: Any = positions
    while True:
        site = subject.facts.calls.get(node)
        if isinstance(node, ast.Name):
            node = _only_value(subject, node.id, use)
        elif isinstance(node, ast.Subscript) and set(ast.unparse(node.slice).strip("()").split(", ")) <= {"None", ":"}:
            node = node.value
        elif site is not None and not site.name and site.operation in _REARRANGING:
            node = node.func.value
        else:
            break
    if site is None or site.name != "torch.arange":
        return None
    if set(site.keywords) - {"device", "dtype"} or not 1 <= len(site.args) <= 2:
        return None
    end = node.args[-1]
    is_integer = "dtype" not in site.keywords or any(
        ast.unparse(k.value).endswith(("long", "int64")) for k in node.keywords
    )
    writes = [write for name in variables_in([end]) for write in _writes_before(subject, name.id, use)]
    rebound = any(write.lineno >= node.lineno for write in writes)
    in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer in subject.ancestors(use))
    return end if is_integer and all(arg.only(NUMBERS) for arg in site.args) and not rebound and not in_loop else None


def _only_value(subject: Subject, name: str, use: ast.expr) -> ast.expr | None:
    """Return the expression that `name` holds at `use`, if one assignment in an enclosing block settles that."""
    if not (writes := _writes_before(subject, name, use)):
        return None
    last, storage = subject.parent(writes[-1]), subject.value(writes[-1]).storage
    is_changed = any(storage & subject.value(target).storage for target in subject.effects(subject.node.body).mutated)
    if is_changed or not isinstance(last, ast.Assign) or any(is_name(node, name) for node in ast.walk(last.value)):
        return None
    block = subject.draft.block_of(last)
    return last.value if any(outer in block for outer in subject.ancestors(use)) else None


def _writes_before(subject: Subject, name: str, use: ast.expr) -> list[ast.Name]:
    writes = [node for node in subject.find(ast.Name) if node.id == name and isinstance(node.ctx, ast.Store)]
    return [write for write in writes if write.lineno < use.lineno]
