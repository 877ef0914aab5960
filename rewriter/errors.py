"""The errors and the warning that the rewriter raises on purpose."""

from __future__ import annotations


class RewriterError(Exception):
    """The base of every error below. Its message is written for the user."""


class UsageError(RewriterError, ValueError):
    """A bad argument or an unreadable input. The command line prints it as one line and exits with status 2."""


class RefusedError(RewriterError):
    """`strict=True` met code that cannot be rewritten exactly."""


class MismatchError(RewriterError):
    """`verify=True` found that the rewritten model differs from the original."""


class RewriteWarning(UserWarning):
    """Some code was left as it was, and may still block tracing."""
