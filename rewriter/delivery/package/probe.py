"""Loads a package as its users will, and records what it does. Its code cannot import `rewriter` meanwhile.

The rewriter calls `observe` on the original too, so that both go through the same steps.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
import traceback
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rewriter.checker.recording import record
from rewriter.checker.tracing.flat import Flat
from rewriter.checker.tracing.replay import Job


def observe(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Return each step's result, or its error as text. The steps share the model's state, so their order matters."""
    steps: dict[str, Callable[[], Any]] = {
        "weights": lambda: {name: _checksum(tensor) for name, tensor in model.state_dict().items()},
        "outputs": lambda: record(model, job["calls"]),
        "hidden states": lambda: record(model, job["recorded"]),
        "generate": lambda: job["prompts"] and record(model.generate, job["prompts"]),
    }
    return {name: _attempt(step) for name, step in steps.items()}


def _checksum(tensor: Any) -> int:
    is_plain = isinstance(tensor, torch.Tensor) and tensor.numel() > 0
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) if is_plain else 0


def _attempt(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception as error:
        if os.environ.get("REWRITER_DEBUG"):
            traceback.print_exc()
        return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:240]


def _load(job: dict[str, Any], name: str) -> tuple[Any, dict[str, Any]]:
    loader = getattr(importlib.import_module(job["module"]), name)
    remote = {"trust_remote_code": True} if job["module"] == "transformers" else {}
    model, info = loader.from_pretrained(job["folder"], output_loading_info=True, **remote)
    if not type(model).__module__.endswith(job["entry"]):
        raise RuntimeError(f"{name} gave {type(model)}, which is not the package's class")
    _compare_wrappers(model)
    return model.eval(), info


def _compare_wrappers(model: Any) -> None:
    """Raise if an override lacks a wrapper of the stock method. It gets only the decorators that the source shows."""
    package = type(model).__module__.rpartition(".")[0]
    classes = dict.fromkeys(base for module in model.modules() for base in type(module).__mro__[:-1])
    for cls in (c for c in classes if c.__module__.startswith(package) and c.__bases__[0].__name__ == c.__name__):
        for name, member in vars(cls).items():
            if isinstance(member, types.FunctionType) and name != "__init__":
                if lost := _wrappers(vars(cls.__bases__[0]).get(name)) - _reached_from(member, 12):
                    raise RuntimeError(f"{cls.__name__}.{name} has lost its wrapper {min(lost)}")


def _wrappers(function: Any) -> set[str]:
    if not (isinstance(function, types.FunctionType) and hasattr(function, "__wrapped__")):
        return set()
    return {function.__code__.co_qualname} | _wrappers(function.__wrapped__)


def _reached_from(function: Any, depth: int) -> set[str]:
    """Name the functions that closures lead to. `functools.wraps` hides a wrapper that stands right below it."""
    if not (isinstance(function, types.FunctionType) and depth):
        return set()
    held = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return {function.__code__.co_qualname}.union(*(_reached_from(inner, depth - 1) for inner in held))


def _check_imports(entry: str) -> None:
    """Check the imports of every file, as transformers does for the Hub. For a folder it checks only one."""
    from transformers.dynamic_module_utils import check_imports, get_relative_import_files

    for path in get_relative_import_files(entry):
        if "trace-rewriter" in Path(path).read_text(errors="replace"):  # A model's own files are as they were.
            check_imports(path)


def _run(job: dict[str, Any]) -> dict[str, Any]:
    sys.path[:0] = job["path"]
    if job["module"] == "transformers":
        _check_imports(f"{job['folder']}/{job['entry']}.py")
    for name in job["loaders"][::-1]:
        model, info = _load(job, name)
    found = {"missing": sorted(map(str, [*info["missing_keys"], *info["mismatched_keys"]])), **observe(model, job)}
    del model
    for name, calls in job["traced"].items():
        model = _load(job, job["loaders"][0])[0]
        found[name] = dataclasses.asdict(Job(name, "eager", model, model, calls, as_it_is=True)())
    return found


def load_and_observe(job: dict[str, Any]) -> dict[str, Any] | str:
    """Return what the package does, or why it does not load. It leaves the process unable to import `rewriter`."""
    # Dynamo imports the module of each function that it traces.
    hidden = [name for name in sys.modules if name.partition(".")[0] == "rewriter" and name != Flat.__module__]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    return _attempt(lambda: _run(job))
