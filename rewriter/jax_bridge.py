"""Import torchax on a torch release that it was not written for."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from rewriter.errors import UsageError


class _Removed:
    """Stands for an operator, or an overload, that torch no longer has."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Removed()


def _lenient(look_up: Any) -> Any:
    def run(owner: Any, name: str) -> Any:
        try:
            return look_up(owner, name)
        except AttributeError:
            if name.startswith("__") or not sys._getframe(1).f_globals.get("__name__", "").startswith("torchax"):
                raise
            return _Removed()

    return run


def import_torchax() -> ModuleType:
    """Return the `torchax` module, ready to use.

    torchax 0.0.13 looks up operators and overloads that torch has since removed. Those look-ups are answered with
    placeholders while it loads, and torch is as it was afterwards. `torch.compile` does not work in a process that
    has imported torchax.
    """
    import torch

    originals = {owner: owner.__getattr__ for owner in (torch._ops.OpOverloadPacket, torch._ops._OpNamespace)}
    try:
        for owner, look_up in originals.items():
            owner.__getattr__ = _lenient(look_up)
        import torchax

        torchax.default_env()
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed: pip install 'trace-rewriter[jax]'") from error
    finally:
        for owner, look_up in originals.items():
            owner.__getattr__ = look_up
    return torchax
