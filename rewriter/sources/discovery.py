"""Which files a command's PATH arguments stand for, and which models import a file of helpers."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewriter.sources.library import package_root

_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "build", "dist"}
_GENERATED = re.compile(r"^#.*\bgenerated from\s+(?:\S*/)?(modular_\w+\.py)", re.MULTILINE)
_FORWARD = "def forward("
_IMPORT = re.compile(r"^[ \t]*(?:from|import)\s[^(\n]*(?:\([^)]*\))?", re.MULTILINE)


def python_files(paths: Sequence[str], exclude: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """Return the files, each once, and a message for each unreadable path. `exclude` holds absolute globs."""
    found: dict[str, str] = {}
    errors: list[str] = []
    for path in paths:
        if not os.path.exists(path):
            errors.append(f"{path}: No such file or directory")
            continue
        for file in _walk(path, errors) if os.path.isdir(path) else [path]:
            full = os.path.abspath(file)
            if not any(fnmatch.fnmatch(full, glob) or fnmatch.fnmatch(full, f"{glob}/*") for glob in exclude):
                found.setdefault(os.path.realpath(file), file)
    return list(found.values()), errors


def modular_source(path: str | Path) -> Path | None:
    """Return the `modular_*.py` from which, by its header, the file is generated."""
    match = _GENERATED.search(_text_of(path, 2000))
    origin = Path(path).with_name(match[1]) if match else None
    return origin if origin is not None and origin.is_file() else None


def generated_from(path: str) -> list[str]:
    """Return the files that are generated from a modular file, and none for any other file."""
    beside = sorted(Path(path).parent.glob("*.py")) if Path(path).name.startswith("modular_") else []
    return [str(file) for file in beside if modular_source(file) == Path(path)]


def package_texts(top: str | Path) -> Iterator[tuple[str, str]]:
    """Yield each file below `top`, with its text, for a search."""
    return ((file, _text_of(file)) for file in _walk(str(top), []))


def _walk(top: str, errors: list[str]) -> Iterator[str]:
    def note(error: OSError) -> None:
        errors.append(f"{error.filename}: {error.strerror}")

    for folder, folders, names in os.walk(top, onerror=note):
        folders[:] = sorted(name for name in folders if _holds_source(Path(folder, name)))
        files = [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]
        # A modular file never runs. The files that are generated from it do.
        yield from (file for file in files if not _is_modular(file, files) and os.path.isfile(file))


def _is_modular(file: str, beside: list[str]) -> bool:
    if not (name := os.path.basename(file)).startswith("modular_"):
        return False
    likely_first = sorted(beside, key=lambda other: not os.path.basename(other).startswith("modeling_"))
    return any(name in _GENERATED.findall(_text_of(other, 2000)) for other in likely_first)


def _holds_source(folder: Path) -> bool:
    if folder.name.startswith(".") or os.path.exists(folder / "pyvenv.cfg"):
        return False
    return folder.name not in _NOT_SOURCE or os.path.exists(folder / "__init__.py")


class Importers:
    """Finds the models that import a file, among the files of its package, or of its folder if it has none."""

    def __init__(self) -> None:
        self._imports: dict[Path, dict[str, list[str]]] = {}

    def of(self, helper: str) -> list[str]:
        """Return a few of them, which together import all that any of them does."""
        root, name = package_root(helper)
        top = root / name.partition(".")[0] if "." in name else root
        if top not in self._imports:
            self._imports[top] = {path: _IMPORT.findall(text) for path, text in package_texts(top) if _FORWARD in text}
        module, found = name.rpartition(".")[2], []
        covered: set[str] = set()
        for path, statements in self._imports[top].items():
            words = [set(re.findall(r"\w+", statement)) for statement in statements if module in statement]
            used = {word for group in words if module in group for word in group}
            if not used <= covered:
                covered |= used
                found.append(path)
        return found


def _text_of(path: str | Path, limit: int = 20_000_000) -> str:
    """Return a file's text for a search, or `""` if it is unreadable. That is reported where it is parsed."""
    try:
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read(limit)
    except OSError:
        pass
    return ""
