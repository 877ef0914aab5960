from __future__ import annotations

import ast

from rewriter.analysis.data_dependence import is_proxy
from rewriter.analysis.host_reads import index_parts, is_emulator_call
from rewriter.analysis.liveness import root_name
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Mark
from rewriter.engine.code import Moved, Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.origins import is_pure

_BY_HAND = """
i, compiling = x[:, 0].argmax(), torch.compiler.is_compiling()
return x[i[None]][0] if compiling and torch.is_tensor(i) else x[i]
"""


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    fixes=[
        Example("return x[x[:, 0].argmax()] + x[:, x[0].argmin() - 1].sum()", target="compile"),
        Example(
            "i = x[0].argmax() - 1\nreturn self.table[i] if i >= 0 else self.table[0]", "self.table = torch.eye(4)"
        ),
        Example("return x[0] if not torch.compiler.is_compiling() and len(x) > 9 else x[x[0, :3].argmax()]"),
    ],
    leaves=[
        Example("return x[x[:, 0].argsort()]"),
        Example("y = x.clone()\nrow = y[x[:, 0].argmax()]\nrow += 1\nreturn y"),
        Example(_BY_HAND),
    ],
)
def scalar_index(subject: Subject) -> Outcomes:
    """Trace `x[i]`, where `i` is a 0-d tensor, as `x[i[None]][0]`.

    torch.compile reads a 0-d index into Python, and fails or breaks the graph. So does export, inside a branch.
    """
    for node in subject.find(ast.Subscript):
        parts = index_parts(node)
        tensors = [part for part in parts if subject.value(part).holds(ARRAYS | UNSURE)]
        if not tensors or not _reads_tensor(subject, node) or _has_traced_form(subject, node):
            continue
        if not all(_is_scalar_index(subject, part) for part in tensors) or (drop := _drop_dim(parts, tensors)) is None:
            continue
        if ("compile" in subject.options.tracers or _is_in_branch(subject, node)) and _may_be_copy(subject, node):
            wider = Moved(node, {part: expression("{index}[None]", index=Moved(part, {})) for part in tensors})
            unsure = [part for part in (node.value, *tensors) if not subject.value(part).only(ARRAYS)]
            checks = [f"torch.is_tensor({ast.unparse(part)})" for part in unsure]
            test = " and ".join(["torch.compiler.is_compiling()", *checks])
            code = expression(f"{{wider}}[{drop}] if {{test}} else {{node}}", wider=wider, test=test, node=node)
            yield Edit(node, "A 0-d tensor is used as an index.", [Replace(node, code)])


def _reads_tensor(subject: Subject, node: ast.Subscript) -> bool:
    """Return whether `node` reads from a tensor of static shape, by no index that the emulator holds."""
    container, index = subject.value(node.value), subject.value(node.slice)
    is_tensor = container.only(Kind.TENSOR) or (container.only(Kind.TENSOR | UNSURE) and bool(root_name(node.value)))
    return isinstance(node.ctx, ast.Load) and is_tensor and not is_emulator_call(node.value) and not is_proxy(index)


def _has_traced_form(subject: Subject, node: ast.AST) -> bool:
    """Return whether `node` is the fallback in `... if is_compiling() and ... else node`, as this rule leaves it."""
    for outer in subject.ancestors(node):
        match outer:
            case ast.IfExp(ast.BoolOp(ast.And(), tests), _, fallback) if node in ast.walk(fallback):
                if any("compile" in subject.value(test).true_under for test in tests):
                    return True
    return False


def _is_scalar_index(subject: Subject, part: ast.expr) -> bool:
    """Return whether `part` is a 0-d integer, as an example run, its definition, or a branch on its value shows."""
    value = subject.value(part)
    if isinstance(part, ast.Slice) or Mark.MASK in value.marks or subject.traits.category(part) in ("bool", "float"):
        return False
    if any(is_constant(inner, None) for inner in ast.walk(part)):
        return False
    if subject.place(part) in subject.program.evidence.scalar_indices or subject.traits.is_scalar(part):
        return True
    compared = [test.left for test in subject.facts.tests - subject.facts.guesses if isinstance(test, ast.Compare)]
    return isinstance(part, ast.Name) and any(
        isinstance(side, ast.Name)
        and side.id == part.id
        and subject.traits.definitions(side) == subject.traits.definitions(part)
        for side in compared
    )


def _drop_dim(parts: list[ast.expr], tensors: list[ast.expr]) -> str | None:
    """Return the subscript that takes the added dimension away again, if the text shows where it is."""
    start = parts.index(tensors[0])
    if parts[start : start + len(tensors)] != tensors:
        return None
    before = parts[:start]
    if any(is_constant(part, ...) for part in before):
        return "..., 0" if parts[-1] is tensors[-1] else None
    kept = [part for part in before if isinstance(part, ast.Slice) or is_constant(part, None)]
    are_plain = all(part in kept or isinstance(part, (ast.Constant, ast.UnaryOp)) for part in before)
    return ", ".join([*[":"] * len(kept), "0"]) if are_plain else None


def _is_in_branch(subject: Subject, node: ast.AST) -> bool:
    branches = [outer for outer in subject.ancestors(node) if isinstance(outer, (ast.If, ast.IfExp, ast.While))]
    return any(subject.decides(branch.test) for branch in branches)


def _may_be_copy(subject: Subject, node: ast.Subscript) -> bool:
    """Return whether a copy can stand for eager mode's view, which would show a change in place."""
    changed = subject.effects(subject.node.body).mutated
    is_shared = any(node in ast.walk(t) or subject.value(t).storage & subject.value(node).storage for t in changed)
    return not is_shared and is_pure(subject, [node])
