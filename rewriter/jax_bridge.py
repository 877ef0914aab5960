"""Import torchax on a torch release that it was not written for."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rewriter.errors import UsageError


def import_torchax() -> ModuleType:
    """Return the `torchax` module, ready to use.

    torchax 0.0.13 looks up the named-tensor overloads that torch 2.13 removed. Those look-ups are answered with
    placeholders while it loads, and torch is as it was afterwards. `torch.compile` does not work in a process that
    has imported torchax.
    """
    import torch

    packet: Any = torch._ops.OpOverloadPacket
    look_up = packet.__getattr__

    def lenient(self: Any, key: str) -> Any:
        try:
            return look_up(self, key)
        except AttributeError:
            if "name" in key.lower() and not key.startswith("_"):
                return object()
            raise

    packet.__getattr__ = lenient
    try:
        import torchax

        torchax.default_env()
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed: pip install 'trace-rewriter[jax]'") from error
    finally:
        packet.__getattr__ = look_up
    return torchax
