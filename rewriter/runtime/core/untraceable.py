"""The error that helpers raise while tracing, and the marker for a name that a branch left unbound."""

from __future__ import annotations

from typing import Any


class Untraceable(RuntimeError):
    """Raised while tracing, where the graph would not compute what the Python code does."""


class _Unbound:
    def __repr__(self) -> str:
        return "<a name that the branch taken did not bind>"


UNBOUND: Any = _Unbound()
"""The value of a variable that a branch has not assigned, in eager mode and while tracing."""
