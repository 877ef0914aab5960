"""The output folder, which is replaced in one step or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rewriter.errors import UsageError

MANIFEST = "trace_rewriter_manifest.json"
FORMAT_VERSION = 1
Files = Mapping[str, bytes | Path]
"""By path in the folder: the content, or a large file to link."""


def earlier_files(destination: Path) -> set[str]:
    """Return the files of the package that is in the folder now. Raise if no package may be written there."""
    try:
        if not os.path.lexists(destination) or (destination.is_dir() and not any(destination.iterdir())):
            return set()
        if not destination.is_dir():
            raise UsageError(f"{destination} exists, and is not a folder")
        manifest = json.loads((destination / MANIFEST).read_bytes())
        version, files = manifest["format_version"], {MANIFEST, *manifest["files"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(
            f"{destination} is not empty, and is not an earlier package: choose another folder"
        ) from error
    except OSError as error:
        raise UsageError(f"{destination} cannot be read: {error.strerror}") from error
    if version != FORMAT_VERSION:
        raise UsageError(f"{destination} is a package of format {version!r}; this release writes {FORMAT_VERSION}")
    return files


def fill(folder: Path, files: Files, symbolic: bool = False) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        elif symbolic:
            (folder / name).symlink_to(content.resolve())
        else:
            _link(content.resolve(), folder / name)


def _link(source: str | Path, target: str | Path) -> None:
    """Make a hard link, which outlives the source and uploads as a file. Across file systems, copy instead."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@contextlib.contextmanager
def workplace(destination: Path) -> Iterator[Path]:
    """Yield a scratch folder on the destination's file system. An error in writing becomes a `UsageError`."""
    try:
        (parent := Path(os.path.realpath(destination)).parent).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".rewriter-") as name:
            yield Path(name)
    except OSError as error:
        raise UsageError(f"{destination} cannot be written: {error.strerror or error}") from error


def replace(destination: Path, files: Files, scratch: Path) -> None:
    """Replace the package in one step. Whatever the user added to the earlier one, such as `.git`, stays."""
    destination, new, old = destination.resolve(), scratch / "new", scratch / "old"
    stale = earlier_files(destination) | set(files)

    def left_out(folder: str, names: list[str]) -> list[str]:
        inside = Path(folder).relative_to(destination)
        return [name for name in names if name == "__pycache__" or (inside / name).as_posix() in stale]

    if destination.exists():
        shutil.copytree(destination, new, symlinks=True, ignore=left_out, copy_function=_link)
        for folder in sorted({parent for name in stale for parent in Path(name).parents[:-1]}, reverse=True):
            if (new / folder).resolve().is_relative_to(new):
                with contextlib.suppress(OSError):  # It is not empty.
                    (new / folder).rmdir()
    fill(new, files)
    try:
        if destination.exists():
            destination.rename(old)
        new.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
