from __future__ import annotations

import ast
import inspect
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.host_reads import index_parts, is_emulator_call, may_be_mask
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Mark
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.torchax.gaps import BLOCKS, OPERATIONS, POSITIONAL


@rule(
    Stage.WORKAROUND,
    BLOCKS,
    fixes=[
        Example("return torch.searchsorted(x.sort().values, x, right=True)"),
        Example("return x + torch.arange(end=4, device=x.device)"),
        Example("rest = x[1:]\nreturn rest[:, x[0].argsort()]"),
        Example(
            "cache = SimpleNamespace(update_recurrent_state=x.new_zeros(4).copy_)\n"
            "return cache.update_recurrent_state(x[-1])",
            outside="from types import SimpleNamespace",
        ),
    ],
    leaves=[Example("return x[:, x[0].argsort()] + torch.arange(4, device=x.device)")],
)
def jax_operation(subject: Subject) -> Outcomes:
    """Operations that torchax lacks or gets wrong are replaced, under jax, by ones that it can run.

    `rt.torchax_operation` gives back the function that it is given, and `rt.torchax_indexable` the tensor, except
    under jax.
    """
    for node in subject.find(ast.Call, ast.Subscript, guarded=True):
        if "jax" in subject.facts.excluded[node]:
            continue
        if isinstance(node, ast.Subscript):
            if isinstance(node.ctx, ast.Store) and may_be_mask(node.slice, subject.facts):
                if _is_slice(subject, node.value):
                    emulated = Replace(node.value, call("{rt}.emulate", node.value))
                    yield Edit(node, "torchax cannot write to a slice through a mask.", [emulated])
            elif _is_advanced(subject, node) and _is_slice(subject, node.value) and type(node.ctx) is ast.Load:
                copied = Replace(node.value, call("{rt}.torchax_indexable", node.value))
                yield Edit(node, "torchax cannot index a slice by a tensor or a list.", [copied])
        elif (edit := _workaround(subject, node) or _by_position(subject, node) or _copied(subject, node)) is not None:
            yield edit


def _copied(subject: Subject, node: ast.Call) -> Edit | None:
    """Work around a copy from a slice, by `copy_` itself or inside a cache, whose code is not rewritten."""
    method, reason = attribute_of(node.func), "torchax cannot copy from a slice."
    if method == "copy_" and node.args and _is_slice(subject, node.args[0]):
        return Edit(node, reason, [Replace(node.args[0], call("{rt}.torchax_indexable", node.args[0]))])
    if node in subject.facts.callees or isinstance(node.func, ast.Call):
        return None
    names = {method}.union(*map(_names_in_kernel, subject.value(node.func).references))
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    passes_slice = method in contracts.CACHE_COPIES_ARGUMENT and any(_is_slice(subject, a) for a in arguments)
    if passes_slice or names & contracts.CACHE_COPIES_SLICE:
        return Edit(node, reason, [Replace(node.func, call("{rt}.torchax_converting", node.func))])
    return None


def _names_in_kernel(target: Any) -> tuple[str, ...]:
    """Return the names that a function uses, if the `kernels` package has made it a layer, which is not rewritten."""
    forward = getattr(getattr(target, "cls", None), "forward", None)
    if not inspect.isfunction(forward) or not forward.__globals__.get("__name__", "").startswith("kernels."):
        return ()
    inner = inspect.getclosurevars(forward).nonlocals.get("func")
    return inspect.unwrap(inner).__code__.co_names if inspect.isfunction(inner) else ()


def _workaround(subject: Subject, node: ast.Call) -> Edit | None:
    site = subject.facts.calls.get(node)
    function = node.func.args[0] if is_emulator_call(node.func) else node.func  # type: ignore[attr-defined]
    if site is None or node in subject.facts.callees or isinstance(function, ast.Call):
        return None
    if any(subject.helper(inner) == "torchax_share_views" for inner in ast.walk(function)):
        return None
    gap = OPERATIONS.get(site.operation.lstrip("_"))
    is_method = not site.name and site.receiver is not None and site.receiver.may_be(ARRAYS | UNSURE)
    if gap is None or not (site.name.startswith("torch.") or is_method):
        return None
    passed = [value for name, value in site.keywords.items() if name in gap.keywords]
    passed += [] if gap.position is None else site.args[gap.position : gap.position + 1]
    if gap.keywords and all(value.known_truth() is False for value in passed):
        return None
    reason = f"For `{site.operation}`, torchax {gap.fault}."
    match function:
        case ast.Attribute(value=ast.Subscript()) if site.operation.endswith("_"):
            return None  # `jax-view-write` takes it.
    return Edit(node, reason, [Replace(function, call("{rt}.torchax_operation", function))])


def _by_position(subject: Subject, node: ast.Call) -> Edit | None:
    """Pass leading keywords by position. Only those that come first move, so arguments keep their order."""
    names = POSITIONAL.get(subject.facts.external(node.func), ())[len(node.args) :]
    given = [keyword.arg for keyword in node.keywords]
    if not names or list(names) != given[: len(names)] or "start" in given or None in given or "step" in given:
        return None
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        return None
    moved, kept = node.keywords[: len(names)], {k.arg or "": k.value for k in node.keywords[len(names) :]}
    code = call(node.func, *node.args, *(keyword.value for keyword in moved), **kept)
    return Edit(node, f"torchax does not take `{names[-1]}` as a keyword.", [Replace(node, code)])


def _is_slice(subject: Subject, node: ast.expr) -> bool:
    sources = [node]
    if isinstance(node, ast.Name):
        sources = [a.value for a in subject.find(ast.Assign, guarded=True) if ast.unparse(a.targets[0]) == node.id]
    return any(
        isinstance(source, ast.Subscript)
        and subject.value(source.value).may_be(ARRAYS | UNSURE)
        and not _is_advanced(subject, source)
        for source in sources
    )


def _is_advanced(subject: Subject, node: ast.Subscript) -> bool:
    """Return whether the subscript indexes by a list, or by a tensor that is no mask."""
    items = map(subject.value, index_parts(node))
    is_list = any(isinstance(item, ast.List) for item in ast.walk(node.slice))
    return is_list or any(item.may_be(Kind.TENSOR | Kind.INPUT) and Mark.MASK not in item.marks for item in items)
