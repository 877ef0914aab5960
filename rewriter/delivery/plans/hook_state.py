"""Reports forward hooks that keep state. Hooks are not rewritten, and export drops their writes."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.analysis import contracts
from rewriter.analysis.liveness import in_scope, local_names, root_name
from rewriter.analysis.syntax import attribute_of
from rewriter.delivery.plans.failures import refusal_at
from rewriter.delivery.plans.fx_hooks import forward_hooks
from rewriter.findings import Finding
from rewriter.sources.live import source_of
from rewriter.tracers import DROPPING_STATE


def hooks_with_state(model: torch.nn.Module, tracers: frozenset[str]) -> Iterator[Finding]:
    """Yield a refusal for each hook whose writes may change a later result. One that only collects gets none."""
    blocks = tuple(tracer for tracer in DROPPING_STATE if tracer in tracers)
    if not blocks:
        return
    for function, bound in hook_functions(model):
        source, read = source_of(function), _read_by_next_call(model, function)
        if source is not None and (write := _lasting_write(source.node, bound, read)):
            reason = f"A hook keeps `{ast.unparse(write)}` for the next call, which export drops."
            yield refusal_at("outside-state", source, write, reason, "Move that into the module.", blocks)


def hook_functions(model: torch.nn.Module) -> list[tuple[Any, int]]:
    """Return the function behind each of the user's hooks, and how many arguments come before the module."""
    found = {}
    for function, bound in map(_function_of, forward_hooks(model)):
        if hasattr(function, "__code__") and not str(function.__module__).startswith(("torch.", "transformers.")):
            found[function] = bound
    return list(found.items())


def _function_of(hook: Any) -> tuple[Any, int]:
    function, bound = (hook.func, len(hook.args)) if isinstance(hook, functools.partial) else (hook, 0)
    if not hasattr(function, "__code__"):
        function, bound = type(function).__call__, bound + 1
    return (function.__func__, bound + 1) if hasattr(function, "__func__") else (function, bound)


def _read_by_next_call(model: torch.nn.Module, function: Any) -> set[str]:
    """Return the attributes that `forward` may read, in the modules after which the hook runs."""
    names: set[str] = set()
    for module in model.modules():
        if any(_function_of(hook)[0] is function for hook in module._forward_hooks.values()):
            code = getattr(inspect.unwrap(module.forward), "__code__", None)
            names.update(module._parameters, module._buffers, code.co_names if code else ())
    return names


def _lasting_write(hook: ast.FunctionDef, bound: int, read: set[str]) -> ast.expr | None:
    """Return what the hook writes, if the module's `forward` or the hook's own result may depend on it."""
    parameters = [parameter.arg for parameter in hook.args.args]
    module, tensors = parameters[bound : bound + 1], parameters[bound + 1 :]
    nodes = list(in_scope(hook.body))
    outer = {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    own = set(local_names(hook)) - set(parameters)
    changed = [target for node in nodes if (target := _changed(node)) is not None]
    has_result = any(isinstance(node, ast.Return) and node.value for node in nodes) or any(
        root_name(target) in tensors for target in changed
    )
    for target in changed:
        is_rebound = isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store) and target.id not in outer
        if is_rebound or root_name(target) in (*own, *tensors):
            continue
        is_counted = any(isinstance(node, ast.AugAssign) and node.target is target for node in nodes)
        is_read = is_counted or _is_read(target, nodes, changed)
        if is_read and (has_result or root_name(target) in module):
            return target
        if root_name(target) in module and any(attribute_of(part) in read for part in ast.walk(target)):
            return target
    return None


def _changed(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Name() | ast.Attribute() | ast.Subscript() if isinstance(node.ctx, ast.Store):
            return node
        case ast.Call(ast.Attribute(holder, method)) if method in contracts.CONTAINER_WRITES or method.endswith("_"):
            return holder if root_name(holder) not in ("", "torch") else None
    return None


def _is_read(target: ast.expr, nodes: list[ast.AST], changed: list[ast.expr]) -> bool:
    """Return whether the hook also uses the target, other than to write it."""
    text = ast.unparse(target.value if isinstance(target, ast.Subscript) else target)
    written = {part for node in changed for part in ast.walk(node)}
    return any(isinstance(node, ast.expr) and node not in written and ast.unparse(node) == text for node in nodes)
