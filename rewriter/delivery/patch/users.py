"""Finds the classes of a package that run a method or a decorator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rewriter.analysis.construction import decorated_by, initialiser_of
from rewriter.delivery.patch.repository import Repository
from rewriter.errors import UsageError
from rewriter.sources.discovery import package_texts
from rewriter.sources.library import package_root
from rewriter.sources.module import SourceFunction


def initialisers_of(function: SourceFunction, repository: Repository) -> list[SourceFunction]:
    """Return the `__init__` beside a method, or that of each class in the package that uses a decorator."""
    methods = [function] if function.owner is not None else _decorated(function, repository)
    return list(dict.fromkeys(filter(None, map(initialiser_of, methods))))


def _decorated(decorator: SourceFunction, repository: Repository) -> Iterator[SourceFunction]:
    yield from decorated_by(decorator, decorator.module)
    root, name = package_root(decorator.module.path)
    for path, text in package_texts(root / name.partition(".")[0] if "." in name else root):
        if decorator.qualname in text:
            with contextlib.suppress(UsageError):
                yield from decorated_by(decorator, repository.module(path))
