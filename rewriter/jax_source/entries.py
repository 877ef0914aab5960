"""Which parameters jax hands tracers to."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from rewriter.analysis.signatures import defaults_of
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Signature, Site, alternatives

if TYPE_CHECKING:
    from rewriter.jax_source.parameters import Roles
    from rewriter.jax_source.program import JaxProgram


def traced_parameters(program: JaxProgram, roles: Roles) -> set[ast.arg]:
    """Return the parameters that get tracers, without the flags that a transform can be told are static."""
    found: set[ast.arg] = set()
    for site in program.transformed:
        for target in program.targets_of(site):
            traced = {target.parameters[name] for name in _traced_by(program, site, target)}
            found |= traced if site.transform.maps else traced - roles.flags
    for call, signatures in program.handed.items():
        if (modules := contracts.CONTROL_FLOW.get(program.all_facts.external(call.func))) is not None:
            found.update(s.parameters[name] for s in signatures for name in _required(s)[modules:])
    for source in program.module.functions.values():
        if contracts.ENTRIES.get(program.resolver.family(program.instance_of(source))) == source.node.name:
            signature = Signature.of(source.node, is_bound=True)
            found |= {signature.parameters[name] for name in _required(signature)[:1]} - roles.flags
    return {parameter for parameter in found if parameter.arg not in ("self", "cls")}


def _required(signature: Signature) -> list[str]:
    optional = defaults_of(signature.node.args)
    return [name for name in signature.positional if name in signature.parameters and name not in optional]


def _traced_by(program: JaxProgram, site: Site, target: Signature) -> list[str]:
    """Return the parameters of `target` that the transform at `site` traces."""
    transform = site.transform
    if transform.differentiates:
        return [name for name in _at(program, site.option("argnums"), target, 0, [0]) if name in target.parameters]
    if transform.maps:
        return _mapped(site, target)
    if not transform.numbers:
        return []
    static = _at(program, site.option(transform.numbers), target, target.first_position(transform), [])
    by_name = alternatives(site.option(transform.names), program.module.definitions)
    static += [name for _, names in by_name for name in names or ()]
    options = [site.option(transform.numbers), site.option(transform.names)]
    if any(items is None for option in options for _, items in alternatives(option, program.module.definitions)):
        return []
    calls, optional = program.calls_through(site, target), defaults_of(target.node.args)
    passed = {name for call, signature in calls for name in signature.passed_by(call)}
    module = target.positional[:1] if transform.self_at is not None and not target.is_bound else ()
    names = [name for name in target.parameters if name not in (*static, *module)]
    return [name for name in names if name not in optional or name in passed or not calls]


def _at(program: JaxProgram, option: ast.expr | None, target: Signature, first: int, default: list[int]) -> list[str]:
    """Return the parameters at the positions that `option` gives."""
    given = [items or [] for _, items in alternatives(option, program.module.definitions)] or [default]
    positions = [item - first for items in given for item in items if isinstance(item, int) and item >= first]
    return [target.positional[position] for position in positions if position < len(target.positional)]


def _mapped(site: Site, target: Signature) -> list[str]:
    """Return the parameters that `vmap` maps, by its `in_axes`."""
    match site.call.args[1] if site.call and len(site.call.args) > 1 else site.option("in_axes"):
        case None | ast.Constant(value=int()) | ast.UnaryOp(ast.USub()):
            return _required(target)
        case ast.Tuple(elts=axes) | ast.List(elts=axes):
            pairs = zip(target.positional, axes, strict=False)
            return [name for name, axis in pairs if name in target.parameters and _is_axis(axis)]
    return []


def _is_axis(node: ast.expr) -> bool:
    """Return whether an item of `in_axes` is taken to name an axis. A variable may hold `None`, and is not."""
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.USub)
    return isinstance(node, (ast.Constant, ast.Attribute, ast.Subscript, ast.Starred)) and node.value is not None
