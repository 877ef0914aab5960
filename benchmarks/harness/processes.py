"""Measures each row in a process of its own, so that a crash, a hang or an import of torchax costs one row."""

from __future__ import annotations

import collections
import contextlib
import gc
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from harness.rows import UNBUILT, Row

WALL_TIME_FACTOR = 4


def measured(
    names: Sequence[str], measure: Callable[[str], Row], columns: Sequence[str], jobs: int, seconds: int
) -> Iterator[tuple[str, Row]]:
    """Yields the rows as they finish. `seconds` is CPU time, so that a busy machine gives the same verdicts."""
    fork = multiprocessing.get_context("fork")
    waiting = collections.deque(names)
    running: dict[Any, tuple[str, Any, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, (reader, writer) = waiting.popleft(), fork.Pipe(duplex=False)
                process = fork.Process(target=_child, args=(name, measure, columns, seconds, writer))
                process.start()
                writer.close()
                running[reader] = (name, process, time.monotonic() + WALL_TIME_FACTOR * seconds)
            ready = multiprocessing.connection.wait(list(running), timeout=1)
            for reader, (name, process, deadline) in list(running.items()):
                if reader in ready or time.monotonic() > deadline:
                    answer = _answer(reader, process) if reader in ready else "fail timed out"
                    del running[reader]
                    _end(process)
                    yield name, dict.fromkeys(columns, answer) if isinstance(answer, str) else answer
    finally:
        for _, process, _ in running.values():
            _end(process)


def warm_up() -> None:
    """Imports the tracers once, before forking."""
    torch.set_num_threads(1)  # A forked process has none of its parent's threads.
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    torch.compile(layer, backend="eager")(x)
    torch.export.export(layer, (x,))
    for name in ("jax", "libcst", "black", "transformers.modeling_utils"):  # jax starts no thread until it is used.
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    gc.freeze()  # Each full collection would walk all of this, and copy its pages into the fork.
    gc.set_threshold(100_000, 20, 100)


def _child(name: str, measure: Callable[[str], Row], columns: Sequence[str], seconds: int, pipe: Any) -> None:
    os.setpgid(0, 0)  # The processes that it starts end with it.
    torch.set_num_threads(1)  # In a CUDA build, autograd's threads would race to make the thread pool anew.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    try:
        pipe.send(measure(name))
    except Exception as error:
        pipe.send(dict.fromkeys(columns, f"{UNBUILT} {type(error).__name__}: {str(error).strip()[:100]}"))


def _answer(reader: Any, process: Any) -> Row | str:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return "fail timed out" if process.exitcode == -signal.SIGXCPU else "fail crashed"


def _end(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
