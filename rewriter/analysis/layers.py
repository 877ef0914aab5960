"""What a call of one of torch's own layers does, with the layers and hooks inside it."""

from __future__ import annotations

import dataclasses
import dis
import itertools
from collections.abc import Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.operators import TABLES
from rewriter.analysis.references import External, Function, Instance, Resolver, classes_of, is_built, runs_torch_code
from rewriter.analysis.values import Value

_WRITING_INSTRUCTIONS = contracts.words("STORE_ATTR STORE_SUBSCR STORE_GLOBAL STORE_DEREF")


@dataclasses.dataclass(frozen=True)
class LayerCall:
    aliases: bool = False
    """Its result may share memory with its input."""
    changes_input: bool = False
    draws_in_training: bool = False
    always_draws: bool = False
    tracks_statistics: bool = False
    """It is itself a normalisation that updates its running statistics."""
    hidden_write: str = ""
    """What else inside it writes state."""
    inner: frozenset[Instance] = frozenset()
    """The modules inside it whose source is read."""


def layer_call(resolver: Resolver, callee: Value) -> LayerCall | None:
    """Describe a call of `callee`. Return `None` unless that may be one of torch's layers."""
    built = getattr(resolver, "modules", {})
    # A container is known by itself, which says more than its class does.
    objects = [target.target for target in callee.references if type(getattr(target, "target", None)) in built]
    classes = [target.cls for target in callee.references if isinstance(target, Instance) and target.cls in built]
    objects += [own for cls in set(classes) - set(map(type, objects)) for own in built[cls]]
    found = [_of_module(own) for own in objects if runs_torch_code(type(own))]
    found += [_of_name(resolver, t, callee) for t in callee.references if is_built(t)]
    return _either(found) if found else None


def writing_hook(resolver: Resolver, callee: Value) -> str:
    """Return the name of a hook that writes state, on any module that `callee` may be. Else an empty string."""
    built = getattr(resolver, "modules", {})
    modules = [own for cls in classes_of(callee) for own in built.get(cls, ())]
    return next(filter(None, map(_writing_hook, modules)), "")


def _either(calls: Sequence[LayerCall]) -> LayerCall:
    return LayerCall(
        any(call.aliases for call in calls),
        any(call.changes_input for call in calls),
        any(call.draws_in_training for call in calls),
        any(call.always_draws for call in calls),
        any(call.tracks_statistics for call in calls),
        next((call.hidden_write for call in calls if call.hidden_write), ""),
        frozenset().union(*(call.inner for call in calls)),
    )


def _kind(module: Any) -> str:
    """Return the name of the layer of `torch.nn` that a module is, or derives from."""
    return next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in TABLES["known_layers"]), "")


def _of_module(module: Any) -> LayerCall:
    if not runs_torch_code(type(module)):
        return LayerCall(
            aliases=True, hidden_write=_writing_hook(module), inner=frozenset([Instance(type(module), True)])
        )
    kind, parts = _kind(module), [_of_module(child) for child in module.children()]
    inside = _either(parts)
    is_in_place = getattr(module, "inplace", False) is True
    aliases, changes_input = is_in_place or not kind or kind in TABLES["aliasing_layers"], is_in_place
    if kind == "Sequential":
        # The input reaches each layer up to the first one that makes a new tensor.
        reached = list(itertools.takewhile(lambda part: part.aliases, parts))
        aliases, changes_input = len(reached) == len(parts), any(part.changes_input for part in reached)
    rates = [rate for name in ("p", "dropout") if isinstance(rate := getattr(module, name, None), (int, float))]
    draws = kind in TABLES["drawing_layers"] | contracts.DROPOUTS and (any(rates) or not rates and not parts)
    has_buffers = any(True for _ in module.buffers(recurse=False))
    tracks = kind in TABLES["writing_layers"] and module.training and has_buffers
    writes = getattr(module, "max_norm", None) is not None or (not kind and has_buffers and module.training)
    hidden = _writing_hook(module) or inside.hidden_write or (f"`{type(module).__name__}`" if writes else "")
    return LayerCall(
        aliases,
        changes_input,
        draws or inside.draws_in_training,
        kind in contracts.ALWAYS_DRAWING_LAYERS or inside.always_draws,
        tracks,
        hidden or ("a normalisation" if inside.tracks_statistics else ""),
        inside.inner,
    )


def _of_name(resolver: Resolver, layer: External, callee: Value) -> LayerCall:
    """Describe a layer that is known from the text of its construction."""
    kind = layer.name.rpartition(".")[2]
    if kind == "Sequential" and callee.element is not None:
        members = callee.element.references
        inside = layer_call(resolver, callee.element) or LayerCall()
        # Their order is not known. Most begin with a layer that makes a new tensor, if they have one.
        allocates = any(isinstance(m, External) and not _of_name(resolver, m, Value()).aliases for m in members)
        return dataclasses.replace(
            inside,
            aliases=not allocates,
            changes_input=inside.changes_input and (not allocates or layer.in_place),
            inner=inside.inner | {member for member in members if isinstance(member, Instance)},
        )
    return LayerCall(
        aliases=layer.in_place or kind in TABLES["aliasing_layers"] or kind not in TABLES["known_layers"],
        changes_input=layer.in_place,
        draws_in_training=kind in TABLES["drawing_layers"] | contracts.DROPOUTS | contracts.MODULE_CONTAINERS,
        always_draws=kind in contracts.ALWAYS_DRAWING_LAYERS,
    )


def _writing_hook(module: Any) -> str:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        function = getattr(hook, "func", hook)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        # The hooks of transformers gather outputs for one call, and only on request.
        if code is None or str(getattr(function, "__module__", "")).startswith("transformers."):
            continue
        has_store = any(instruction.opname in _WRITING_INSTRUCTIONS for instruction in dis.get_instructions(code))
        writers = contracts.CONTAINER_WRITES | {"setattr"}
        if has_store or any(name in writers or name.endswith("_") for name in code.co_names):
            return f"the hook `{getattr(function, '__name__', type(function).__name__)}`"
    return ""


def entry_method(resolver: Resolver, target: Instance) -> str:
    """Return the method that a call of the instance runs first. A `__call__` that names no argument only passes on."""
    if not target.is_module:
        return "__call__"
    own = [r for r in (resolver.attribute(target, "__call__") or Value()).references if isinstance(r, Function)]
    has_arguments = any(len(r.layers[-1].source.node.args.args) > 1 for r in own if r.layers)
    return "__call__" if has_arguments else "forward"
