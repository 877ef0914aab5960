from __future__ import annotations

import ast

from rewriter.analysis.data_dependence import is_proxy
from rewriter.analysis.host_reads import index_parts, is_wrapped
from rewriter.analysis.liveness import root_name
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Mark
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    fixes=[
        Example("return x[x[:, 0].argmax()] + x[:, x[0].argmin() - 1].sum()", target="compile"),
        Example(
            "i = x[0].argmax() - 1\nreturn self.table[i] if i >= 0 else self.table[0]", "self.table = torch.eye(4)"
        ),
    ],
    leaves=[
        Example("return x[x[:, 0].argsort()]"),
        Example("y = x.clone()\nrow = y[x[:, 0].argmax()]\nrow += 1\nreturn y"),
    ],
)
def scalar_index(subject: Subject) -> Outcomes:
    """While compiling, an index that is a 0-d tensor gets a dimension, which the result then loses.

    torch.compile reads a 0-d index into Python, and fails or breaks the graph. So does export, inside a branch.
    """
    for node in subject.find(ast.Subscript):
        parts = index_parts(node)
        tensors = [part for part in parts if subject.value(part).holds(ARRAYS | UNSURE)]
        if (
            not tensors
            or not isinstance(node.ctx, ast.Load)
            or not _reads_tensor(subject, node)
            or _is_done(subject, node)
        ):
            continue
        if not all(_is_scalar_index(subject, part) for part in tensors) or (first := _first(parts, tensors)) is None:
            continue
        if ("compile" in subject.options.tracers or _is_in_branch(subject, node)) and _may_be_copy(subject, node):
            wider = Moved(node, {part: expression("{index}[None]", index=Moved(part, {})) for part in tensors})
            unsure = [part for part in (node.value, *tensors) if not subject.value(part).only(ARRAYS)]
            test = " and ".join(
                ["torch.compiler.is_compiling()", *(f"torch.is_tensor({ast.unparse(p)})" for p in unsure)]
            )
            code = expression(f"{{wider}}[{first}] if {{test}} else {{node}}", wider=wider, test=test, node=node)
            yield Edit(node, "A 0-d tensor is used as an index.", [Replace(node, code)])


def _reads_tensor(subject: Subject, node: ast.Subscript) -> bool:
    """Whether it indexes a tensor of static shape, by nothing that the emulator holds."""
    container, index = subject.value(node.value), subject.value(node.slice)
    is_tensor = container.only(Kind.TENSOR) or (container.only(Kind.TENSOR | UNSURE) and bool(root_name(node.value)))
    return is_tensor and not is_wrapped(node.value) and not is_proxy(index)


def _is_done(subject: Subject, node: ast.Subscript) -> bool:
    choices = [outer for outer in subject.ancestors(node) if isinstance(outer, ast.IfExp)]
    return any(node in ast.walk(choice.orelse) and "is_compiling()" in ast.unparse(choice.test) for choice in choices)


def _was_seen(subject: Subject, node: ast.AST) -> bool:
    return subject.place(node) in subject.program.evidence.scalar_indices


def _is_scalar_index(subject: Subject, part: ast.expr) -> bool:
    value = subject.value(part)
    if isinstance(part, ast.Slice) or Mark.MASK in value.marks or subject.traits.category(part) in ("bool", "float"):
        return False
    if any(isinstance(inner, ast.Constant) and inner.value is None for inner in ast.walk(part)):
        return False
    if _was_seen(subject, part) or subject.traits.is_scalar(part):
        return True
    compared = [test.left for test in subject.facts.tests - subject.facts.guesses if isinstance(test, ast.Compare)]
    return isinstance(part, ast.Name) and any(
        isinstance(side, ast.Name)
        and side.id == part.id
        and subject.traits.definitions(side) == subject.traits.definitions(part)
        for side in compared
    )


def _first(parts: list[ast.expr], tensors: list[ast.expr]) -> str | None:
    """Return the subscript that takes the added dimension away again, if the text shows where it is."""
    start = parts.index(tensors[0])
    if parts[start : start + len(tensors)] != tensors:
        return None
    before = [ast.unparse(part) for part in parts[:start]]
    if "..." in before:
        return "..., 0" if parts[-1] is tensors[-1] else None
    kept = [part for part in parts[:start] if isinstance(part, ast.Slice) or ast.unparse(part) == "None"]
    are_plain = all(part in kept or isinstance(part, (ast.Constant, ast.UnaryOp)) for part in parts[:start])
    return ", ".join([*[":"] * len(kept), "0"]) if are_plain else None


def _is_in_branch(subject: Subject, node: ast.AST) -> bool:
    branches = [outer for outer in subject.ancestors(node) if isinstance(outer, (ast.If, ast.IfExp, ast.While))]
    return any(subject.decides(branch.test) for branch in branches)


def _may_be_copy(subject: Subject, node: ast.Subscript) -> bool:
    """Eager mode gives a view, which shows a change in place, and the subscript is evaluated once."""
    own, changed = subject.effects([node]), subject.effects(subject.node.body).mutated
    is_shared = any(node in ast.walk(t) or subject.value(t).storage & subject.value(node).storage for t in changed)
    return not (is_shared or own.writes or own.draws)
