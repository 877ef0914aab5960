"""`diff --check`: applies the patch to a scratch copy, and runs one model before and after."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from rewriter.delivery.patch.repository import Repository
from rewriter.delivery.patch.reproduction import Reproduction, run_in_repository
from rewriter.delivery.patch.unified import Contents, git_diff
from rewriter.engine.options import Options
from rewriter.errors import RewriterError, UsageError
from rewriter.processes import ProcessError
from rewriter.tracers import DEFAULT_TRACERS

_INSTALLED = ("site-packages", "dist-packages")
_NOT_COPIED = ("__pycache__", "node_modules", *_INSTALLED)
_LARGE = 5_000_000


@dataclasses.dataclass(frozen=True)
class Results:
    """A verdict starts with `ok`, `fails`, `WRONG` or `not run`."""

    model: str
    before: dict[str, str]
    after: dict[str, str]

    @property
    def fixed(self) -> list[str]:
        return [name for name in self.after if _passes(self.after[name]) and not _passes(self.before[name])]

    @property
    def failing(self) -> list[str]:
        return [name for name, verdict in self.after.items() if verdict.startswith(("fails", "WRONG"))]

    @property
    def ok(self) -> bool:
        return not self.failing

    def __str__(self) -> str:
        lines = [f"{name:8} before: {self.before[name]}\n{'':8} after:  {self.after[name]}" for name in self.after]
        if any(_passes(self.before[name]) or self.after[name].startswith("WRONG") for name in self.failing):
            lines.append("The check FAILED: do not submit this patch.")
        elif self.failing:
            lines.append(f"The check FAILED: the patched model still fails under {', '.join(self.failing)}.")
        elif not self.fixed:
            lines.append("The patch changes no verdict for this model: choose another with --model or --config.")
        return "\n".join([f"{self.model}, against the unpatched model in eager mode:", *lines])


def _tracers(options: Options) -> list[str]:
    from rewriter.checker.tracing.tracers import TRACERS  # It imports torch, which a plain `diff` does not.

    if options.target:
        if package := TRACERS[options.target].missing_package:
            raise UsageError(
                f"--check needs {package} for this target: pip install 'trace-rewriter[{options.target}]'"
            )
        return [options.target]
    # The ONNX exporter has gaps of its own, so it runs only where it is the target.
    usual = [name for name in DEFAULT_TRACERS if name != "onnx" and not TRACERS[name].missing_package]
    return [name for name in usual if name in options.tracers]


def verify(repository: Repository, files: Contents, example: Reproduction, options: Options) -> Results:
    tracers = _tracers(options)
    with tempfile.TemporaryDirectory(prefix="rewriter-diff-") as folder:
        scratch, expected = Path(folder, "tree"), os.path.join(folder, "expected.pt")
        roots = [_copied(root, repository.root, scratch, files) for root in example.roots]
        before = _verdicts(example, tracers, roots, expected)
        if not _passes(before["eager"]):
            raise UsageError(f"{example.name} cannot be checked: unpatched and in eager mode, it {before['eager']}")
        if not files:
            return Results(example.name, before, before)
        _apply(files, scratch)
        return Results(example.name, before, _verdicts(example, tracers, roots, expected))


def _passes(verdict: str) -> bool:
    return verdict.startswith("ok")


def _verdicts(example: Reproduction, tracers: list[str], roots: list[Path], expected: str) -> dict[str, str]:
    from rewriter.delivery.patch.probe import probe

    try:
        return run_in_repository(functools.partial(probe, example.code, tracers, expected), roots)
    except ProcessError as error:
        return dict.fromkeys(["eager", *tracers], f"fails: it {error}")


def _copied(root: Path, top: Path, scratch: Path, files: Contents) -> Path:
    """Copy what is imported from `root`, and return the copy. Large files, such as weights, are linked."""
    if not root.is_relative_to(top):
        return root

    def ignored(folder: str, names: list[str]) -> list[str]:
        if os.path.basename(folder) in _INSTALLED:  # The other packages there are found as they always are.
            return [name for name in names if name not in {path.partition("/")[0] for path in files}]
        unwanted = [name for name in names if name.startswith(".") or name in _NOT_COPIED]
        return unwanted + [name for name in names if os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))]

    def copy(source: str, target: str) -> None:
        if os.path.isfile(source) and not os.path.lexists(target):
            is_large = os.path.getsize(source) > _LARGE and not source.endswith(".py")
            (os.symlink if is_large else shutil.copyfile)(source, target)

    target = scratch / root.relative_to(top)
    shutil.copytree(root, target, symlinks=True, ignore=ignored, copy_function=copy, dirs_exist_ok=True)
    return target


def _apply(files: Contents, scratch: Path) -> None:
    if shutil.which("git") is None:
        raise UsageError("--check needs git")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment["GIT_CEILING_DIRECTORIES"] = str(scratch.parent)
    command = ["git", "apply", "--whitespace=nowarn"]
    done = subprocess.run(command, input=git_diff(files), cwd=scratch, env=environment, capture_output=True)
    if done.returncode:
        raise RewriterError(f"git does not take the patch: {done.stderr.decode(errors='replace')}")
