"""The repository that a patch is for: its root, its line length, and the tracing helpers that it has already."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewriter.analysis import contracts
from rewriter.errors import UsageError
from rewriter.sources.files import read_toml
from rewriter.sources.library import Library, package_root, read_module
from rewriter.sources.module import SourceModule

RUFF_LINE_LENGTH = 88


@dataclasses.dataclass(frozen=True)
class Repository:
    root: Path
    is_git: bool
    _modules: dict[str, SourceModule] = dataclasses.field(default_factory=dict)

    @classmethod
    def holding(cls, paths: Sequence[str]) -> Repository:
        roots = {_root_of(Path(os.path.realpath(path))) for path in paths}
        if len(roots) > 1:
            raise UsageError(f"a patch is for one repository, and these are in {len(roots)}: run diff once for each")
        return cls(*roots.pop())

    def relative(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def module(self, path: str | Path) -> SourceModule:
        """Parse a file, once in each run."""
        if (real := os.path.realpath(path)) not in self._modules:
            self._modules[real] = read_module(real)
        return self._modules[real]

    def locate(self, name: str, beside: SourceModule) -> Path | None:
        """Find a module of the repository, by the name under which `beside` would import it."""
        base = package_root(beside.path)[0].joinpath(*name.split("."))
        files = [file for file in (base / "__init__.py", base.with_suffix(".py")) if os.path.isfile(file)]
        return files[0] if files and files[0].is_relative_to(self.root) else None

    @functools.cached_property
    def line_length(self) -> int | None:
        """Return the line length that ruff or black is set to, or `None` if neither is set up."""
        tools = read_toml(file).get("tool", {}) if (file := self.root / "pyproject.toml").is_file() else {}
        own = [read_toml(file) for name in (".ruff.toml", "ruff.toml") if (file := self.root / name).is_file()]
        tables = [table for table in (*own, tools.get("ruff"), tools.get("black")) if isinstance(table, dict)]
        lengths = [length for table in tables if type(length := table.get("line-length")) is int]
        return next(iter(lengths), RUFF_LINE_LENGTH) if tables else None

    def homes_of(self, name: str, user: SourceModule) -> Iterator[str]:
        """Yield the modules from which `user` can import one of its own package's tracing helpers."""
        for home in contracts.UPSTREAM_HELPERS.get(name, ()):
            module = Library([user]).find(home) if home.partition(".")[0] == user.name.partition(".")[0] else None
            if module is not None and module.name != user.name and name in (*module.imports, *module.definitions):
                yield home

    def offers(self, name: str, user: SourceModule) -> bool:
        """Return whether `user` can import the repository's own helper `name`, and has no other use for that name."""
        is_free = name not in user.definitions and user.imports.get(name, f".{name}").endswith(f".{name}")
        return is_free and any(self.homes_of(name, user))


def _root_of(path: Path) -> tuple[Path, bool]:
    """Return the git root and `True`. Outside git, or for installed code, return where the code is imported from."""
    folder = path if path.is_dir() else path.parent
    for parent in (folder, *folder.parents):
        if parent.name in ("site-packages", "dist-packages"):
            break
        if os.path.exists(parent / ".git"):
            return parent, True
    imported_from = package_root(folder / "any.py")[0]
    return (Path.cwd() if imported_from.is_relative_to(Path.cwd()) else imported_from), False
