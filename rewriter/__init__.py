"""Rewrites models so that they compile, export and run under JAX, with the same numbers.

Importing this package imports neither torch nor transformers: each name is loaded when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rewriter.api import from_pretrained as from_pretrained
    from rewriter.api import report as report
    from rewriter.api import restore as restore
    from rewriter.api import rewrite as rewrite
    from rewriter.checker import check as check
    from rewriter.errors import MismatchError as MismatchError
    from rewriter.errors import RefusedError as RefusedError
    from rewriter.errors import RewriterError as RewriterError
    from rewriter.errors import RewriteWarning as RewriteWarning
    from rewriter.errors import UsageError as UsageError
    from rewriter.jax_bridge import import_torchax as import_torchax
    from rewriter.text import rewrite_source as rewrite_source

__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(("rewrite", "from_pretrained", "report", "restore"), "api"),
    **dict.fromkeys(("RewriterError", "UsageError", "RefusedError", "MismatchError", "RewriteWarning"), "errors"),
    "rewrite_source": "text",
    "check": "checker",
    "import_torchax": "jax_bridge",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rewriter' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rewriter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
