"""transformers reads a config.json as plain UTF-8 only. Editors also save it with a byte order mark, or as UTF-16."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def readable(location: str | os.PathLike[str]) -> Iterator[str]:
    """Yield `location`, or a folder of links to its files in which the configuration is plain UTF-8."""
    path = Path(location, "config.json")
    content = path.read_bytes() if path.is_file() else b""
    encoding = json.detect_encoding(content)
    if encoding == "utf-8":
        yield os.fspath(location)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, path.resolve().parent.name or "model")
        folder.mkdir()
        (folder / path.name).write_text(content.decode(encoding), encoding="utf-8")
        for entry in path.parent.iterdir():
            if entry.name != path.name:
                (folder / entry.name).symlink_to(entry.resolve())
        yield str(folder)
