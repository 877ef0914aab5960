"""Tables of verdicts: the pinned ones under `benchmarks/pinned`, and how a new row compares with them."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

Row = dict[str, str]
"""The verdict of each column. Its first word is a key of `RANKS`, and the rest is the reason."""

PINNED = Path(__file__).parents[1] / "pinned"
UNBUILT = "unbuilt"
RANKS = {"ok": 3, "n/a": 2, "fail": 1, UNBUILT: 1, "WRONG": 0}
SOURCE = "source"
"""The column that says where a pinned row comes from."""


def word(verdict: str) -> str:
    return verdict.partition(" ")[0]


def read(path: Path) -> dict[str, Row]:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {row["name"]: {key: cell for key, cell in row.items() if cell and key != "name"} for row in rows}


def write(path: Path, rows: dict[str, Row]) -> None:
    columns = sorted({column for row in rows.values() for column in row}, key=lambda key: (key == SOURCE, key))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["name", *columns], delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows({"name": name, **row} for name, row in sorted(rows.items()))


def worsened(rows: dict[str, Row], pinned: dict[str, Row]) -> Iterator[str]:
    """Describes each cell that ranks below its pinned one. Where none is pinned, only other numbers do."""
    for name, row in sorted(rows.items()):
        for column, verdict in row.items():
            before = pinned.get(name, {}).get(column)
            if RANKS[word(verdict)] < RANKS[before or "fail"]:
                yield f"{name}, {column}: was {before or 'not pinned'}, is {verdict}"


def totals(rows: dict[str, Row], columns: Sequence[str]) -> str:
    counts = []
    for column in columns:
        words = [word(row[column]) for row in rows.values()]
        counts.append(f"{column} {words.count('ok')} of {len(words) - words.count('n/a')}")
    wrong = sum("WRONG" in map(word, row.values()) for row in rows.values())
    return f"{', '.join(counts)}; wrong {wrong}"
