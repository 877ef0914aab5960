"""Writes a patch in git's format, as bytes: each file keeps its encoding and its line ends."""

from __future__ import annotations

import difflib
import io
import os
from collections.abc import Iterator

from rewriter.delivery.patch.build import Patch
from rewriter.sources.files import read_source, with_newlines_of

Contents = dict[str, tuple[bytes | None, bytes]]


def contents(patch: Patch) -> Contents:
    """Return the bytes before (`None` for a new file) and after, for each path in the repository."""
    found: Contents = {}
    for path, text in sorted(patch.texts.items()):
        if os.path.exists(path):
            source = read_source(path)
            before, after = source.encode(source.text), source.encode(with_newlines_of(source.text, text))
            if before != after:
                found[patch.repository.relative(path)] = (before, after)
        else:
            found[patch.repository.relative(path)] = (None, text.encode())
    return found


def git_diff(files: Contents) -> bytes:
    return b"".join(line for path, (before, after) in files.items() for line in _file_diff(path, before, after))


def _file_diff(path: str, before: bytes | None, after: bytes) -> Iterator[bytes]:
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    end = b"\t\n" if " " in path and not old.startswith(b'"') else b"\n"
    yield b"diff --git " + old + b" " + new + b"\n"
    yield b"new file mode 100644\n--- /dev/null\n" if before is None else b"--- " + old + end
    yield b"+++ " + new + end
    old_lines, new_lines = (io.BytesIO(data).readlines() for data in (before or b"", after))
    for line in list(difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines))[2:]:
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(path: str) -> bytes:
    data = os.fsencode(path)
    if all(32 <= byte < 127 and byte not in b'"\\' for byte in data):
        return data
    return b'"%s"' % b"".join(b"%c" % b if 32 <= b < 127 and b not in b'"\\' else b"\\%03o" % b for b in data)
