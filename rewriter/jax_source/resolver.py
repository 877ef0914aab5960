"""Looks names up in JAX source: Flax modules have fields and `setup`, and Trax layers have `forward`."""

from __future__ import annotations

import ast
import itertools
from typing import Any

from rewriter.analysis import libraries
from rewriter.analysis.references import External, Function, Instance, Layer, Nested
from rewriter.analysis.text_resolver import TextClass, TextResolver
from rewriter.analysis.values import NOTHING, UNKNOWN, Value, join_all, reference
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Applied, Configured, Partial, Signature, Transformed
from rewriter.sources.module import SourceFunction, SourceModule


def is_helper(node: ast.AST) -> bool:
    """Return whether an earlier rewrite added this function."""
    return isinstance(node, ast.FunctionDef) and (ast.get_docstring(node) or "").endswith(contracts.HELPER_MARK)


def is_setup(function: ast.AST) -> bool:
    return isinstance(function, ast.FunctionDef) and function.name in contracts.SETTING_UP


def helper_kind(node: ast.FunctionDef) -> str:
    return next((name for name in contracts.HELPERS if node.name.startswith(name)), "") if is_helper(node) else ""


class JaxResolver(TextResolver):
    def imported(self, name: str) -> Value:
        return reference(External(name)) if name.partition(".")[0] in contracts.PACKAGES else super().imported(name)

    def definition(self, module: SourceModule, node: ast.AST, receiver: Any = None) -> Value:
        if isinstance(node, ast.FunctionDef) and (kind := helper_kind(node)):
            return reference(External(contracts.HELPERS[kind]))
        return super().definition(module, node, receiver)

    def function(self, source: SourceFunction, receiver: Any = None) -> Function:
        found = super().function(source, receiver)
        return Function((Layer(source),), found.receiver, is_property=found.is_property)

    def family(self, target: Any) -> str:
        """Return `LINEN`, `NNX` or `TRAX` for a module or its class, else an empty string."""
        if isinstance(target, Transformed):
            return self.family(target.target) if target.site.transform.self_at is not None else ""
        cls = target.cls if isinstance(target, Instance) else target
        bases = self.lineage(cls) if isinstance(cls, TextClass) else [cls]
        names = [base.name for base in bases if isinstance(base, External) and is_class_name(base.name)]
        return next((family for family in contracts.ENTRIES for name in names if is_module_class(name, family)), "")

    def instance(self, cls: TextClass) -> Instance:
        return Instance(cls, is_module=self.family(cls) == contracts.TRAX)

    def field_types(self, cls: TextClass) -> dict[str, ast.expr]:
        """Return the annotation of each dataclass field, in the constructor's order."""
        bodies = [base.node.body for base in self.lineage(cls)[::-1] if isinstance(base, TextClass)]
        declared = [node for body in bodies for node in body if isinstance(node, ast.AnnAssign)]
        return {node.target.id: node.annotation for node in declared if isinstance(node.target, ast.Name)}

    def attribute(self, target: Any, name: str) -> Value | None:
        is_linen = self.family(target) == contracts.LINEN
        if name in ("apply", "init", "init_with_output") and is_linen:
            return reference(Applied(target))
        if isinstance(target, Transformed) and is_linen:
            return self.attribute(target.target, name)
        if isinstance(target, (Transformed, Partial, Applied, Configured)):
            return UNKNOWN
        if isinstance(target, Instance) and is_linen and name in self.field_types(target.cls):
            declared = libraries.declared(self.field_types(target.cls)[name])
            default = super().attribute(target, name) or NOTHING
            return join_all([declared if declared.kind else UNKNOWN, *map(reference, default.references)])
        return super().attribute(target, name)

    def signatures(self, target: Any, method: str = "") -> list[Signature]:
        """Return what a call of `target` runs, or for a module's class, what a call of its instances runs."""
        if isinstance(target, Function) and target.layers:
            return [Signature.of(target.layers[-1].source.node, target.receiver is not None)]
        if isinstance(target, Nested):
            return [Signature.of(target.node, False)]
        if isinstance(target, TextClass) and self.family(target):
            return self.signatures(self.instance(target), method)
        if isinstance(target, Instance):
            found = self.attribute(target, method or ("forward" if target.is_module else "__call__")) or NOTHING
            return [s for part in found.references if isinstance(part, Function) for s in self.signatures(part)]
        if isinstance(target, Transformed):
            sites = () if method not in ("", "__call__") else (target.site,)
            return [s.but(sites=(*sites, *s.sites)) for s in self.signatures(target.target, method)]
        if isinstance(target, Applied):
            inner = self.signatures(target.module, method)
            return [s.but(positional=("", *s.positional), is_hidden=True) for s in inner]
        if isinstance(target, Partial):
            return [_partly(signature, target.call) for signature in self.signatures(target.target)]
        return []


def _partly(signature: Signature, call: ast.Call) -> Signature:
    count = len(call.args) - 1
    fixed = signature.fixed | {*signature.positional[:count], *(k.arg for k in call.keywords if k.arg)}
    positional = itertools.takewhile(lambda name: name not in fixed, signature.positional[count:])
    return signature.but(positional=tuple(positional), fixed=fixed)


def is_class_name(name: str) -> bool:
    return name.rpartition(".")[2][:1].isupper()


def is_module_class(name: str, family: str) -> bool:
    return name.startswith(contracts.TRAX_LAYERS if family == contracts.TRAX else family)
