"""`make zoo`: run the checker over every architecture of the installed transformers, and write docs/models.md.

Each result is appended to a file as it comes, so an interrupted run goes on where it stopped.
"""

from __future__ import annotations

import argparse
import collections
import json
import multiprocessing
import multiprocessing.connection
import os
import platform
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"  # tiny models have random weights

import torch
import transformers

import rewriter
from rewriter.checker.settings import validate
from rewriter.errors import UsageError
from rewriter.loading import catalog, tiny
from rewriter.loading.cloning import clone
from rewriter.loading.failures import MissingPackageError, one_line
from rewriter.loading.inputs import infer_inputs

FORMAT_VERSION = 1
ROOT = Path(__file__).parents[1]
Row = dict[str, Any]


def measure(name: str, args: argparse.Namespace) -> Row:
    try:
        original = tiny.build_model_type(name)
    except UsageError as error:
        return {"built": "needs a package" if isinstance(error, MissingPackageError) else "no", "why": str(error)}
    inputs = infer_inputs(original)
    row: Row = {"built": "text alone" if inputs.left_out else "yes", "class": type(original).__name__}
    if args.mode == "build":
        return row
    try:
        other = clone(original) if args.mode == "copy" else rewriter.rewrite(clone(original))
        report = rewriter.check(original, other, targets=args.targets, timeout=args.timeout / 2, save_to=args.work)
    except Exception as error:  # a fault of the product, which the page must show
        return {**row, "eager": "error", "why": one_line(error)}
    row["eager"] = "differs" if report.mismatches else report.comparisons[0].status
    row["calls"] = sum(comparison.calls for comparison in report.comparisons)
    row["edits"] = [len(report.sites) - len(report.unverified), len(report.sites)]
    row["tracers"] = {r.tracer: [r.original.status, r.rewritten.status] for r in report.tracers}
    causes = [f"{m.comparison}, {m.call}: {m.message}" for m in report.mismatches]
    for r in report.tracers:
        if r.rewritten.failed:
            causes.append(f"{r.tracer}: {Path(r.rewritten.place.partition(': ')[0]).name} {r.rewritten.detail}")
    return {**row, "why": "; ".join(causes)}


def _child(name: str, args: argparse.Namespace, pipe: Any) -> None:
    os.setpgid(0, 0)  # so that the tracers' processes end with it
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    pipe.send(measure(name, args))


def measure_all(names: Sequence[str], args: argparse.Namespace) -> Iterator[Row]:
    """Each model has a process of its own, so that a crash or a hang costs one row."""
    context = multiprocessing.get_context("fork")
    waiting = collections.deque(names)
    running: dict[Any, tuple[str, Any, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < args.jobs:
                name, (reader, writer) = waiting.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(name, args, writer))
                process.start()
                writer.close()
                running[reader] = (name, process, time.monotonic())
            ready = multiprocessing.connection.wait(list(running), timeout=1)
            for reader, (name, process, started) in list(running.items()):
                seconds = time.monotonic() - started
                if reader in ready or seconds > args.timeout:
                    try:
                        row = reader.recv() if reader in ready else {"built": "unknown", "why": "timed out"}
                    except EOFError:
                        row = {"built": "unknown", "why": "crashed"}
                    del running[reader]
                    _end(process)
                    yield {"format_version": FORMAT_VERSION, "name": name, "seconds": round(seconds, 1), **row}
    finally:
        for _, process, _ in running.values():
            _end(process)


def _end(process: Any) -> None:
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()
    process.join()


def read_rows(path: Path) -> dict[str, Row]:
    rows = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:  # the run was stopped in the middle of this line
            continue
        if row.get("format_version") == FORMAT_VERSION:
            rows[row["name"]] = row
    return rows


def summary(rows: Sequence[Row], targets: Sequence[str]) -> list[str]:
    possible = [row for row in rows if row["built"] != "needs a package"]
    built = [row for row in possible if row["built"] in ("yes", "text alone")]
    checked = [row for row in built if "eager" in row]
    lines = [
        f"The tiny-model builder makes {_share(len(built), len(possible))} of the model types that were tried and "
        f"need no extra package. {sum(row['built'] == 'text alone' for row in built)} of those offer images or sound "
        "and get text alone."
    ]
    if checked:
        equal = sum(row["eager"] == "equal" for row in checked)
        lines += ["", f"In eager mode {_share(equal, len(checked))} are equal to the original."]
    if checked and targets:
        lines += ["", "| Tracer | Passes before | Passes after |", "|---|---|---|"]
        for target in targets:
            cells = [row.get("tracers", {}).get(target, ["fails", "fails"]) for row in checked]
            cells = [pair for pair in cells if "not run" not in pair]
            counts = [sum(pair[side] in ("ok", "pinned") for pair in cells) for side in (0, 1)]
            lines.append(f"| {target} | {_share(counts[0], len(cells))} | {_share(counts[1], len(cells))} |")
    return lines


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / max(total, 1):.1%})"


def page(rows: Sequence[Row], targets: Sequence[str]) -> str:
    def text(value: str) -> str:
        return "`" + " ".join(value.replace("|", "/").replace("`", "'").split())[:200] + "`" if value else ""

    lines = [
        "# Models",
        "",
        f"`make zoo` writes this page. It has {len(rows)} of the {len(catalog.model_types())} model types of "
        f"transformers {transformers.__version__}, run with torch {torch.__version__} on a CPU "
        f"({platform.machine()}). Each is built tiny, with random weights, then rewritten and put through "
        "[the checker](checker.md), which also explains the results.",
        "",
        *summary(rows, targets),
        "",
        "## Checked",
        "",
        "A cell reads before → after. Edits are verified / made.",
        "",
        "| " + " | ".join(["Model type", "Eager", *targets, "Edits", "What remains"]) + " |",
        "|---" * (4 + len(targets)) + "|",
    ]
    for row in rows:
        if "eager" in row:
            name = row["name"] + (" (text alone)" if row["built"] == "text alone" else "")
            cells = [" → ".join(row.get("tracers", {}).get(target, ())) for target in targets]
            edits = " / ".join(map(str, row.get("edits", ())))
            lines.append("| " + " | ".join([name, row["eager"], *cells, edits, text(row["why"])]) + " |")
    if unchecked := [row for row in rows if "eager" not in row]:
        lines += ["", "## Not checked", "", "| Model type | Why |", "|---|---|"]
        lines += [f"| {row['name']} | {text(row['why'])} |" for row in unchecked]
    return "\n".join(lines) + "\n"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types (default: all)")
    parser.add_argument(
        "--mode",
        choices=("rewrite", "copy", "build"),
        default="rewrite",
        help="copy checks each model against a copy of itself; build only builds. Neither writes the page",
    )
    parser.add_argument("--targets", type=lambda text: text.split(","), default=["compile", "export", "jax"])
    parser.add_argument("--again", action="store_true", help="measure models that already have a result")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one model")
    parser.add_argument("--work", type=Path, default=ROOT / "generated" / "zoo", help="the folder for results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "models.md")
    args = parser.parse_args()
    args.targets = args.targets if args.mode == "rewrite" else []
    if unknown := [name for name in args.names if name not in catalog.model_types()]:
        parser.error(f"unknown model type {unknown[0]!r}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        validate(args.targets, "eager", args.timeout)
    except UsageError as error:
        parser.error(str(error))
    return args


def _warm_up(targets: Sequence[str]) -> None:
    """Pay for the imports once, before forking."""
    tiny.build_model_type("llama")
    if targets:
        layer, x = torch.nn.Linear(2, 2), torch.ones(2)
        torch.compile(layer, backend="eager")(x)
        torch.export.export(layer, (x,))


def main() -> int:
    args = _arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    path = args.work / f"{'-'.join([transformers.__version__, args.mode, *args.targets])}.jsonl"
    rows = read_rows(path)
    wanted = args.names or list(catalog.model_types())
    if todo := [name for name in wanted if args.again or name not in rows]:
        _warm_up(args.targets)
    with path.open("a") as file:
        for number, row in enumerate(measure_all(todo, args), 1):
            rows[row["name"]] = row
            print("\n" + json.dumps(row), end="", file=file, flush=True)
            result = row.get("why") or row.get("eager") or row["built"]
            print(f"[{number}/{len(todo)}] {row['name']} ({row['seconds']} s): {result[:200]}", file=sys.stderr)
    print("\n".join(summary([rows[name] for name in wanted], args.targets)))
    if args.mode == "rewrite":
        args.page.write_text(page([row for _, row in sorted(rows.items())], args.targets))
    return 1 if any(rows[name].get("eager") in ("differs", "error") for name in wanted) else 0


if __name__ == "__main__":
    sys.exit(main())
