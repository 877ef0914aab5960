"""Judge one model under one tracer. This runs in the tracer's own process."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rewriter.checker.blame import blame, summary
from rewriter.checker.call_results import seed_all
from rewriter.checker.calls import Call
from rewriter.checker.numbers import HALF, OTHER_RUNTIME, TRACED, Leaves, compare, leaves_of
from rewriter.checker.plan.variations import named_tensors
from rewriter.checker.results import TracerResult
from rewriter.checker.steps import Change
from rewriter.checker.tracing.flat import Flat, signature
from rewriter.checker.tracing.tracers import TRACERS, Program, Session, count_graphs
from rewriter.models.cloning import clone


@dataclasses.dataclass(frozen=True)
class Job:
    tracer: str
    backend: str
    reference: torch.nn.Module
    """The original, which gives the expected results in eager mode."""
    model: torch.nn.Module
    calls: Sequence[Call]
    changes: Sequence[Change] = ()
    """Applied to each copy of either model."""
    names_fixed_sizes: bool = False
    as_it_is: bool = False
    """Trace as users do by default: in the model's own precision, at fixed sizes, and with its own outputs."""

    def __call__(self) -> TracerResult:
        with torch.no_grad():
            return _Replay(self).result()


class _Wrong(Exception):
    """The traced program ran, and did not do what the original does."""


class _Replay:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tracer = TRACERS[job.tracer]
        self.session = Session(job.backend, dynamic=not job.as_it_is, is_flat=not job.as_it_is)
        self.same_kernels = self.tracer.same_kernels and (job.tracer != "compile" or "eager" in job.backend)
        self.keeps_state = self.tracer.in_torch and not _is_stateless(job.model)
        self.difference = 0.0
        self.traces = 0
        self.pinned = ""
        self.calls = [
            (number, call.cast(torch.float32) if self._is_widened else call) for number, call in enumerate(job.calls)
        ]
        # Before any tracer is imported: torchax changes how torch behaves.
        self.alone = {number: self._eager(self._copy(job.reference), call) for number, call in self.calls}

    def result(self) -> TracerResult:
        """Trace once for each signature among the calls, replay them all, and judge the outputs."""
        if not self.same_kernels and self._is_random():
            return TracerResult("not run", "the model draws random numbers, which this tracer draws in its own way")
        note = "" if self.tracer.in_torch else self._what_is_dropped()
        groups: dict[str, list[tuple[int, Call]]] = {}
        for number, call in self.calls:
            if self.tracer.in_torch or self.alone[number] is not None:
                groups.setdefault(signature(call), []).append((number, call))
        try:
            for calls in groups.values():
                while calls:
                    calls = self._trace_and_replay(calls)
            note = self._fixed_sizes() or note
            result = TracerResult("pinned" if self.pinned else "ok", self.pinned or note, difference=self.difference)
        except _Wrong as error:
            result = TracerResult("wrong", str(error), difference=self.difference)
        except Exception as error:
            result = TracerResult("fails", summary(error), blame(error))
        return self._with_counts(result) if self.job.tracer == "compile" and not self.job.as_it_is else result

    def _trace_and_replay(self, calls: list[tuple[int, Call]]) -> list[tuple[int, Call]]:
        """Trace on the first valid call and replay all. Return the calls whose sizes the program refused."""
        first = next((call for number, call in calls if self.alone[number] is not None), None)
        if first is None:
            return []
        program, reference, refused = self._trace(first), self._copy(self.job.reference), []
        for number, call in calls:
            resized = [t.shape for t in call.tensors] != [t.shape for t in first.tensors]
            try:
                seed_all(0)
                got = [_as_tensor(value) for value in program(*call.fresh().tensors)]
            except Exception as error:
                if self.alone[number] is None:
                    continue
                if not (resized and self.tracer.fixes_shapes):
                    raise
                self.pinned = self.pinned or f"traced again for call {number}: {summary(error)}"
                refused.append((number, call))
                continue
            self._judge(number, self._eager(reference, call) if self.keeps_state else self.alone[number], got)
        return refused

    def _trace(self, call: Call) -> Program:
        """Trace with free sizes if the tracer has them, and with fixed ones if that fails."""
        self.traces += 1
        try:
            return self.tracer.trace(Flat(self._copy(self.job.model), call), call.fresh().tensors, self.session)
        except Exception as error:
            if not (self.tracer.frees_sizes and self.session.dynamic):
                raise
            self.session.dynamic = False
            self.pinned = f"fixed sizes only: {summary(error)} {blame(error)}".strip()
        return self._trace(call)

    def _judge(self, number: int, expected: Leaves | None, tensors: list[torch.Tensor]) -> None:
        if expected is None:
            raise _Wrong(f"call {number}: accepts what the original rejects")
        got = leaves_of(tensors)
        if not self.tracer.in_torch:  # jax has 32-bit integers, and the results are on the CPU
            got = {path: _like(value, expected.get(path)) for path, value in got.items()}
        tolerance = TRACED if self.same_kernels else OTHER_RUNTIME
        verdict = compare(expected, got, HALF.get(self._half, tolerance) if self.job.as_it_is else tolerance)
        self.difference = max(self.difference, verdict.difference)
        if verdict.fault:
            raise _Wrong(f"call {number}: {verdict.fault}")

    def _fixed_sizes(self) -> str:
        if not (self.job.names_fixed_sizes and self.session.fixed_sizes):
            return ""
        names = [name for name, _ in named_tensors(self.job.calls[0])]
        pairs = zip(names, self.session.fixed_sizes, strict=False)
        fixed = [f"dimension {' and '.join(map(str, dims))} of {name}" for name, dims in pairs if dims]
        return f"pins {', '.join(fixed) or 'no dimension'}"

    def _with_counts(self, result: TracerResult) -> TracerResult:
        first = next(call for number, call in self.calls if self.alone[number] is not None)
        if not result.failed:
            result = dataclasses.replace(result, recompiles=max(0, self.session.compilations - self.traces))
        try:
            graphs, breaks = count_graphs(Flat(self._copy(self.job.model), first), first.fresh().tensors)
        except Exception as error:
            failure = TracerResult("fails", f"without fullgraph: {summary(error)}", blame(error))
            return result if result.failed else failure
        return dataclasses.replace(result, graphs=graphs, breaks=breaks)

    def _is_random(self) -> bool:
        number, call = next((number, call) for number, call in self.calls if self.alone[number] is not None)
        return _differ(self.alone[number], self._eager(self._copy(self.job.reference), call, seed=1))

    def _what_is_dropped(self) -> str:
        reference, lost = self._copy(self.job.reference), []
        if any(_differ(self.alone[number], self._eager(reference, call)) for number, call in self.calls):
            lost.append("state from call to call")
        if None in self.alone.values():
            lost.append("rejections")
        return f"keeps no {' and no '.join(lost)}" if lost else ""

    @property
    def _half(self) -> Any:
        """Return the 16-bit dtype of the weights, or `None`."""
        return next((p.dtype for p in self.job.reference.parameters() if p.dtype in HALF), None)

    @property
    def _is_widened(self) -> bool:
        return self._half is not None and not (self.job.as_it_is and self.tracer.in_torch)

    def _copy(self, model: torch.nn.Module) -> torch.nn.Module:
        copy = clone(model).float() if self._is_widened else clone(model, share_weights=self.job.as_it_is)
        for change in self.job.changes:
            change(copy)
        return copy

    @staticmethod
    def _eager(model: torch.nn.Module, call: Call, seed: int = 0) -> Leaves | None:
        seed_all(seed)
        try:
            return leaves_of([tensor.clone() for tensor in Flat(model, call)(*call.fresh().tensors)])
        except Exception:
            return None


def _is_stateless(model: torch.nn.Module) -> bool:
    """Return whether the model was rewritten with `state="fresh"`, and has state."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    methods = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    return any(hasattr(inspect.unwrap(m, stop=lambda f: hasattr(f, "is_stateless")), "is_stateless") for m in methods)


def _differ(first: Leaves | None, second: Leaves | None) -> bool:
    return first is not None and second is not None and bool(compare(first, second, TRACED).fault)


def _as_tensor(value: Any) -> torch.Tensor:
    return value.clone() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _like(value: torch.Tensor, expected: torch.Tensor | None) -> torch.Tensor:
    if expected is None:
        return value
    narrowed = {torch.int64: torch.int32, torch.float64: torch.float32}.get(expected.dtype)
    return value.to(expected.device, expected.dtype if value.dtype == narrowed else None)
