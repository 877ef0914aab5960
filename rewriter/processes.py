"""Runs a job in another process, so that a crash, a hang or an import of torchax does not reach the caller."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from rewriter import pickling

Result = TypeVar("Result")


class ProcessError(Exception):
    """The job gave no result. The message says why, in one line."""


class ProcessTimeout(ProcessError):
    """The job was killed, since it took too long."""


def run_forked(job: Callable[[], Result], seconds: float) -> Result:
    """Run `job` in a fork of this process, and return its result."""
    with tempfile.TemporaryDirectory(prefix="rewriter-") as folder:
        process = multiprocessing.get_context("fork").Process(target=_work, args=(lambda: job, Path(folder)))
        with warnings.catch_warnings(action="ignore"):  # Python warns of each fork in a process with threads.
            process.start()
        try:
            process.join(seconds)
            status = process.exitcode
        finally:
            process.kill()
            process.join()
        return _result(Path(folder), status, seconds)


def run_fresh(
    job: Callable[[], Result],
    seconds: float,
    path: Sequence[str | Path] = (),
    environment: Mapping[str, str] | None = None,
) -> Result:
    """Run `job` in a new interpreter, with `path` first on its import path, and return its result.

    Raises `pickle.PicklingError` if the job cannot be sent there. The spawn method of `multiprocessing` would run the
    user's script again, and takes no environment.
    """
    search = os.pathsep.join([*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {**os.environ, **(environment or {}), "PYTHONPATH": search}
    with tempfile.TemporaryDirectory(prefix="rewriter-") as folder, open(Path(folder, "log"), "ab") as log:
        Path(folder, "job").write_bytes(pickling.dumps(job))
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({folder!r})"]
        try:
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            status = None
        return _result(Path(folder), status, seconds)


def serve(folder: str) -> None:
    """Run the job that `run_fresh` left in `folder`."""
    _work(lambda: pickle.loads(Path(folder, "job").read_bytes()), Path(folder))


def _work(receive: Callable[[], Callable[[], object]], folder: Path) -> None:
    """Run the job, write its result, and exit. A thread that the job leaves running must not keep the process."""
    log = open(folder / "log", "a", buffering=1)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = log
    warnings.simplefilter("ignore")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A pool of workers would outlive a process that is killed.
    try:
        (folder / "result").write_bytes(pickle.dumps(receive()()))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _result(folder: Path, status: int | None, seconds: float) -> Result:  # type: ignore[type-var]
    log = (folder / "log").read_text(errors="replace").strip() if (folder / "log").exists() else ""
    if log and os.environ.get("REWRITER_DEBUG"):
        print(log, file=sys.stderr)
    if status is None:
        raise ProcessTimeout(f"timed out after {seconds:g} s")
    if status == 0 and (folder / "result").exists():
        return pickle.loads((folder / "result").read_bytes())
    cause = signal.Signals(-status).name if status < 0 else f"status {status}"
    raise ProcessError(": ".join([f"crashed with {cause}", *log.splitlines()[-1:]])[:240])
