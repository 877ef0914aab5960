"""Functions as jax hands them around: transformed, partly applied, or behind a module's `apply`."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.syntax import name_of
from rewriter.jax_source.contracts import Transform

Definition = ast.FunctionDef | ast.Lambda


@dataclasses.dataclass(frozen=True)
class Site:
    """One application of a transform."""

    transform: Transform
    function: ast.expr
    """The transform as it is written, such as `nn.remat`."""
    call: ast.Call | None
    """The call that holds its options. `None` for a bare decorator."""

    @property
    def node(self) -> ast.expr:
        return self.call or self.function

    def option(self, name: str) -> ast.expr | None:
        return next((k.value for k in self.call.keywords if k.arg == name), None) if self.call and name else None


@dataclasses.dataclass(frozen=True)
class Configured:
    """A transform that has its options, and waits for a function."""

    site: Site


@dataclasses.dataclass(frozen=True)
class Transformed:
    site: Site
    target: Any


@dataclasses.dataclass(frozen=True)
class Partial:
    target: Any
    call: ast.Call


@dataclasses.dataclass(frozen=True)
class Applied:
    """`module.apply` or `module.init`: variables or keys go before the module's own arguments."""

    module: Any


@dataclasses.dataclass(frozen=True)
class Signature:
    """A definition, as one way of calling it sees its parameters."""

    node: Definition
    positional: tuple[str, ...]
    """Empty for a position that the definition never sees."""
    is_bound: bool = False
    fixed: frozenset[str] = frozenset()
    """The parameters that a caller does not pass."""
    sites: tuple[Site, ...] = ()
    """The transforms on the way to it, outermost first."""
    is_hidden: bool = False
    """Whether `inspect.signature` shows only `*args` and `**kwargs`."""

    @classmethod
    def of(cls, node: Definition, is_bound: bool) -> Signature:
        names = tuple(parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args))
        bound = 1 if is_bound else 0
        return cls(node, names[bound:], is_bound, frozenset(names[:bound]))

    def but(self, **changes: Any) -> Signature:
        return dataclasses.replace(self, **changes)

    @property
    def parameters(self) -> dict[str, ast.arg]:
        return {p.arg: p for p in parameters_of(self.node.args) if p.arg not in self.fixed}

    def passed_by(self, call: ast.Call) -> dict[str, ast.expr]:
        found: dict[str, ast.expr] = {}
        for name, node in zip(self.positional, call.args, strict=False):
            if isinstance(node, ast.Starred):
                break
            found[name] = node
        found |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        return {name: node for name, node in found.items() if name in self.parameters}

    def first_position(self, transform: Transform) -> int:
        """Return the number by which `transform` knows the first of `positional`."""
        return 0 if transform.self_at is None else transform.self_at + self.is_bound


def body_of(function: Definition) -> list[Any]:
    return function.body if isinstance(function.body, list) else [function.body]


def items_of(node: ast.expr) -> list[ast.expr]:
    """Return the items of a tuple, a list or a set that is written out, or else `node` itself."""
    return node.elts if isinstance(node, (ast.Tuple, ast.List, ast.Set)) else [node]


def is_open_ended(call: ast.Call) -> bool:
    return any(isinstance(arg, ast.Starred) for arg in call.args) or any(k.arg is None for k in call.keywords)


def alternatives(option: ast.expr | None, definitions: dict[str, ast.AST]) -> list[tuple[ast.expr, list[Any] | None]]:
    """Return each expression that an option may be, with its items where they are literal."""
    if option is None:
        return []
    if isinstance(option, ast.IfExp):
        return alternatives(option.body, definitions) + alternatives(option.orelse, definitions)
    try:
        value = ast.literal_eval(definitions.get(name_of(option), option))  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return [(option, None)]
    if isinstance(value, (tuple, list, set)):
        return [(option, list(value))]
    return [(option, [] if value is None else [value])]
