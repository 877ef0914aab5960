"""From a request to a checked package on disk."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import rewriter
from rewriter.checker.call_files import load_calls
from rewriter.checker.calls import Call
from rewriter.checker.plan.profile import ModelProfile, profile_of
from rewriter.delivery.package import folder
from rewriter.delivery.package.checking import Location, Result, check_package
from rewriter.delivery.package.checkpoint import Checkpoint, gather
from rewriter.delivery.package.code import ENTRY, Code, write_code
from rewriter.delivery.package.entries import auto_classes, usual_loader
from rewriter.delivery.package.request import Request
from rewriter.delivery.rendering import render
from rewriter.errors import UsageError
from rewriter.models import load_model
from rewriter.reporting import Report

_LARGE = 64 << 20


@dataclasses.dataclass(frozen=True)
class Package:
    report: Report
    results: list[Result]
    usage: str
    """Python code that loads it."""


def build_package(request: Request, destination: Path, notify: Callable[[str], None]) -> Package:
    """Write a package. `destination` changes only if it loads and agrees with the original in eager mode."""
    given = load_calls(request.inputs) if request.inputs else None
    with folder.workplace(destination) as scratch:
        notify(f"loading {request.spec.name}")
        model = load_model(request.spec)
        if type(model).__module__.endswith(f".{ENTRY}"):
            raise UsageError(f"{request.spec.name!r} is a package already: name the model that it was made from")
        checkpoint = gather(request.spec, model, scratch, notify)
        notify("rewriting")
        autos, profile = auto_classes(model), _profile(model, given)
        code = write_code(model, profile.base, autos, request)
        layout = _for_hub if request.format == "hub" else _for_pip
        files, location = layout(request, code, checkpoint, autos, scratch / "check")
        notify("checking the package in a fresh process")
        results = check_package(profile, location, request.targets, scratch, request.timeout)
        values = _template_values(request, code, checkpoint, autos, results)
        files["README.md"] = render("package/README.md", usage=render("package/usage.py", **values), **values).encode()
        files[folder.MANIFEST] = render("package/manifest.json", files=_listing(files), **values).encode()
        folder.replace(destination, files, scratch)
    return Package(values["report"], results, render("package/usage.py", **values | {"folder": str(destination)}))


def _profile(model: Any, given: list[Call] | None) -> ModelProfile:
    try:
        return profile_of(model, model, given)
    except UsageError as error:
        raise UsageError(str(error).replace("pass calls", "pass --inputs")) from error


def _for_hub(
    request: Request, code: Code, checkpoint: Checkpoint, autos: dict[str, type], trial: Path
) -> tuple[dict[str, bytes | Path], Location]:
    references = {auto: f"{ENTRY}.{cls.__name__}" for auto, cls in autos.items()}
    config = checkpoint.config | {"auto_map": (checkpoint.config.get("auto_map") or {}) | references}
    files = _model_files(checkpoint, config) | code.files
    folder.fill(trial / request.name, files | checkpoint.weights, symbolic=True)
    loaders = list({cls: auto for auto, cls in [*autos.items()][::-1]}.values())[::-1]
    location = Location(trial / request.name, "transformers", [usual_loader(autos), *loaders[1:]], [])
    return files | (checkpoint.weights if request.weights else {}), location


def _for_pip(
    request: Request, code: Code, checkpoint: Checkpoint, autos: dict[str, type], trial: Path
) -> tuple[dict[str, bytes | Path], Location]:
    classes = list(dict.fromkeys(cls.__name__ for cls in autos.values()))
    sources = code.files | {"__init__.py": render("package/init.py", entry=ENTRY, classes=sorted(classes)).encode()}
    files: dict[str, bytes | Path] = {f"src/{request.name}/{name}": text for name, text in sources.items()}
    files["pyproject.toml"] = render("package/pyproject.toml", name=request.name, versions=_versions()).encode()
    files |= {n: path.read_bytes() for n, path in checkpoint.companions.items() if n.startswith(("LICEN", "NOTICE"))}
    folder.fill(trial, files)
    folder.fill(trial / "checkpoint", _model_files(checkpoint, checkpoint.config) | checkpoint.weights, symbolic=True)
    return files, Location(trial / "checkpoint", request.name, classes, [trial / "src"])


def _model_files(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, bytes | Path]:
    """Return the configuration and its companions. Small files are copied, so that edits leave their source alone."""
    files: dict[str, bytes | Path] = {
        name: path if path.stat().st_size > _LARGE else path.read_bytes()
        for name, path in checkpoint.companions.items()
    }
    return files | {"config.json": f"{json.dumps(config, indent=2, sort_keys=True)}\n".encode()}


def _versions() -> dict[str, str]:
    modules = {"trace-rewriter": rewriter, "torch": torch, "transformers": transformers}
    return {name: str(module.__version__).partition("+")[0] for name, module in modules.items()}


def _listing(files: folder.Files) -> dict[str, dict[str, Any]]:
    """Describe each file by its hash, and weights by their size, as hashing would read them all."""
    return {
        name: {"sha256": hashlib.sha256(data).hexdigest()}
        if isinstance(data, bytes)
        else {"size": data.stat().st_size}
        for name, data in files.items()
    }


def _template_values(
    request: Request, code: Code, checkpoint: Checkpoint, autos: dict[str, type], results: list[Result]
) -> dict[str, Any]:
    report = Report(code.findings)
    edits = itertools.groupby(report.edits, key=lambda finding: (finding.path, finding.function))
    fields = ("rule", "path", "line", "function", "status", "reason")
    return {
        "format_version": folder.FORMAT_VERSION,
        "request": request,
        "checkpoint": checkpoint,
        "versions": _versions(),
        "sources": code.sources,
        "entry": ENTRY,
        "autos": {auto: cls.__name__ for auto, cls in autos.items()},
        "loader": usual_loader(autos),
        "folder": "path/to/this/folder",
        "report": report,
        "edits": [(path, function, list(findings)) for (path, function), findings in edits],
        "findings": [{field: getattr(finding, field) for field in fields} for finding in code.findings],
        "results": [dataclasses.asdict(result) for result in results],
    }
