"""Finds modules by their dotted name, as an import would, without importing them."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from rewriter.errors import UsageError
from rewriter.sources.files import plain_newlines, read_source
from rewriter.sources.module import SourceModule


def package_root(path: str | Path) -> tuple[Path, str]:
    """Return the folder from which the file is imported, and its dotted name there."""
    file = Path(os.path.abspath(path))
    parts, folder = [] if file.stem == "__init__" else [file.stem], file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, ".".join(parts)


def load_module(path: str | Path) -> SourceModule:
    """Return the parsed file, from a cache while the file is unchanged."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    return _parsed(str(path), os.path.abspath(path), status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=64)
def _parsed(path: str, *version: object) -> SourceModule:
    return read_module(path)


def read_module(path: str) -> SourceModule:
    """Parse a file that is needed once, without the cache of `load_module`."""
    return SourceModule(plain_newlines(read_source(path).text), path, package_root(path)[1])


class Library:
    """The modules that `known` can import: those of their own packages first, then those on `sys.path`."""

    def __init__(self, known: list[SourceModule]) -> None:
        self._modules: dict[str, SourceModule | None] = {module.name: module for module in known if module.name}
        roots = [package_root(module.path)[0] for module in known if os.path.isfile(module.path)]
        self._roots = list(dict.fromkeys([*roots, *(Path(entry) for entry in sys.path if entry)]))
        self.consulted: set[str] = set()
        """The paths, present or not, on which the answers so far depend."""

    def find(self, name: str) -> SourceModule | None:
        if name not in self._modules:
            self._modules[name] = self._search(name.split("."))
        return self._modules[name]

    def _search(self, parts: list[str]) -> SourceModule | None:
        for root in self._roots:
            if not (root / parts[0]).is_dir() and not (root / f"{parts[0]}.py").is_file():
                self.consulted |= {str(root / parts[0]), str(root / f"{parts[0]}.py")}
                continue
            for file in (root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")):
                if root.joinpath(*parts[:-1]).is_dir():
                    self.consulted.add(str(file))
                if file.is_file():
                    try:
                        return load_module(file)
                    except UsageError:
                        return None  # What cannot be read is analysed as unknown code.
            if (root / parts[0] / "__init__.py").is_file():
                break
        return None
