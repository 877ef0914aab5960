"""Keeps the scan of each file on disk, for as long as that file and all that it consulted stay the same."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import sys

from rewriter import cache
from rewriter.delivery.scan.diagnostic import Diagnostic
from rewriter.delivery.scan.one_file import FileScan
from rewriter.engine.options import Options
from rewriter.sources.library import package_root

KIND = "scan-1"


class StoredScans:
    """One run's view of the cache. A file is hashed once, however many others depend on it."""

    def __init__(self, options: Options) -> None:
        self._context = repr((cache.tool_version(), options, sys.path))
        self._stamps: dict[str, str] = {}
        self._known: dict[str, Diagnostic] = {}

    def load(self, path: str, everything: bool) -> FileScan | None:
        text = cache.load(KIND, self._key(path, everything))
        if text is None:
            return None
        header, *lines = text.split("\n")
        has_entries, consulted, digest = json.loads(header)
        if digest != self._digest(consulted):
            return None
        return FileScan(tuple(map(self._diagnostic, lines)), has_entries, tuple(consulted))

    def save(self, path: str, everything: bool, scan: FileScan) -> None:
        if not scan.error:
            rows = [list(vars(diagnostic).values()) for diagnostic in scan.diagnostics]
            header = [scan.has_entries, scan.consulted, self._digest(list(scan.consulted))]
            cache.save(KIND, self._key(path, everything), "\n".join(map(json.dumps, [header, *rows])))

    def _diagnostic(self, line: str) -> Diagnostic:
        if line not in self._known:  # Those in shared helpers come with every model.
            read = Diagnostic(*json.loads(line))
            self._known[line] = dataclasses.replace(read, blocks=tuple(read.blocks), excerpt=tuple(read.excerpt))
        return self._known[line]

    def _key(self, path: str, everything: bool) -> str:
        return repr((self._context, os.path.abspath(path), package_root(path)[1], self._stamp(path), everything))

    def _digest(self, paths: list[str]) -> str:
        return hashlib.sha256(" ".join(map(self._stamp, paths)).encode()).hexdigest()

    def _stamp(self, path: str) -> str:
        if path not in self._stamps:
            self._stamps[path] = "folder" if os.path.isdir(path) else "absent"
            if os.path.isfile(path) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    self._stamps[path] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._stamps[path]
