"""Run a job in another process, so that a crash, a hang or an import of torchax costs one cell of the report."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from rewriter.checker.results import Cell
from rewriter.checker.tracing import shipping
from rewriter.loading.failures import one_line

UNSENT = "the model cannot be sent to another process"
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; from rewriter.checker.tracing.isolation import serve; serve(sys.argv[1])"
)


def run_isolated(job: Callable[[], Cell], seconds: float) -> Cell:
    with tempfile.TemporaryDirectory(prefix="rewriter-check-") as name:
        folder = Path(name)
        if can_fork():
            status = _forked(job, folder, seconds)
        else:
            try:
                with open(folder / "job", "wb") as file:
                    shipping.dump(job, file)
            except Exception as error:
                return Cell("fails", f"{UNSENT}: {one_line(error)}")
            status = _spawned(folder, seconds)
        if status is None:
            return Cell("fails", f"timed out after {seconds:g} s")
        if status == 0 and (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        log = folder / "log"
        last_words = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        return Cell("fails", ": ".join([f"crashed with {how}", *last_words])[:240])


def can_fork() -> bool:
    """A fork needs no imports and no pickling, but inherits torchax, and deadlocks on running jax or CUDA threads."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    jax_runs = bridge is not None and bridge.backends_are_initialized()
    return sys.platform == "linux" and not (jax_runs or "torchax" in sys.modules or torch.cuda.is_initialized())


def _forked(job: Callable[[], Cell], folder: Path, seconds: float) -> int | None:
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
            _work(lambda: job, folder)
        finally:
            os._exit(1)
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                pid = 0
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.02)
        return None
    finally:
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _spawned(folder: Path, seconds: float) -> int | None:
    command = [sys.executable, "-c", _BOOT, str(folder), *sys.path]
    with open(folder / "log", "ab") as log, contextlib.suppress(subprocess.TimeoutExpired):
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds).returncode
    return None


def serve(folder: str) -> None:
    """The main function of a spawned process."""
    _work(lambda: pickle.loads(Path(folder, "job").read_bytes()), Path(folder))


def _work(receive: Callable[[], Callable[[], Cell]], folder: Path) -> None:
    """Never returns: the exit handlers of a forked process belong to its parent."""
    log = open(folder / "log", "a", buffering=1)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = log
    warnings.simplefilter("ignore")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of workers would outlive a process that is killed
    try:
        (folder / "result").write_bytes(pickle.dumps(receive()()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
