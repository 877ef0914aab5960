"""A small model, with calls, as source text that needs no rewriter. The check and the pull request share it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rewriter.analysis.program import Evidence
from rewriter.delivery.patch.build import Patch
from rewriter.delivery.patch.style import as_new_code
from rewriter.delivery.rendering import render
from rewriter.engine.options import Options
from rewriter.errors import UsageError
from rewriter.models.spec import parse_override
from rewriter.processes import ProcessError, Result, run_fresh
from rewriter.sources.library import package_root

TIMEOUT = 900


@dataclasses.dataclass(frozen=True)
class Reproduction:
    name: str
    code: str
    """Defines `build()`, and `calls()`, which gives pairs of positional and keyword arguments."""
    roots: tuple[Path, ...]
    """The folders from which the repository's code is imported."""


def reproduction_for(patch: Patch, model: str | None, config: Sequence[str], options: Options) -> Reproduction | None:
    """Build a model from the repository's code in another process. Return `None` if none is named or found."""
    from rewriter.delivery.patch.sampling import sample  # It imports torch, which a plain `diff` does not.

    roots = dict.fromkeys(package_root(path)[0] for path in patch.texts or patch.inputs)
    request: dict[str, Any] = {"overrides": dict(map(parse_override, config)), "types": [], "sources": []}
    file, colon, name = (model or "").rpartition(":")
    if colon:
        if not os.path.isfile(file):
            raise UsageError(f"--model: {file}: No such file")
        roots[package_root(file)[0]] = None
        request["sources"] = [[package_root(file)[1], name]]
    elif model is not None:
        request["types"] = [model]
    else:
        modules = [package_root(path)[1] for path in patch.entries or patch.inputs]
        request["types"] = [name.split(".")[-2] for name in modules if name.startswith("transformers.models.")][:3]
        request["sources"] = [[name, ""] for name in modules if not name.startswith("transformers.")]
    try:
        found = run_in_repository(functools.partial(sample, request), list(roots))
    except ProcessError as error:
        found = {"error": f"it {error}"}
    if "error" in found:
        if model is not None:
            raise UsageError(f"--model {model}: {found['error']}")
        return None
    return Reproduction(
        found["name"], as_new_code(render("patch/reproduction.py", **found), options.line_length), tuple(roots)
    )


def evidence_from(example: Reproduction) -> Evidence:
    """Run the example's calls on the unpatched code, in another process, and return what they showed."""
    from rewriter.delivery.patch.observation import watch

    try:
        return run_in_repository(functools.partial(watch, example.code), example.roots)
    except ProcessError as error:
        raise UsageError(f"--model: {example.name} does not run: it {error}") from error


def run_in_repository(job: Callable[[], Result], roots: Sequence[Path]) -> Result:
    """Run `job` in a new interpreter that imports from `roots` first, and writes no bytecode there."""
    return run_fresh(job, TIMEOUT, roots, {"PYTHONDONTWRITEBYTECODE": "1"})
