"""The options and the main loop that the benchmarks with pinned rows share."""

from __future__ import annotations

import argparse
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import processes, rows
from harness.rows import Row

ROOT = Path(__file__).parents[2]


def parser_for(description: str | None, names: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("names", nargs="*", help=names)
    add("--jobs", type=_positive, default=2)
    add("--timeout", type=_positive, default=420, help="CPU seconds for one row (default: 420)")
    add("--resume", action="store_true", help="keep the rows of the last run, and measure the rest")
    add("--pin", action="store_true", help="pin the rows of this run, even those that got worse")
    add("--pinned", type=Path, default=rows.PINNED, help="the folder of the pinned rows")
    add("--results", type=Path, default=ROOT / "generated/benchmarks", help="the folder for the rows of this run")
    return parser


def run(
    table: str, names: Sequence[str], measure: Callable[[str], Row], columns: Sequence[str], args: argparse.Namespace
) -> int:
    """Measures the rows, and returns 1 if one is worse than it is pinned in `table`."""
    results, pins = args.results / f"{table}.tsv", args.pinned / f"{table}.tsv"
    earlier = rows.read(results) if args.resume else {}
    found = {name: row for name, row in earlier.items() if row.keys() >= set(columns)}
    waiting = [name for name in names if name not in found]
    for name, row in processes.measured(waiting, measure, columns, args.jobs, args.timeout):
        found[name] = row
        rows.write(results, found)
        print(f"{name}: {'; '.join(f'{column} {row[column]}' for column in columns)}", flush=True)
    found, pinned = {name: found[name] for name in names}, rows.read(pins)
    worse = list(rows.worsened(found, pinned))
    print(*worse, rows.totals(found, columns), sep="\n")
    print(f"{len(worse)} worse than pinned; {len(found.keys() - pinned.keys())} of {len(found)} rows are not pinned")
    if args.pin:
        rows.write(pins, pinned | _as_pins(found, pinned))
    return 1 if worse else 0


def pin_ratio(release: str, model: str, measure: str, ratio: float) -> None:
    """Write one row of `speed.tsv`."""
    path, row = rows.PINNED / "speed.tsv", {"ratio": f"{ratio:.2f}", rows.SOURCE: _source()}
    rows.write(path, rows.read(path) | {f"{release} {model}: {measure}": row})


def _source() -> str:
    """Name the last commit that changed the product, which is what a row measures."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", "rewriter", "transforms", "templates"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    return f"measured at {git('log', '-1', '--format=%h')}{'-dirty' if git('status', '--porcelain') else ''}"


def _as_pins(found: dict[str, Row], pinned: dict[str, Row]) -> dict[str, Row]:
    """A row that was measured in part keeps its other cells, and names both sources."""
    source, pins = _source(), {}
    for name, row in found.items():
        kept = {column: cell for column, cell in pinned.get(name, {}).items() if column not in row}
        earlier = kept.pop(rows.SOURCE, "")
        label = " ".join(sorted(row))
        sources = [part for part in earlier.split("; ") if kept and not part.startswith(f"{label} ")]
        pins[name] = kept | {column: rows.word(verdict) for column, verdict in row.items()}
        pins[name][rows.SOURCE] = "; ".join([*sources, f"{label} {source}"])
    return pins


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
