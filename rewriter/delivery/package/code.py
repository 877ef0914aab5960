"""Every Python file of a package."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_import_files

from rewriter.checker.calls import Call
from rewriter.delivery.bundling import bundle, trimmed
from rewriter.delivery.package.contents import Contents, Excerpt, module_names_by_path
from rewriter.delivery.package.copying import REMOTE
from rewriter.delivery.package.hooks import hook_setups
from rewriter.delivery.package.overlay import CACHES, RUNTIME, SUPPORT, licence_header, public_name, write_overlay
from rewriter.delivery.package.request import Request
from rewriter.delivery.plans import cache_trees, carried
from rewriter.delivery.plans.planning import make_plan
from rewriter.delivery.rendering import render
from rewriter.errors import UsageError
from rewriter.findings import Finding
from rewriter.tracers import EXPORTERS

ENTRY = "traceable_model"
_SELF_NAME = """

# transformers finds the files of a model by their `from .file import name` lines, so the module needs such a name.
rt = sys.modules[__name__]
"""


@dataclasses.dataclass(frozen=True)
class Code:
    files: dict[str, bytes]
    """By file name, with no folder."""
    findings: tuple[Finding, ...]
    """Their paths are those of `sources`."""
    sources: dict[str, str]
    """The SHA-256 of each stock file that something was taken from, by a path that is the same on every machine."""


def write_code(model: Any, call: Call, autos: dict[str, type], request: Request) -> Code:
    """Generate the package's Python files. `call` is an ordinary one, and `autos` has the classes to load."""
    options, entries = request.options, list(dict.fromkeys(autos.values()))
    plan, _ = make_plan(model, None, options)
    contents = Contents(model, entries, plan, hook_setups(model, call), options.is_torch_only)
    excerpts = [found for _, found in sorted(contents.excerpts.items()) if found.functions or found.classes]
    files = _own_files([type(model.config), *entries])
    stems = _stems(excerpts, {ENTRY, RUNTIME, SUPPORT, CACHES, "__init__", *(Path(name).stem for name in files)})
    overlays = {stems[excerpt.source.name]: write_overlay(excerpt, contents, stems) for excerpt in excerpts}
    texts = {stem: overlay.text for stem, overlay in overlays.items()}
    support = {"Traceable", *(name for overlay in overlays.values() for name in overlay.support)}
    texts[SUPPORT] = trimmed([Path(carried.__file__), Path(__file__).with_name("support.py")], support)
    if options.tracers.intersection(EXPORTERS) and _takes_cache(model):
        texts[CACHES] = Path(cache_trees.__file__).read_text(encoding="utf-8")
    if helpers := {name for overlay in overlays.values() for name in overlay.helpers}:
        runtime = bundle(helpers)
        imports = sorted({"import sys"} - set(runtime.imports)) + runtime.imports[1:]
        texts[RUNTIME] = dataclasses.replace(runtime, imports=[runtime.imports[0], *imports]).text + _SELF_NAME
    classes = [(cls.__name__, stems[cls.__module__], issubclass(cls, transformers.GenerationMixin)) for cls in entries]
    named = {SUPPORT, CACHES, *(stem for _, stem, _ in classes)}
    texts[ENTRY] = render(
        "package/entry.py",
        header=licence_header(contents.excerpts[type(model).__module__].source),
        version=transformers.__version__,
        command=request.command,
        has_caches=CACHES in texts,
        savers={cls.__name__: auto for auto, cls in [*autos.items()][::-1]} if request.format == "hub" else {},
        classes=classes,
        others=sorted({*texts, *(Path(name).stem for name in files)} - named),
    )
    paths = module_names_by_path()
    findings = [
        dataclasses.replace(f, path=_portable(paths.get(f.path, ""), f.path), diff=f.diff.partition("\n@@")[2])
        for f in (*plan.findings, *dict.fromkeys(contents.gaps))
    ]
    sources = {_portable(e.source.name, e.source.path): _sha256(Path(e.source.path).read_bytes()) for e in excerpts}
    files |= {f"{stem}.py": text.encode() for stem, text in texts.items()}
    return Code(files, tuple(sorted(findings, key=lambda f: (f.path, f.line, f.rule))), sources)


def _takes_cache(model: Any) -> bool:
    """Return whether the model may take a cache, or return one."""
    classes = {type(module) for module in model.modules()}
    names = {name for cls in classes for name in inspect.signature(cls.forward).parameters}
    return any("cache" in name or name.startswith("past_") for name in names)


def _own_files(classes: list[type]) -> dict[str, bytes]:
    """Return the code that came with the checkpoint, unchanged."""
    roots = [sys.modules[cls.__module__].__file__ or "" for cls in classes if cls.__module__.startswith(REMOTE)]
    paths = [Path(path) for root in roots for path in (root, *get_relative_import_files(root))]
    for path in paths:
        if not path.stem.isidentifier() or path.stem in (ENTRY, RUNTIME, SUPPORT, CACHES):
            raise UsageError(f"the model's file {path.name!r} cannot be part of a package: rename it")
    return {path.name: path.read_bytes() for path in paths}


def _stems(excerpts: list[Excerpt], taken: set[str]) -> dict[str, str]:
    """Name a file for each excerpt, after its stock module."""
    stems: dict[str, str] = {}
    for excerpt in sorted(excerpts, key=lambda excerpt: public_name(excerpt.source.name)):
        stem = excerpt.source.name.rpartition(".")[2]
        while stem in taken or stem in stems.values():
            stem = f"{stem}_rewritten"
        stems[excerpt.source.name] = stem
    return stems


def _portable(module: str, path: str) -> str:
    return "/".join(Path(path).parts[-1 - public_name(module).count(".") - path.endswith("__init__.py") :])


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
