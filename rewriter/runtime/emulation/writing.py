"""Writes to a module's attributes and tensors from inside a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import (
    allowing_side_effects,
    buffer_registration_hooks,
    is_nonstrict_export,
)
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.branches import when, written_back
from rewriter.runtime.emulation.control import Arm
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.state import may_be_unset, put_attribute
from rewriter.runtime.fx.recording import fx_is_proxy

Attribute = tuple[Any, str]


def when_writing(
    taken: Any,
    arm: Arm,
    operands: Sequence[Any] = (),
    *,
    sets: Sequence[Attribute],
    changes: Sequence[Attribute] = (),
    draws: bool = False,
) -> Any:
    """Run `arm`, part of a branch that writes attributes. While tracing, run it only where `taken` holds.

    `sets` are the attributes that it writes, and `changes` those of them that it changes in place. A traced arm works
    on copies and leaves the attributes as it found them. Their new values come out as its results.
    """
    if isinstance(taken, bool):
        return arm(*operands)
    if fx_is_proxy(taken):
        raise Untraceable("torch.fx would run this branch always, and it writes attributes")
    for owner, name in sets:
        if may_be_unset(owner, name):
            raise Untraceable(f"tensor values decide whether `{name}` is set, which a graph cannot keep on the module")
    before = [getattr(owner, name) for owner, name in sets]
    in_place = [_is_among(attribute, changes) for attribute in sets]

    def copied(values: list[Any]) -> list[Any]:
        return [value.clone() if copy else value for value, copy in zip(values, in_place, strict=True)]

    start = copied(before)  # torch.cond keeps what it reads for backward, and the originals are about to change.

    def run(*operands: Any) -> tuple[Any, list[Any]]:
        _put_all(sets, copied(start))
        result = arm(*operands)
        after = [getattr(owner, name) for owner, name in sets]
        _put_all(sets, before)
        return result, after

    def permitted(*operands: Any) -> Any:
        return allowing_side_effects(run, *operands)

    result, after = _without_export_hooks(lambda: when(taken, permitted, operands, draws=draws))
    for (owner, name), target, old, new, copy in zip(sets, before, start, after, in_place, strict=True):
        if copy:
            written_back((None, [select(taken, new, old)]), [target], [0])
        else:
            put_attribute(owner, name, new)  # `rollback_unless` takes this back where the branch is not taken.
    return result


def _without_export_hooks(call: Callable[[], Any]) -> Any:
    """Run `call` without export's hook on buffer assignments, which cannot run in an arm. An arm undoes its own."""
    if not is_nonstrict_export():
        return call()
    hooks = buffer_registration_hooks()
    saved = dict(hooks)
    for key in [key for key, hook in saved.items() if getattr(hook, "__module__", "").startswith("torch.")]:
        del hooks[key]
    try:
        return call()
    finally:
        hooks.clear()
        hooks.update(saved)


def _is_among(attribute: Attribute, others: Sequence[Attribute]) -> bool:
    for owner, name in others:
        if name == attribute[1] and owner is attribute[0]:
            return isinstance(getattr(owner, name), torch.Tensor)
    return False


def _put_all(attributes: Sequence[Attribute], values: Sequence[Any]) -> None:
    for (owner, name), value in zip(attributes, values, strict=True):
        put_attribute(owner, name, value)
