"""Why a model could not be built or run, in words that fit on a line."""

from __future__ import annotations

from rewriter.errors import UsageError


class MissingPackageError(UsageError):
    """The architecture needs a package that is not installed."""


def one_line(error: BaseException, limit: int = 240) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= limit else text[: limit - 3] + '...'}"
