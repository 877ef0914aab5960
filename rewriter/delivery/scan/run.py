"""Scans many files: from the cache where it can, and otherwise in several processes."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import gc
import os
import signal
from collections.abc import Iterator, Sequence

from rewriter.delivery.scan.diagnostic import Diagnostic, each_place_once
from rewriter.delivery.scan.one_file import FileScan, scan_file
from rewriter.delivery.scan.stored import StoredScans
from rewriter.engine.options import Options
from rewriter.sources.discovery import Importers, python_files

FILES_PER_PROCESS = 12
"""Each process analyses the shared helpers anew, which fewer files do not repay."""


@dataclasses.dataclass(frozen=True)
class Scan:
    files: int
    diagnostics: list[Diagnostic]
    elsewhere: list[Diagnostic]
    """Those in code outside the scanned files."""
    unreached: list[str]
    """Files that were named, and that neither hold a model nor are imported by one."""
    errors: list[str]


def scan(
    paths: Sequence[str],
    options: Options,
    *,
    exclude: Sequence[str] = (),
    everything: bool = False,
    jobs: int | None = None,
    use_cache: bool = True,
) -> Scan:
    """Scan files and folders. With `everything`, all functions of a file that holds no model count as reached."""
    files, errors = python_files(paths, exclude)
    scanner = _Scanner(options, jobs, StoredScans(options) if use_cache else None)
    scans = scanner.results(files, everything)
    helpers = [path for path in paths if path in scans and not scans[path].has_entries and not scans[path].error]
    importers = dict(zip(helpers, map(Importers().of, helpers), strict=True))
    callers = sorted({path for found in importers.values() for path in found} - set(map(os.path.abspath, files)))
    wanted = {os.path.realpath(path) for path in files}
    found = each_place_once(diagnostic for result in scans.values() for diagnostic in result.diagnostics)
    reached = [diagnostic for result in scanner.results(callers, False).values() for diagnostic in result.diagnostics]
    is_inside = {path: os.path.realpath(path) in wanted for path in {d.path for d in (*found, *reached)}}
    return Scan(
        len(files),
        each_place_once(diagnostic for diagnostic in (*found, *reached) if is_inside[diagnostic.path]),
        [diagnostic for diagnostic in found if not is_inside[diagnostic.path]],
        [path for path in helpers if not importers[path]],
        errors + [result.error for result in scans.values() if result.error],
    )


@dataclasses.dataclass(frozen=True)
class _Scanner:
    options: Options
    jobs: int | None
    stored: StoredScans | None

    def results(self, files: list[str], everything: bool) -> dict[str, FileScan]:
        known = {path: self.stored.load(path, everything) if self.stored else None for path in files}
        missing = [path for path, result in known.items() if result is None]
        for path, result in zip(missing, self._computed(missing, everything), strict=True):
            known[path] = result
            if self.stored is not None:
                self.stored.save(path, everything, result)
        return {path: result for path, result in known.items() if result is not None}

    def _computed(self, files: list[str], everything: bool) -> Iterator[FileScan]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jobs = min(self.jobs or min(cores, len(files) // FILES_PER_PROCESS), len(files))
        arguments = (files, [self.options] * len(files), [everything] * len(files))
        if jobs < 2:
            yield from map(_scan_quickly, *arguments)
            return
        # Ctrl-C is the parent's to report.
        pool = concurrent.futures.ProcessPoolExecutor(jobs, None, signal.signal, (signal.SIGINT, signal.SIG_IGN))
        try:
            yield from pool.map(_scan_quickly, *arguments, chunksize=4)
        finally:
            pool.shutdown(cancel_futures=True)


def _scan_quickly(path: str, options: Options, everything: bool) -> FileScan:
    """Scan with few garbage collections, which would go over millions of syntax nodes again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 10, 10)
    try:
        return scan_file(path, options, everything)
    finally:
        gc.set_threshold(*thresholds)
