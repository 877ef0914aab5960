"""Applies `rewriter diff --plain` to a copy of transformers, traces that copy, and compares with the pinned rows.

The patch is for the model's own files and for the file in which stock fails. It is mergeable if the model then traces
without the rewriter, and the patch adds at most 60 lines and names nothing private in torch.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import command, processes, rows, tiny
from harness.judge import PRIVATE, Judge, mismatch

PACKAGE = Path(tiny.transformers.__file__).parent
MOST_ADDED = 60


def judge_patched(name: str, target: str, stock: Path) -> str:
    """Runs in the patched tree. The builder's seed gives the same weights as in the stock one."""
    sys.modules["rewriter"] = None
    judge = Judge(*tiny.build(name))
    for got, wanted in zip(judge.original(judge.calls), torch.load(stock), strict=True):
        if fault := mismatch(got, wanted, 1e-5):
            return f"WRONG in eager mode: {fault}"
    return judge.verdicts([target])[target]


def files_to_patch(model: Any, failure: str) -> list[str]:
    files = {Path(sys.modules[type(module).__module__].__file__) for module in model.modules()}
    files = {path for path in files if path.is_relative_to(PACKAGE / "models")}
    files |= {path for found in re.findall(r"(\w+\.py):\d", failure) for path in PACKAGE.rglob(found)}
    return sorted(str("src" / path.relative_to(PACKAGE.parent)) for path in files)


def added_lines(patch: str, paths: list[str]) -> list[str]:
    """Copies in other models and in modular files repeat the same lines, so they are left out."""
    added, counts = [], False
    for line in patch.splitlines():
        if line.startswith("+++ b/"):
            path = line.removeprefix("+++ b/").strip()
            counts = path in paths or "/models/" not in path
        elif counts and line.startswith("+") and line[1:].strip():
            added.append(line[1:])
    return added


def measure(target: str, folder: Path, name: str) -> rows.Row:
    judge = Judge(*tiny.build(name))
    paths = files_to_patch(judge.model, judge.verdicts([target])[target])
    with tempfile.TemporaryDirectory() as scratch:
        run = functools.partial(subprocess.run, cwd=scratch, capture_output=True, text=True)
        tree, stock = Path(scratch, "src"), Path(scratch, "stock.pt")
        shutil.copytree(PACKAGE, tree / "transformers", ignore=shutil.ignore_patterns("__pycache__"))
        torch.save(judge.original(judge.calls), stock)
        run(["git", "init", "-q"], check=True)
        patch = run([sys.executable, "-m", "rewriter", "diff", "--plain", "--wide", "--target", target, *paths]).stdout
        (folder / f"{name}.patch").write_text(patch)
        if run(["git", "apply", "--allow-empty"], input=patch).returncode:
            return dict.fromkeys([target, "mergeable"], "fail the patch does not apply")
        path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
        inside = [sys.executable, os.path.abspath(__file__), name, "--target", target, "--inside", str(stock)]
        said = run(inside, env=os.environ | {"PYTHONPATH": path}).stdout.strip().splitlines()
    verdict, lines = said[-1] if said else "fail crashed", added_lines(patch, paths)
    private = sum(bool(PRIVATE.search(line)) for line in lines)
    is_mergeable = verdict == "ok" and len(lines) <= MOST_ADDED and not private
    return {
        target: verdict,
        "mergeable": f"{'ok' if is_mergeable else 'fail'} ({len(lines)} lines, {private} private)",
    }


def main() -> int:
    parser = command.parser_for(__doc__, "model types (default: all on which stock fails)")
    parser.add_argument("--target", default="export", choices=("compile", "export", "onnx"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.inside:
        print(judge_patched(args.names[0], args.target, args.inside))
        return 0
    version, column = tiny.transformers.__version__, "compile" if args.target == "compile" else "export"
    stock = rows.read(args.pinned / f"stock-{version}.tsv")
    names = args.names or [name for name, row in stock.items() if row[column] in ("fail", "WRONG")]
    if not names:
        parser.error(f"name some models, or first run `zoo.py --stock --pin` on transformers {version}")
    table = f"patches-{args.target}-{version}"
    (args.results / table).mkdir(parents=True, exist_ok=True)
    processes.warm_up()
    one = functools.partial(measure, args.target, args.results / table)
    return command.run(table, names, one, [args.target, "mergeable"], args)


if __name__ == "__main__":
    sys.exit(main())
