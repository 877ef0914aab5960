"""Runs one model under one tracer in a process of its own, so that a crash or a hang costs one result."""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import sys
from collections.abc import Callable

import torch

from rewriter.checker.results import TracerResult
from rewriter.models.failures import one_line
from rewriter.processes import ProcessError, run_forked, run_fresh

UNSENT = "the model cannot be sent to another process"


def run_isolated(job: Callable[[], TracerResult], seconds: float) -> TracerResult:
    """Return the job's result, or a failure that says why there is none."""
    try:
        if can_fork():
            return run_forked(functools.partial(_on_one_thread, job), seconds)
        return run_fresh(job, seconds, path=sys.path)
    except pickle.PicklingError as error:
        return TracerResult("fails", f"{UNSENT}: {one_line(error.__cause__ or error)}")
    except ProcessError as error:
        return TracerResult("fails", str(error))


def can_fork() -> bool:
    """Return whether a fork is safe. It would inherit torchax, and deadlock on running jax or CUDA threads."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    bridge = sys.modules.get("jax._src.xla_bridge")
    jax_runs = bridge is not None and bridge.backends_are_initialized()
    return not (jax_runs or "torchax" in sys.modules or torch.cuda.is_initialized())


def _on_one_thread(job: Callable[[], TracerResult]) -> TracerResult:
    torch.set_num_threads(1)  # The parent's OpenMP threads do not exist in a fork.
    return job()
