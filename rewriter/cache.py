"""A disk cache of results. It only ever saves time: whatever goes wrong with it counts as a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

MAX_ENTRIES = 20_000


def folder() -> Path | None:
    """Return the cache's folder, or `None` if the cache is turned off."""
    if os.environ.get("REWRITER_NO_CACHE"):
        return None
    if chosen := os.environ.get("REWRITER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trace-rewriter")


@functools.cache
def tool_version() -> str:
    """Return a hash of the rewriter's code, the rules that other packages add, and the version of Python."""
    specs = [importlib.util.find_spec(name) for name in ("rewriter", "rewriter.transforms")]
    roots = {Path(root) for spec in specs if spec is not None for root in spec.submodule_search_locations or ()}
    files = [(str(file), file.stat()) for file in sorted({file for root in roots for file in root.rglob("*.py")})]
    points = importlib.metadata.entry_points(group="rewriter.rules")
    added = sorted((point.value, point.dist.version if point.dist else "") for point in points)
    return _hash(repr(([(name, s.st_mtime_ns, s.st_size) for name, s in files], added, sys.version)))


def load(kind: str, key: str) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        file = _file(kind, key)
        if file is not None and _is_private(file.parent) and _is_private(file):
            checksum, _, text = file.read_bytes().decode().partition("\n")
            return text if checksum == _hash(key + text) else None
    return None


def save(kind: str, key: str, text: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        file = _file(kind, key)
        if file is None:
            return
        file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(file.parent):
            return
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as scratch:
            scratch.write(f"{_hash(key + text)}\n{text}".encode())
        os.replace(scratch.name, file)  # Readers see the old entry or the new one, never a part.
        if file.name.startswith("00"):
            _trim(file.parent)


def _file(kind: str, key: str) -> Path | None:
    root = folder()
    return None if root is None else root / kind / _hash(key)


def _is_private(path: Path) -> bool:
    """Return whether no other user could have written `path`. Entries hold code that will run."""
    status = path.stat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _trim(directory: Path) -> None:
    for file in sorted(directory.iterdir(), key=lambda file: -file.stat().st_mtime)[MAX_ENTRIES:]:
        file.unlink(missing_ok=True)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
