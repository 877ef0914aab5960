"""Matches the arguments of a call to parameters, and computed attribute names to patterns."""

from __future__ import annotations

import ast

from rewriter.analysis.facts import CallSite
from rewriter.analysis.values import (
    NOTHING,
    STATIC,
    UNKNOWN,
    Kind,
    Value,
    constant,
    container_of,
    join,
    joined_by_name,
    without_storage,
)


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]


def defaults_of(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [*zip(positional[::-1], arguments.defaults[::-1], strict=False)]
    pairs += [(a, default) for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if default]
    return {parameter.arg: default for parameter, default in pairs}


def argument_nodes(arguments: ast.arguments, call: ast.Call, is_bound: bool) -> dict[str, ast.expr]:
    """The expression that `call` passes for each named parameter, as far as that is certain."""
    positional = [parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args)][is_bound:]
    found: dict[str, ast.expr] = {}
    for name, node in zip(positional, call.args, strict=False):
        if isinstance(node, ast.Starred):
            break
        found[name] = node
    named = {parameter.arg for parameter in parameters_of(arguments)}
    return found | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg and keyword.arg in named}


def bind_arguments(arguments: ast.arguments, site: CallSite | None, receiver: Value | None) -> dict[str, Value]:
    """A value for every parameter."""
    args = [] if site is None else list(site.args)
    stars = [] if site is None else [i for i, node in enumerate(site.node.args) if isinstance(node, ast.Starred)]
    if site is not None and site.open_ended and stars:
        args = args[: stars[0]]
    if receiver is not None:
        args.insert(0, receiver)
    bound = dict(zip([p.arg for p in (*arguments.posonlyargs, *arguments.args)], args, strict=False))
    defaults, spread = defaults_of(arguments), dict(site.keywords.get("**", NOTHING).named if site else ())
    for name in (parameter.arg for parameter in parameters_of(arguments) if parameter.arg not in bound):
        if site is not None and name in site.keywords:
            bound[name] = site.keywords[name]
            continue
        default = defaults.get(name)
        value = (
            UNKNOWN if default is None else constant(default.value) if isinstance(default, ast.Constant) else STATIC
        )
        bound[name] = (
            join(value, join(UNKNOWN, spread.get(name, NOTHING))) if site is None or site.open_ended else value
        )
    rest = [parameter.arg for parameter in (arguments.vararg, arguments.kwarg) if parameter]
    left = [
        (name, value)
        for name, value in (*spread.items(), *(site.keywords.items() if site else ()))
        if name not in bound
    ]
    bound |= dict.fromkeys(rest, container_of(UNKNOWN.but(fed=True)))
    if arguments.kwarg:
        staged = [(name, without_storage(value)) for name, value in left if value.holds(Kind.HOST | Kind.RAGGED)]
        bound[arguments.kwarg.arg] = bound[arguments.kwarg.arg].but(named=joined_by_name(staged))
    return bound


def name_patterns(node: ast.expr, value: Value) -> list[str]:
    """The attribute names that an expression can spell, with `*` for what is not known."""
    if value.names():
        return value.names()
    if isinstance(node, ast.JoinedStr):
        return ["".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)]
    return ["*"]
