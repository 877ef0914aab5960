"""What goes with a patch in a pull request: a description, and a regression test."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

import rewriter
from rewriter.delivery.patch.build import Patch
from rewriter.delivery.patch.reproduction import Reproduction
from rewriter.delivery.patch.style import as_new_code
from rewriter.delivery.patch.unified import Contents, git_diff
from rewriter.delivery.patch.verification import Results
from rewriter.delivery.rendering import render
from rewriter.engine.options import Options
from rewriter.engine.registry import all_rules
from rewriter.errors import UsageError
from rewriter.tracers import CHECKED_BY_DEFAULT, EVERY_TRACER

_NAMES = {"compile": "torch.compile", "export": "torch.export", "onnx": "ONNX export", "jax": "JAX", "fx": "torch.fx"}


def description(
    patch: Patch, files: Contents, example: Reproduction | None, results: Results | None, options: Options
) -> str:
    fixed = [finding for finding in patch.findings if finding.status == "fixed"]
    blocked = {tracer for finding in fixed for tracer in finding.blocks} & options.tracers
    return render(
        "patch/pull_request.md",
        version=rewriter.__version__,
        subject=example.name if example else Path(patch.entries[0]).name,
        tracers=[_NAMES[tracer] for tracer in EVERY_TRACER if tracer in blocked],
        problems=[finding for finding in fixed if finding.blocks],
        left=[finding for finding in patch.findings if finding.remains],
        deferred=[function.qualname for function in patch.deferred],
        rules=[all_rules()[name] for name in dict.fromkeys(finding.rule for finding in fixed)],
        notes=list(dict.fromkeys(finding.note for finding in fixed if finding.note)),
        files={path: _changed_lines(git_diff({path: sides})) for path, sides in files.items()},
        relative=patch.repository.relative,
        example=example,
        shown=next((tracer for tracer in results.fixed if tracer != "jax"), "compile") if results else None,
        results=results,
    )


def regression_test(patch: Patch, example: Reproduction, results: Results | None, options: Options) -> Contents:
    """Return a new file, with a test for each of torch's own tracers that the patched model passes."""
    passed = [tracer for tracer in CHECKED_BY_DEFAULT if results and results.after.get(tracer, "").startswith("ok")]
    if not passed:
        raise UsageError("--with-test: the patched model passes neither torch.compile nor torch.export")
    root, name = patch.repository.root, re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", example.name).lower()
    own = root / "tests" / "models" / Path(patch.entries[0]).parent.name
    folder = own if own.is_dir() else root / "tests"
    numbers = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    file = next(file for n in numbers if not os.path.lexists(file := folder / f"test_tracing_{name}{n}.py"))
    text = as_new_code(render("patch/test.py", example=example, tracers=passed), options.line_length)
    return {patch.repository.relative(file): (None, text.encode())}


def _changed_lines(diff: bytes) -> tuple[int, int]:
    marks = [line[:1] for line in diff.partition(b"\n@@")[2].split(b"\n")]
    return marks.count(b"+"), marks.count(b"-")
