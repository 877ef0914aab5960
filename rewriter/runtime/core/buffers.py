"""Buffers that follow a module's device, and never its dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class PinnedBuffers:
    """Replaces a module's `_apply`, through which `.to()` reaches buffers."""

    def __init__(self, module: torch.nn.Module, names: tuple[str, ...]) -> None:
        self.module = module
        self.names = names

    def register(self) -> None:
        for name in self.names:
            if type(vars(self.module).get(name)) is torch.Tensor:
                self.module.register_buffer(name, vars(self.module).pop(name), persistent=False)

    def __call__(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.register()
        buffers = self.module._buffers
        kept = {name: buffers[name] for name in self.names if buffers.get(name) is not None}
        result = type(self.module)._apply(self.module, convert, *args, **kwargs)
        for name, tensor in kept.items():
            # A real tensor stays off the meta device: no checkpoint holds its values, so nothing could refill it.
            buffers[name] = tensor if tensor.is_meta or buffers[name].is_meta else tensor.to(buffers[name].device)
        # A number that is kept as a tensor moves too. The first compiled call would move it, and so compile again.
        for name, tensor in list(vars(self.module).items()):
            if not (torch.is_tensor(tensor) and hasattr(tensor, "stands_for_number")):
                continue
            if not (converted := convert(tensor)).is_meta:
                vars(self.module)[name] = moved = tensor.to(converted.device)
                moved.stands_for_number = True
        return result


def pin_buffers(module: torch.nn.Module, *names: str) -> None:
    """Turn plain tensor attributes into non-persistent buffers, which follow a module's device and not its dtype."""
    earlier = vars(module).get("_apply")
    pinned = PinnedBuffers(module, (*earlier.names, *names) if isinstance(earlier, PinnedBuffers) else names)
    vars(module)["_apply"] = pinned
    # `from_pretrained` builds on the meta device and then overwrites each such buffer with uninitialised memory.
    # There the attributes stay plain until the module is first moved.
    if not torch.empty(0).is_meta:
        pinned.register()
