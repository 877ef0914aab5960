"""Reads and writes source files, keeping the bytes that an edit does not touch."""

from __future__ import annotations

import dataclasses
import difflib
import io
import os
import re
import shutil
import tempfile
import tokenize
import tomllib
from pathlib import Path
from typing import Any

from rewriter.errors import UsageError
from rewriter.sources.module import MAX_CHARACTERS

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclasses.dataclass(frozen=True)
class SourceFile:
    text: str
    """With the line ends that the file has."""
    encoding: str

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding)


def decode_source(data: bytes, path: str) -> SourceFile:
    if b"\0" in data:
        raise UsageError(f"{path}: not a text file")
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return SourceFile(data.decode(encoding), encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise UsageError(f"{path}: cannot be decoded: {error}") from error


def read_source(path: str | Path) -> SourceFile:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_CHARACTERS and b"\0" not in data:
        raise UsageError(f"{path}: larger than the limit of {MAX_CHARACTERS:,} bytes")
    return decode_source(data, str(path))


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_bytes().decode("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{file}: cannot be read: {error}") from error


def plain_newlines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def with_newlines_of(original: str, edited: str) -> str:
    """Return `edited`, with each kept line ended as in `original`, and each new line as most lines there are."""
    mark, original = ("\ufeff", original[1:]) if original.startswith("\ufeff") else ("", original)
    if "\r" not in original:
        return mark + edited
    old, new = _LINE.findall(original), _LINE.findall(edited)
    usual = max(("\n", "\r\n", "\r"), key=lambda end: sum(line[len(line.rstrip("\r\n")) :] == end for line in old))
    lines = [line.replace("\n", usual) for line in new]
    matcher = difflib.SequenceMatcher(None, [plain_newlines(line) for line in old], new)
    for old_start, new_start, size in matcher.get_matching_blocks():
        lines[new_start : new_start + size] = old[old_start : old_start + size]
    return mark + "".join(lines)


def write_atomically(path: str | Path, data: bytes) -> None:
    """Replace the file in one step, keeping its mode. A symbolic link stays a link."""
    target = Path(os.path.realpath(path))
    try:
        if target.is_symlink():  # Only a loop of links is left unresolved.
            target.stat()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            target.write_bytes(data)  # A device or a pipe is written to, and a folder raises.
            return
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".rewriter-") as folder:
            scratch = Path(folder, target.name)
            scratch.write_bytes(data)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from error
