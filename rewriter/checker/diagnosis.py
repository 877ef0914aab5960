"""After a mismatch: where it starts, which edit is behind it, and how to see it again."""

from __future__ import annotations

import dataclasses
import inspect
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from rewriter.checker.call_files import save_calls
from rewriter.checker.call_results import perform
from rewriter.checker.coverage import Hit
from rewriter.checker.lockstep import Lockstep, Run, prepared
from rewriter.checker.numbers import Leaves, compare, leaves_of
from rewriter.checker.results import Mismatch
from rewriter.checker.steps import Scenario


@dataclasses.dataclass(frozen=True)
class _Visit:
    """One call of one submodule."""

    name: str
    output: Leaves
    hits: tuple[Hit, ...]
    """The edited places that ran during it."""


def diagnose(pair: Lockstep, scenario: Scenario, run: Run, folder: str | os.PathLike[str] | None) -> Mismatch:
    if not run.steps:
        return Mismatch(scenario.name, "setting the model up", run.fault)
    expected, hits = _visits(pair, pair.original, scenario, run)
    got, _ = _visits(pair, pair.rewritten, scenario, run)
    visit = _first_divergence(expected, got, run)
    # An edit in a caller, such as one that builds a mask, shows first in a callee that has none.
    suspects = (visit and visit.hits) or hits
    edits = dict.fromkeys(pair.coverage.findings[index] for index, _ in suspects)
    mismatch = Mismatch(
        scenario.name,
        run.steps[-1].label,
        run.fault,
        edits=tuple(f"{edit.place} [{edit.rule}] in {edit.function}" for edit in edits),
        saved_calls=_save(run, folder),
    )
    if visit is None:
        return mismatch
    module = pair.rewritten.get_submodule(visit.name)
    name = f"{visit.name or 'the model itself'} ({type(module).__name__})"
    return dataclasses.replace(mismatch, module=name, source=_definition(module))


def _visits(pair: Lockstep, model: torch.nn.Module, scenario: Scenario, run: Run) -> tuple[list[_Visit], list[Hit]]:
    """Repeat the scenario, and record the submodule calls of its last step in the order in which they end."""
    model = prepared(model, scenario)
    *before, last = run.steps
    for seed, step in enumerate(before):
        perform(step, model, seed, pair.seconds)
    visits: list[_Visit] = []
    starts: dict[str, int] = {}

    def watch(name: str, module: torch.nn.Module) -> None:
        def enter(*_: Any) -> None:
            starts[name] = len(hits)

        def leave(_: Any, __: Any, output: Any) -> None:
            kept = {k: v.detach().clone() for k, v in leaves_of(output).items() if isinstance(v, torch.Tensor)}
            visits.append(_Visit(name, kept, tuple(hits[starts[name] :])))

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)

    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            watch(name, module)
    with pair.coverage.watching(everything=True) as hits:
        perform(last, model, len(before), pair.seconds)
    return visits, hits


def _first_divergence(expected: list[_Visit], got: list[_Visit], run: Run) -> _Visit | None:
    waiting: dict[str, list[_Visit]] = {}
    for visit in got:
        waiting.setdefault(visit.name, []).append(visit)
    for visit in expected:
        if waiting.get(visit.name) and compare(visit.output, waiting[visit.name].pop(0).output, run.tolerance).fault:
            return visit
    return None


def _definition(module: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _save(run: Run, folder: str | os.PathLike[str] | None) -> str:
    calls = [step.call for step in run.steps if step.call.args or step.call.kwargs]
    if not calls:
        return ""
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".safetensors", "mismatch-", folder)
    os.close(handle)
    try:
        save_calls(calls, path)
    except TypeError:  # an argument such as a cache has no place in the file
        os.unlink(path)
        return ""
    return path
