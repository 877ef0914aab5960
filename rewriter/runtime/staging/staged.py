"""`rt.staged`: the identity in eager mode; while tracing, a wrapper that keeps values in the graph."""

from __future__ import annotations

from rewriter.runtime.staging.dispatch import HANDLERS
from rewriter.runtime.staging.pointwise import POINTWISE_HANDLERS

HANDLERS.update(POINTWISE_HANDLERS)


def staged(value: object) -> object:
    return value
