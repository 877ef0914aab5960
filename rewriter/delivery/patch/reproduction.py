"""A small model, with calls, as source text that needs no rewriter. The check and the pull request share it."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rewriter.analysis.program import Evidence
from rewriter.delivery.patch.build import Patch
from rewriter.delivery.patch.style import as_new_code
from rewriter.delivery.rendering import render
from rewriter.engine.options import Options
from rewriter.errors import UsageError
from rewriter.loading.spec import parse_override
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
    """Runs the repository's code, in another process. `None` where no model was named, and none is found."""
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
    found = run_module("sampling", request, list(roots))
    if "error" in found:
        if model is not None:
            raise UsageError(f"--model {model}: {found['error']}")
        return None
    return Reproduction(
        found["name"], as_new_code(render("patch/reproduction.py", **found), options.line_length), tuple(roots)
    )


def evidence_from(example: Reproduction) -> Evidence:
    """Run the example's calls on the unpatched code, in another process, and return what they showed."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "evidence")
        answer = run_module("observation", {"code": example.code, "evidence": str(file)}, example.roots)
        if "error" in answer:
            raise UsageError(f"--model: {example.name} does not run: {answer['error']}")
        return pickle.loads(file.read_bytes())


def run_module(name: str, request: dict[str, Any], roots: Sequence[Path]) -> dict[str, Any]:
    """Run a module of this folder with `roots` first on the import path. It answers with its last line of output."""
    path = os.pathsep.join([*map(str, roots), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-P", "-m", f"{__package__}.{name}"]
    try:
        done = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, env=environment, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it took more than {TIMEOUT} s"}
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])
