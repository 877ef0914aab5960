"""Finds the functions that would tell a module's rewritten class from its own, as `type(layer) is Block` does."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Iterable, Iterator

import torch

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.introspection import class_reads
from rewriter.analysis.live_resolver import wrapped_chain
from rewriter.analysis.references import Instance
from rewriter.analysis.values import UNSURE
from rewriter.delivery.plans.failures import refusal_at
from rewriter.delivery.plans.fx_hooks import forward_hooks
from rewriter.findings import Finding
from rewriter.sources.live import source_of
from rewriter.sources.module import SourceFunction
from rewriter.tracers import EVERY_TRACER


def asks_for_class(function: ast.FunctionDef, facts: Facts | None = None) -> bool:
    """Return whether the function may use the exact class of a module."""
    for node, parent in class_reads(function):
        if _is_only_shown(parent):
            continue
        if facts is None or not isinstance(node, (ast.Call, ast.Attribute)):
            return True
        instance = node.args[0] if isinstance(node, ast.Call) else node.value
        if instance not in facts.values:
            return True
        value = facts.values[instance]
        if any(isinstance(target, Instance) and target.is_module for target in value.references):
            return True
        if value.may_be(UNSURE) and not _is_about_builtins(parent):
            return True
    return False


def _is_only_shown(parent: ast.AST) -> bool:
    is_text = isinstance(parent, ast.Call) and ast.unparse(parent.func) in ("str", "repr")
    return is_text or isinstance(parent, ast.FormattedValue)


def _is_about_builtins(parent: ast.AST) -> bool:
    return isinstance(parent, ast.Compare) and hasattr(builtins, ast.unparse(parent.comparators[0]))


def methods_that_ask(classes: Iterable[type]) -> Iterator[tuple[types.FunctionType, SourceFunction]]:
    """Find such methods outside the forward pass too. Those of transformers are written to be inherited."""
    for base in {base for cls in classes for base in cls.__mro__}:
        if contracts.is_opaque(base.__module__) or base.__module__.startswith("transformers."):
            continue
        for name, member in vars(base).items():
            if name in ("__init__", "__init_subclass__"):
                continue
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            for layer in list(wrapped_chain(function))[-1:]:
                may_ask = isinstance(member, classmethod) or {"type", "__class__"} & set(layer.__code__.co_names)
                if may_ask and (source := source_of(layer)) is not None and asks_for_class(source.node):
                    yield layer, source


def hooks_that_ask(model: torch.nn.Module) -> Iterator[Finding]:
    """Yield a refusal for each such hook. Hooks are not rewritten, so it would see the subclass."""
    functions = [getattr(hook, "__func__", hook) for hook in forward_hooks(model)]
    for hook in dict.fromkeys(function for function in functions if isinstance(function, types.FunctionType)):
        if (source := source_of(hook)) is not None and asks_for_class(source.node):
            reason = "This hook may ask for the exact class of a module, which a rewrite makes a subclass."
            yield refusal_at("unsupported", source, source.node, reason, "Use `isinstance`.", EVERY_TRACER)
