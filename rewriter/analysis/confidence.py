"""Tells a place that surely reads tensor values from one that only may, or that only follows from another.

A rewrite covers all three, as a needless helper does no harm. A diagnostic is given for the first kind alone: not for
an unannotated input that might be a tensor, nor for a flag that an earlier branch on tensor values has set.
"""

from __future__ import annotations

import ast
import collections
import functools
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import index_parts, is_of_tensor, reads_number, size_arguments
from rewriter.analysis.syntax import arguments_of, attribute_of, binding_of, is_negation, name_of, owner_of
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, Kind, Mark


class Confidence:
    """Judges one function. A branch on a size stops no tracer at one shape, so it counts only where `sizes_vary`."""

    def __init__(self, facts: Facts, sizes_vary: bool) -> None:
        self.facts, self.sizes_vary = facts, sizes_vary
        self._visiting: set[str] = set()

    def blocks(self, node: Any) -> bool:
        """Return whether a rule's finding at `node` is certain. One that is not about tensor values always is."""
        facts = self.facts
        if isinstance(node, (ast.If, ast.While, ast.Assert, ast.IfExp)):
            asks = any(part in facts.tests for part in ast.walk(node.test)) or facts.value(node.test).may_be(DATA)
            on_sizes = any(facts.value(part).holds(Kind.SHAPE) for part in ast.walk(node.test))
            return self._varies(node.test) or (not asks and (self.sizes_vary or not on_sizes))
        if isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.Compare)) or node in facts.tests:
            return self._varies(node) or not (node in facts.tests or facts.value(node).may_be(DATA | Kind.INPUT))
        if any(facts.value(part).optional for part in ast.walk(node) if isinstance(node, (ast.Name, ast.Call))):
            return False
        if isinstance(node, ast.For):
            return self._is_uneven(node.iter)
        if isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)):
            return any(self._is_uneven(loop.iter) or any(map(self._varies, loop.ifs)) for loop in node.generators)
        if isinstance(node, ast.Subscript):
            return self._selects(node) or (self._is_python(node.value) and self._varies(node.slice))
        return self._call_blocks(node) if node in facts.calls else True

    def _call_blocks(self, node: ast.Call) -> bool:
        site = self.facts.calls[node]
        if site.name.startswith(contracts.HOST_RANDOM) or site.name in contracts.LOG_FUNCTIONS:
            return True
        if site.name.startswith(("builtins.", "math.", "numpy.")) and site.operation != "setattr":
            return any(map(self._varies, arguments_of(node)))
        if site.operation in contracts.IN_PLACE_UNDER_JAX and isinstance(node.func, ast.Attribute):
            return self._outlives(node.func.value)
        sizes = size_arguments(site)
        if not sizes or site.operation in contracts.SELECTORS:
            return True
        return any(self.facts.value(part) in sizes and self._varies(part) for part in self._sizes(node))

    def _outlives(self, node: ast.expr) -> bool:
        """Return whether other code may see a change to the tensor. None sees a change to a temporary."""
        if not isinstance(node, ast.Name):
            return isinstance(node, (ast.Attribute, ast.Subscript))
        uses = [n for n in self.facts.values if isinstance(n, ast.Name) and n.id == node.id]
        is_rebound = any(isinstance(n.ctx, ast.Store) and n.lineno == node.lineno for n in uses)
        return not is_rebound and any(n.lineno > node.lineno for n in uses)

    def _sizes(self, node: ast.Call) -> list[ast.expr]:
        site = self.facts.calls[node]
        has_subject = site.name and site.operation not in contracts.FACTORIES and len(arguments_of(node)) > 1
        return arguments_of(node)[1:] if has_subject else arguments_of(node)

    def _varies(self, node: ast.AST) -> bool:
        """Return whether the original code surely computes `node` from tensor values."""
        facts, value = self.facts, self.facts.value(node)
        if (measured := self._measured(node)) is not None:
            return self._is_uneven(measured)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return False
        if isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.Compare, ast.BinOp, ast.Tuple, ast.List, ast.Starred)):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            is_logic = isinstance(node, ast.BoolOp) or is_negation(node)
            parts = [part for part in parts if not is_logic or not self._is_presence(part)]
            return value.holds(DATA) and any(map(self._varies, parts))
        is_size = any(Mark.SIZE in part.marks for part in (value, *value.parts()))
        if not value.holds(DATA) or (is_size and not isinstance(node, ast.Name)):
            return False
        is_pure = not value.may_be(NUMBERS | Kind.CONTAINER) and not is_size
        if is_pure and value.may_be(ARRAYS):
            return True
        if isinstance(node, ast.Name):
            return self._any_source(node, self._varies, is_pure)
        if isinstance(node, ast.Attribute) or node in facts.callees:
            return is_pure
        if node in facts.calls and is_of_tensor(site := facts.calls[node]) and reads_number(site):  # type: ignore[index]
            return True
        if isinstance(node, ast.Call):
            return any(map(self._varies, [*arguments_of(node), owner_of(node.func)]))
        if isinstance(node, ast.IfExp):
            return self._varies(node.body) or self._varies(node.orelse)
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp)):
            return self._varies(node.elt)
        with_value = (ast.Subscript, ast.NamedExpr, ast.DictComp, ast.FormattedValue)
        return isinstance(node, with_value) and self._varies(node.value)

    def _is_presence(self, node: ast.expr) -> bool:
        value = self.facts.value(node)
        return node not in self.facts.tests and value.may_be(Kind.NONE | Kind.CONTAINER)

    def _is_python(self, node: ast.expr) -> bool:
        value = self.facts.value(node)
        return not value.may_be(ARRAYS | Kind.UNKNOWN | Kind.INPUT)

    def _measured(self, node: ast.AST) -> ast.expr | None:
        """Return the tensor whose length or number of elements `node` is."""
        match node:
            case ast.Subscript(value=ast.Attribute(value=tensor, attr="shape"), slice=ast.Constant(value=0)):
                return tensor
            case ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[ast.Constant(value=0)]):
                return tensor
            case ast.Call(func=ast.Attribute(value=tensor, attr="numel" | "nelement")):
                return tensor
            case ast.Call(func=ast.Name(id="len"), args=[tensor]):
                return tensor
        return None

    def _is_uneven(self, node: ast.AST) -> bool:
        """Return whether this function makes tensor values decide the length of `node`."""
        value = self.facts.value(node)
        if not value.holds(Kind.RAGGED) and not value.marks & (Mark.UNEVEN | Mark.FOUND):
            return False
        if Mark.FOUND in value.marks:
            return True
        if isinstance(node, ast.Name):
            return self._any_source(node, self._is_uneven, False)
        if isinstance(node, ast.Subscript):
            return self._selects(node)
        if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            return self.blocks(node)
        if not isinstance(node, ast.Call) or node not in self.facts.calls:
            return False
        site = self.facts.calls[node]
        if site.operation in ("range", "arange", "set"):
            return any(map(self._varies, node.args))
        subjects = node.args if site.name else [owner_of(node.func)]
        keeps_length = (
            site.name.startswith("builtins.") or site.operation in contracts.CHEAP_AND_SAFE | contracts.READERS
        )
        return site.operation in contracts.SELECTORS or (keeps_length and any(map(self._is_uneven, subjects)))

    def _selects(self, node: ast.Subscript) -> bool:
        parts = index_parts(node)
        bounds = [end for part in parts if isinstance(part, ast.Slice) for end in (part.lower, part.upper) if end]
        return any(map(self._varies, bounds)) or any(map(self._is_mask, parts))

    def _is_mask(self, node: ast.AST) -> bool:
        value = self.facts.value(node)
        if Mark.MASK in value.marks:
            return not value.may_be(NUMBERS)
        # Only its name speaks for it. That counts for an input, and not for what the function has computed.
        words = (name_of(node) or attribute_of(node)).lower().split("_")
        is_given = isinstance(node, ast.Attribute) or name_of(node) in self._parameters
        return words[-1] == "mask" or (is_given and "mask" in words)

    def _any_source(self, name: ast.Name, holds: Any, as_parameter: bool) -> bool:
        """Return whether `holds` is true of anything that is assigned to `name`."""
        if name.id in self._visiting:
            return False
        self._visiting.add(name.id)
        try:
            return (as_parameter and name.id in self._parameters) or any(map(holds, self._sources[name.id]))
        finally:
            self._visiting.discard(name.id)

    @functools.cached_property
    def _parameters(self) -> set[str]:
        return {node.arg for node in ast.walk(self.facts.function) if isinstance(node, ast.arg)}

    @functools.cached_property
    def _sources(self) -> dict[str, list[ast.expr]]:
        found = collections.defaultdict(list)
        for node in ast.walk(self.facts.function):
            targets, source = binding_of(node)
            if source is None:
                continue
            for target in targets:
                is_paired = isinstance(target, ast.Tuple) and isinstance(source, ast.Tuple)
                for part, origin in zip(target.elts, source.elts, strict=False) if is_paired else [(target, source)]:  # type: ignore[attr-defined]
                    for name in ast.walk(part):
                        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                            found[name.id].append(origin)
        return found
