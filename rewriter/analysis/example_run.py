"""One eager run on example inputs, watched for what the text cannot show. It leaves the model as it was."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import sys
import types
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rewriter.analysis import contracts
from rewriter.analysis.program import Evidence
from rewriter.analysis.undoing import Snapshot, same_random_state, trial
from rewriter.analysis.values import (
    NO_MARK,
    NOTHING,
    STATIC,
    UNKNOWN,
    Kind,
    Mark,
    Place,
    Value,
    container_of,
    join,
    join_all,
)
from rewriter.errors import UsageError

Call = tuple[tuple[Any, ...], dict[str, Any]]
_SIZES_DIFFER = re.compile(r"size of (the )?tensor .*must match")
_GUARD_NAME = re.compile(r"is_\w*(compiling|tracing)")


def as_call(example: Any) -> Call:
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, (tuple, list, torch.Tensor)):
        return (example,) if isinstance(example, torch.Tensor) else tuple(example), {}
    kind = type(example).__name__
    raise UsageError(f"example_inputs must be a dict of keyword arguments or a tuple of positional ones, not {kind}")


def observe(model: torch.nn.Module, example: Any) -> Evidence:
    """Run the model on the example, and return what the run showed."""
    watcher, diverging = _Watcher(), frozenset[Place]()
    kept = frozenset[str]()
    for with_gradients in (False, True):  # A forward pass may itself take gradients.
        try:
            with trial(model), torch.set_grad_enabled(with_gradients):
                before = Snapshot(model)
                with watcher.watching():
                    outputs = run_copy(model, example)
                changes = before.changes()
            with torch.set_grad_enabled(with_gradients):
                kept = frozenset(changes if changes and _needs_earlier_writes(model, example) else ())
            diverging = _diverging(model, example, outputs, watcher)
            break
        except UsageError:
            raise
        except Exception as error:
            if any(parameter.is_meta for parameter in model.parameters()):
                break  # With no values to read, the run ends at the first read. What it showed so far holds.
            if with_gradients:
                raise UsageError(f"the model fails on example_inputs: {type(error).__name__}: {error}") from error
    return Evidence(watcher.arguments, frozenset(watcher.tested), diverging, kept, frozenset(watcher.scalar_indices))


def _needs_earlier_writes(model: torch.nn.Module, example: Any) -> bool:
    """Return whether a second call gives other outputs once the first one's writes are dropped, as export does."""
    results = []
    for drops in (False, True):
        with trial(model):
            before = Snapshot(model)
            with same_random_state():
                run_copy(model, example)
            if drops:
                before.restore()
            try:
                results.append(_tensors_in(run_copy(model, example), copies=True))
            except Exception:  # A model that cannot take the example twice shows nothing here.
                return False
    return not all(map(_agree, *results))


def _tensors_in(result: Any, copies: bool = False) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(result)
    return [leaf.detach().clone() if copies else leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _diverging(model: torch.nn.Module, example: Any, outputs: Any, seen: _Watcher) -> frozenset[Place]:
    """Run again as the model's own guards would have it run under torch.compile, and compare.

    Return the tests of tensor values that a guard skips to some effect. For a guard that skips none, return its line.
    """

    def skipped(guards: set[Place]) -> set[Place] | None:
        watcher = _Watcher(guards)
        try:
            with trial(model), torch.no_grad(), watcher.watching():
                others = run_copy(model, example)
        except Exception as error:
            # Sizes that do not fit would stop a tracer too. Any other error may come from the lack of one.
            return set() if _SIZES_DIFFER.search(str(error)) else None
        pairs = zip(*(torch.utils._pytree.tree_leaves(result) for result in (outputs, others)), strict=False)
        agree = all(_agree(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
        return None if agree else seen.tested - watcher.tested

    if not seen.guards or (by_all := skipped(seen.guards)) is None:
        return frozenset()
    blamed = [tests or {guard} for guard in seen.guards if (tests := skipped({guard})) is not None]
    return frozenset().union(*blamed or [by_all])


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two tensors differ by no more than rounding, as two kernels for one formula do."""
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return a.shape == b.shape
    a, b, tolerance = a.detach().double(), b.double(), 1e-3 if a.dtype.itemsize > 2 else 0.1
    scale = float(a.abs().where(a.abs() < 1e6, 0).max())
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def run_copy(model: torch.nn.Module, example: Any) -> Any:
    """Call the model on a copy of the example, which a call may change."""
    args, kwargs = as_call(example)
    tensors = _tensors_in((args, kwargs))
    args, kwargs = copy.deepcopy((args, kwargs), {id(tensor): tensor.detach().clone() for tensor in tensors})
    return model(*args, **kwargs)


class _Watcher(TorchFunctionMode):
    """Gathers the evidence. The guards at the places in `as_compiled` are told that torch.compile is running."""

    def __init__(self, as_compiled: Container[Place] = ()) -> None:
        super().__init__()
        self.as_compiled = as_compiled
        self.guards: set[Place] = set()
        self.arguments: dict[Place, dict[str, Value]] = {}
        self.tested: set[Place] = set()
        self.scalar_indices: set[Place] = set()
        self._is_read: dict[types.CodeType, bool] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier, was_compiling = sys.getprofile(), torch.compiler._is_compiling_flag
        sys.setprofile(self._on_event)
        try:
            with self:
                yield
        finally:
            sys.setprofile(earlier)
            torch.compiler._is_compiling_flag = was_compiling

    def _is_model_code(self, frame: types.FrameType) -> bool:
        if frame.f_code not in self._is_read:
            self._is_read[frame.f_code] = not contracts.is_opaque(frame.f_globals.get("__name__") or "")
        return self._is_read[frame.f_code]

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code is torch.compiler.is_compiling.__code__:
            while frame.f_back is not None and _GUARD_NAME.fullmatch(frame.f_code.co_name):
                frame = frame.f_back
            place = (frame.f_code.co_filename, frame.f_lineno)
            if self._is_model_code(frame):
                self.guards.add(place)
            torch.compiler._is_compiling_flag = event == "call" and place in self.as_compiled
        elif event == "call" and self._is_model_code(frame) and not code.co_flags & inspect.CO_GENERATOR:
            seen, variables = self.arguments.setdefault((code.co_filename, code.co_firstlineno), {}), frame.f_locals
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                if (value := _described(variables.get(name))) is not UNKNOWN:
                    seen[name] = join(seen.get(name, NOTHING), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__bool__", "__contains__"):
            self.tested.add(self._caller())
        elif name == "__getitem__" and (indices := _tensors_in(args[1])):
            if all(index.dim() == 0 and index.dtype in (torch.int32, torch.int64) for index in indices):
                self.scalar_indices.add(self._caller())
        return func(*args, **(kwargs or {}))

    def _caller(self) -> Place:
        """Return the line of the model's code that called the running torch function."""
        frame = sys._getframe(2)
        while frame.f_back is not None and not self._is_model_code(frame):
            frame = frame.f_back
        return frame.f_code.co_filename, frame.f_lineno


def _described(thing: Any, depth: int = 0) -> Value:
    if isinstance(thing, torch.Tensor):
        return Value(Kind.TENSOR, fed=True, marks=Mark.MASK if thing.dtype == torch.bool else NO_MARK)
    if type(thing) in (tuple, list) and thing and depth < 2:
        return container_of(join_all(_described(item, depth + 1) for item in thing[:8]))
    if thing is None:
        return Value(Kind.NONE)
    return STATIC if isinstance(thing, (bool, int, float, str)) else UNKNOWN
