"""The result of analysing one function."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.references import External, Function, Nested, Route
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import NOTHING, UNKNOWN, Value

Variables = dict[str, Value]
"""Never changed in place, so a reference to one is a snapshot."""


@dataclasses.dataclass(frozen=True)
class Store:
    """A write to an attribute, through `=`, `setattr` or `register_buffer`."""

    node: ast.AST
    owner: ast.expr
    name: str
    """A glob pattern where the name is computed."""
    value: Value
    decided: bool
    """Whether tensor values decide that it runs."""
    accumulates: bool
    """Whether the new value is computed from the old one, as in `self.steps += 1`."""


@dataclasses.dataclass(frozen=True)
class Callee:
    function: Function
    route: Route


@dataclasses.dataclass(frozen=True)
class CallSite:
    """A call, with its arguments evaluated."""

    node: ast.Call
    name: str
    """The dotted name of a library function, such as `torch.where` or `builtins.len`, else empty."""
    receiver: Value | None
    """For `receiver.method(...)`."""
    args: tuple[Value, ...]
    keywords: dict[str, Value]
    open_ended: bool
    """Whether `*args` or `**kwargs` may pass more."""

    @property
    def operation(self) -> str:
        """Return the last name: `where` for `torch.where(...)` and for `x.where(...)`."""
        if self.name.startswith("torch.ops.") and self.name.count(".") == 4:  # The last is that of an overload.
            return self.name.split(".")[3]
        return self.name.rpartition(".")[2] or attribute_of(self.node.func)

    @property
    def inputs(self) -> tuple[Value, ...]:
        own = () if self.name or self.receiver is None else (self.receiver,)
        return (*own, *self.args, *self.keywords.values())


@dataclasses.dataclass
class Facts:
    """What the analysis found in one function. Code that the model's settings rule out is in none of the tables."""

    function: ast.FunctionDef
    excluded: dict[Any, frozenset[str]] = dataclasses.field(default_factory=dict)
    """For each statement and expression, the tracers that a guard keeps away from it."""
    values: dict[ast.AST, Value] = dataclasses.field(default_factory=dict)
    tests: set[ast.expr] = dataclasses.field(default_factory=set)
    """Expressions whose truth is asked for, and depends on tensor values."""
    guesses: set[ast.expr] = dataclasses.field(default_factory=set)
    """Those of `tests` that rest only on an input being a tensor."""
    guarded_tests: set[ast.expr] = dataclasses.field(default_factory=set)
    """Like `tests`, for those that a guard keeps away from torch.compile."""
    before: dict[ast.stmt, Variables] = dataclasses.field(default_factory=dict)
    after: dict[ast.stmt, Variables] = dataclasses.field(default_factory=dict)
    calls: dict[ast.Call, CallSite] = dataclasses.field(default_factory=dict)
    callees: dict[ast.AST, set[Callee]] = dataclasses.field(default_factory=dict)
    forwarded: dict[ast.Call, ast.Call] = dataclasses.field(default_factory=dict)
    """For a call such as `checkpoint(function, x)`, the call `function(x)` that it makes."""
    stores: dict[tuple[ast.AST, str], Store] = dataclasses.field(default_factory=dict)
    loads: dict[tuple[ast.AST, str], ast.expr] = dataclasses.field(default_factory=dict)
    """Each read of an attribute of an instance, by node and name pattern, and the expression for the instance."""
    result: Value = NOTHING

    def value(self, node: ast.AST) -> Value:
        return self.values.get(node, UNKNOWN)

    def owners(self) -> list[ast.expr]:
        """Return the expressions whose attributes the function reads or writes."""
        return [*self.loads.values(), *(store.owner for store in self.stores.values())]

    def nested_functions(self, node: ast.AST) -> list[ast.FunctionDef | ast.Lambda]:
        """Return the nested functions and lambdas that `node` may be."""
        return [target.node for target in self.value(node).references if isinstance(target, Nested)]

    def external(self, node: ast.AST) -> str:
        """Return the dotted name of the library object that `node` is, else empty."""
        references = self.value(node).references
        target = next(iter(references)) if len(references) == 1 else None
        return target.name if isinstance(target, External) and not target.built else ""
