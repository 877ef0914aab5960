"""The settings of a model that edits rest on. A rewritten function checks them while it is traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from rewriter import runtime
from rewriter.delivery.plans.carried import setting_holds
from rewriter.delivery.plans.plan import EVERY_SUBMODULE, Plan, address_of

SETTINGS = "_rewriter_settings"
Setting = tuple[tuple[str, ...], tuple[Any, ...]]
"""The names that lead to an attribute, and the values that it may have."""


def settings_of(module: torch.nn.Module, plan: Plan) -> tuple[Setting, ...]:
    """Collect what the edits in the methods of `module` assume of it, and of the submodules that they call."""
    found = dict(_flags(module, plan.frozen))
    called = plan.called.get(address_of(type(module)), ())
    for name in module._modules if EVERY_SUBMODULE in called else called:
        if (child := module._modules.get(name)) is None:
            continue
        for path, part in child.named_modules(prefix=name):
            if not isinstance(part, torch.nn.RNNBase):  # Dynamo refuses to look at these.
                for names, allowed in (*_flags(part, plan.flags), *_effects(part)):
                    found[(*path.split("."), *names)] = allowed
    return tuple(setting for setting in found.items() if setting_holds(module, *setting))


def _flags(module: torch.nn.Module, table: dict[str, tuple[Any, ...]]) -> Iterator[Setting]:
    yield from ((tuple(path.split(".")), allowed) for path, allowed in table.get(address_of(type(module)), ()))


def _effects(module: torch.nn.Module) -> Iterator[Setting]:
    """List the settings that now keep one of torch's layers from writing, drawing or tracking statistics."""
    own = vars(module)
    if not (module._modules or module._parameters or own.get("inplace")):
        yield ("inplace",), (False,)
    yield from (((name,), (0,)) for name in ("p", "dropout") if type(own.get(name)) in (int, float) and not own[name])
    if own.get("max_norm", 0) is None:
        yield ("max_norm",), (None,)
    has_buffers = any(buffer is not None for buffer in module._buffers.values())
    if has_buffers and not module.training and type(module).forward.__module__.startswith("torch."):
        yield ("training",), (False,)


def check_settings(module: Any) -> None:
    """Raise while tracing if a setting has changed. Eager mode runs the original logic, which follows the change."""
    if not runtime.is_tracing():
        return
    for names, allowed in getattr(module, SETTINGS, ()):
        if not setting_holds(module, names, allowed):
            raise runtime.Untraceable(
                f"`{'.'.join(names)}` of {type(module).__name__} has changed, and an edit rests on it: "
                "rewrite again, with rewriter.rewrite(model)"
            )
