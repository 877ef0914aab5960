"""Respells calls of the runtime in plain torch, or with the repository's own helpers, where that does the same."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.values import Kind
from rewriter.delivery.patch.repository import Repository
from rewriter.engine.code import Replace, call, expression, statements
from rewriter.engine.draft import Draft
from rewriter.engine.driver import Outcome, runtime_alias
from rewriter.engine.formatting import formatted
from rewriter.engine.options import Options
from rewriter.engine.render import Crowded, Renderer

CHECK, GUARD = "torch_compilable_check", "is_tracing"
_OPPOSITES = {ast.Eq: "!=", ast.NotEq: "=="}


def in_own_idiom(outcome: Outcome, repository: Repository, options: Options) -> Outcome:
    """The new draft's nodes are not those of `facts`, which go on describing the runtime calls that it had."""
    if not outcome.is_edited or outcome.facts is None:
        return outcome
    draft, source = outcome.draft, outcome.unit.source
    speller = _Speller(outcome, outcome.facts, repository, options)
    renderer, splices = Renderer(draft, runtime_alias(source.module)), []  # type: ignore[var-annotated]
    for change in speller.changes():
        try:
            splice = renderer.splice(change)
        except Crowded:
            continue
        if not any(splice.start < other.end and other.start < splice.end for other in splices):
            splices.append(splice)
    if not splices:
        return outcome
    return dataclasses.replace(outcome, draft=formatted(draft.spliced(splices), Draft.of(source), options.line_length))


class _Speller:
    def __init__(self, outcome: Outcome, facts: Facts, repository: Repository, options: Options) -> None:
        self.facts, self.draft, self.module = facts, outcome.draft, outcome.unit.source.module
        self.repository, self.tracers = repository, options.tracers
        self.blocked = {tracer for finding in outcome.findings for tracer in finding.blocks} & options.tracers
        self.locals = {getattr(node, "arg", None) for node in ast.walk(self.draft.node)}
        self.locals |= {
            n.id for n in ast.walk(self.draft.node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        }

    def changes(self) -> Iterator[Replace]:
        """Outer nodes first."""
        for node in ast.walk(self.draft.node):
            code = self._check(node) if isinstance(node, ast.If) else self._guard(node) or self._flag(node)
            if code is not None:
                yield Replace(node, code)

    def _helper(self, node: Any) -> str:
        package, _, name = self.facts.external(getattr(node, "func", node)).rpartition(".")
        return name if package == contracts.RUNTIME and isinstance(node, ast.Call) else ""

    def _has(self, name: str) -> bool:
        home = self.repository.own_helper(name, self.module)
        is_taken = name in self.locals or name in self.module.definitions
        return home is not None and not is_taken and self.module.imports.get(name, f".{name}").endswith(f".{name}")

    def _guard(self, node: ast.AST) -> Any:
        """Only JAX and fx need more than torch's own test."""
        if self._helper(node) != GUARD:
            return None
        if not self.blocked & {"jax", "fx"}:
            if self._has(GUARD):
                return call(GUARD)
            return call("torch.compiler.is_compiling") if self.module.imports.get("torch") == "torch" else None
        tensor = self._tested_input(node)
        return call(GUARD, tensor) if tensor is not None and self._has(GUARD) else None

    def _tested_input(self, guard: ast.AST) -> ast.Name | None:
        """In `not guard and test`, the one tensor that the test reads. The repository's helper has to be shown it."""
        test = self.draft.parents.get(self.draft.parents[guard])
        if not isinstance(test, ast.BoolOp) or not isinstance(getattr(self.draft.parents[guard], "op", 0), ast.Not):
            return None
        reads = [n for n in ast.walk(test) if isinstance(n, (ast.Name, ast.Attribute))]
        tensors = {ast.unparse(n): n for n in reads if self.facts.value(n).may_be(Kind.TENSOR | Kind.INPUT)}
        only = (
            next(iter(tensors.values())) if len(tensors) == 1 and self.draft.parents[guard] is test.values[0] else None
        )
        is_bound = only is not None and not self.facts.value(only).may_be(Kind.UNBOUND)
        return only if isinstance(only, ast.Name) and is_bound else None

    def _flag(self, node: ast.AST) -> Any:
        """`x.any().item()`, where only its truth is asked for, is `x.any()`."""
        match node:
            case ast.Call(ast.Attribute(ast.Call(args=[ast.Call() as inner]) as wrapper, "item")):
                parent = self.draft.parents[node]
                is_tested = self._helper(parent) in ("holds", "rejects", "truth", "cond", "where", "negate")
                reduces = getattr(inner.func, "attr", "") in ("any", "all")
                if self._helper(wrapper) == "staged" and is_tested and reduces and self._is_tensor(inner):
                    return inner
        return None

    def _check(self, node: ast.If) -> Any:
        """The repository's check serves compile and export, and fails under the other tracers."""
        match node:
            case ast.If(test, [ast.Raise(ast.Call(ast.Name(error), [message], []), None)], []):
                is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
                inner: Any = test.operand if is_negated else test  # type: ignore[attr-defined]
                if self._helper(inner) != ("holds" if is_negated else "rejects") or not self._is_tensor(inner.args[0]):
                    return None
                condition = inner.args[0] if is_negated else _negated(inner.args[0])
                if self.tracers <= {"compile", "export"} and self._has(CHECK) and _is_boolean(inner.args[0]):
                    lazy = message if isinstance(message, ast.Constant) else expression("lambda: {text}", text=message)
                    kind = None if error == "ValueError" else error
                    is_text = isinstance(message, (ast.Constant, ast.JoinedStr)) and error in contracts.PLAIN_ERRORS
                    return (
                        statements("{check}", check=call(CHECK, condition, lazy, error_type=kind)) if is_text else None
                    )
        return None

    def _is_tensor(self, node: ast.expr) -> bool:
        return self.facts.value(node).only(Kind.TENSOR) and not any(map(self._helper, ast.walk(node)))


def _is_boolean(node: ast.expr) -> bool:
    is_comparison = isinstance(node, ast.Compare) and len(node.ops) == 1
    return is_comparison or (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("any", "all"))


def _negated(node: ast.expr) -> Any:
    """`<` is not the opposite of `>=` where there is NaN."""
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OPPOSITES:
        return expression(f"{{a}} {_OPPOSITES[type(node.ops[0])]} {{b}}", a=node.left, b=node.comparators[0])
    return expression("~{test}", test=node)
