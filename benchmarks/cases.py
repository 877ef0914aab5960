"""Traces the small models of `tests/cases/fixable` after a rewrite, and compares with the pinned rows.

With `--files TARGET` it traces the file that `rewriter rewrite` writes. That file is plain if it traces, imports
nothing of the rewriter, names nothing private in torch, and is at most 40 lines longer.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from harness import command, processes
from harness.judge import PRIVATE, Judge, rewritten, tracer_names
from harness.rows import Row

import rewriter

MOST_ADDED = 40


def load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def built(case: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    return case.build()


def judge_of(path: Path) -> Judge:
    case = load(path)
    model, calls = built(case), case.calls()
    bad_calls = case.bad_calls() if hasattr(case, "bad_calls") else ()
    return Judge(model, calls, dynamic=getattr(case, "DYNAMIC_SHAPES", False), bad_calls=bad_calls)


def at_load_time(folder: Path, tracers: Sequence[str], name: str) -> Row:
    judge = judge_of(folder / f"{name}.py")
    judge.changed = rewritten(judge.model, judge.calls[0])
    return judge.verdicts(tracers)


def as_file(folder: Path, target: str, name: str) -> Row:
    path = folder / f"{name}.py"
    judge, before = judge_of(path), path.read_text()
    after = rewriter.rewrite_source(before, path=str(path), target=target).text
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, f"written_{name}.py")
        written.write_text(after)
        model = built(load(written))
        judge.changed = lambda tracer: copy.deepcopy(model)
        row = judge.verdicts(["eager", target])
    added = after.count("\n") - before.count("\n")
    if private := PRIVATE.search(after):
        return row | {"plain": f"fail it has `{private.group()}`"}
    return row | {"plain": "ok" if row[target] == "ok" and added <= MOST_ADDED else f"fail {added} added lines"}


def main() -> int:
    parser = command.parser_for(__doc__, "cases (default: all)")
    parser.add_argument("--folder", type=Path, default=command.ROOT / "tests/cases/fixable")
    parser.add_argument("--tracers", type=tracer_names, default="eager,compile,onegraph,backward,export,onnx,jax")
    parser.add_argument("--files", choices=("compile", "export", "onnx"), metavar="TARGET")
    args = parser.parse_intermixed_args()
    known = sorted(path.stem for path in args.folder.glob("*.py"))
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown case {unknown[0]!r}")
    processes.warm_up()
    if args.files:
        measure = functools.partial(as_file, args.folder, args.files)
        return command.run(f"files-{args.files}", args.names or known, measure, ["eager", args.files, "plain"], args)
    measure = functools.partial(at_load_time, args.folder, args.tracers)
    return command.run("cases", args.names or known, measure, args.tracers, args)


if __name__ == "__main__":
    sys.exit(main())
