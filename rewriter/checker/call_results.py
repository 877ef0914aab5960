"""Run one step on one model, and keep all that can be observed of it."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import random
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rewriter.checker.blame import blame
from rewriter.checker.numbers import Leaves, Tolerance, Verdict, compare, leaves_of
from rewriter.checker.steps import Step
from rewriter.models.failures import one_line


class OutOfTime(BaseException):
    """Not an Exception, so that a model's own `except` does not swallow it."""


@dataclasses.dataclass(frozen=True)
class CallResult:
    leaves: Leaves = dataclasses.field(default_factory=dict)
    error: BaseException | None = None
    draws: tuple[float, ...] = ()
    """The next number of each random generator afterwards."""


def perform(step: Step, model: torch.nn.Module, seed: int, seconds: float) -> CallResult:
    call = step.call.fresh()
    seed_all(seed)
    try:
        with cpu_limit(seconds), torch.no_grad():
            leaves = leaves_of(step.action(model, call))
    except (Exception, OutOfTime) as error:
        return CallResult(error=error)
    return CallResult(leaves, draws=_next_draws())


def judge(expected: CallResult, got: CallResult, tolerance: Tolerance, control: CallResult | None = None) -> Verdict:
    """Compare two results, errors included. `control` is a second result of the original, which shows its noise."""
    if isinstance(got.error, OutOfTime):
        return Verdict(fault="does not return, and the original does")
    if expected.error is None and got.error is not None:
        return Verdict(fault=f"raises {_describe(got.error)}, and the original does not")
    if expected.error is not None and got.error is None:
        return Verdict(fault=f"accepts what the original rejects with {_describe(expected.error)}")
    if expected.error is not None and got.error is not None:
        if _is_deliberate(expected.error) and not isinstance(got.error, type(expected.error)):
            return Verdict(fault=f"raises {_describe(got.error)}, not {_describe(expected.error)}")
        return Verdict()
    verdict = compare(expected.leaves, got.leaves, tolerance, control.leaves if control else None)
    if not verdict.fault and expected.draws != got.draws:
        return Verdict(verdict.difference, "draws other random numbers, which shifts every later draw")
    return verdict


def _describe(error: BaseException) -> str:
    place = blame(error)
    return one_line(error, 120) + (f" ({place})" if place else "")


def _is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` made the error. Callers may rely on its type, unlike that of an operator's error."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)


def _next_draws() -> tuple[float, ...]:
    devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    return (*(torch.rand((), device=device).item() for device in devices), np.random.rand(), random.random())


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in a block that runs too long. Only the main thread of a POSIX process can be stopped."""
    if not hasattr(signal, "SIGVTALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: Any) -> None:
        raise OutOfTime(f"no result after {seconds:.0f} s")

    previous = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds * torch.get_num_threads())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
