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


def parameter_names(arguments: ast.arguments) -> list[str]:
    """Return the names of all parameters, `*args` and `**kwargs` included."""
    return [parameter.arg for parameter in (*parameters_of(arguments), arguments.vararg, arguments.kwarg) if parameter]


def defaults_of(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [*zip(positional[::-1], arguments.defaults[::-1], strict=False)]
    pairs += [(a, default) for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if default]
    return {parameter.arg: default for parameter, default in pairs}


def argument_nodes(arguments: ast.arguments, call: ast.Call, is_bound: bool) -> dict[str, ast.expr]:
    """Return the expression that `call` passes for each named parameter, as far as that is certain."""
    positional = [parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args)][int(is_bound) :]
    found: dict[str, ast.expr] = {}
    for name, node in zip(positional, call.args, strict=False):
        if isinstance(node, ast.Starred):
            break
        found[name] = node
    named = {parameter.arg for parameter in parameters_of(arguments)}
    return found | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg and keyword.arg in named}


def bind_arguments(arguments: ast.arguments, site: CallSite | None, receiver: Value | None) -> dict[str, Value]:
    """Return a value for every parameter. With no `site`, any arguments may be passed."""
    args, keywords = ([], {}) if site is None else (list(site.args), site.keywords)
    if site is not None and site.open_ended:
        stars = [index for index, node in enumerate(site.node.args) if isinstance(node, ast.Starred)]
        args = args[: stars[0]] if stars else args
    if receiver is not None:
        args.insert(0, receiver)
    bound = dict(zip([p.arg for p in (*arguments.posonlyargs, *arguments.args)], args, strict=False))
    defaults, spread = defaults_of(arguments), dict(keywords.get("**", NOTHING).named)
    for name in (parameter.arg for parameter in parameters_of(arguments) if parameter.arg not in bound):
        if name in keywords:
            bound[name] = keywords[name]
        elif site is None or site.open_ended:
            bound[name] = join(value_of_default(defaults.get(name)), join(UNKNOWN, spread.get(name, NOTHING)))
        else:
            bound[name] = value_of_default(defaults.get(name))
    extra = [(name, value) for name, value in (*spread.items(), *keywords.items()) if name not in bound]
    unknown_items = container_of(UNKNOWN.but(fed=True))
    if arguments.vararg:
        bound[arguments.vararg.arg] = unknown_items
    if arguments.kwarg:
        emulated = [(name, without_storage(value)) for name, value in extra if value.holds(Kind.HOST | Kind.RAGGED)]
        bound[arguments.kwarg.arg] = unknown_items.but(named=joined_by_name(emulated))
    return bound


def value_of_default(default: ast.expr | None) -> Value:
    if default is None:
        return UNKNOWN
    return constant(default.value) if isinstance(default, ast.Constant) else STATIC


def name_patterns(node: ast.expr, value: Value) -> list[str]:
    """Return the attribute names that an expression can spell, with `*` for what is not known."""
    if value.names():
        return value.names()
    if isinstance(node, ast.JoinedStr):
        return ["".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)]
    return ["*"]
