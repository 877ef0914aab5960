"""The `[tool.rewriter]` table of `pyproject.toml`, which `scan` and `diff` read."""

from __future__ import annotations

import argparse
import dataclasses
import glob
import os
from pathlib import Path
from typing import Any

from rewriter.cli.selection import selection
from rewriter.errors import UsageError
from rewriter.sources.files import read_toml

_TYPES = {
    "target": str,
    "only": list,
    "skip": list,
    "unsafe": bool,
    "plain": bool,
    "state": str,
    "exclude": list,
    "line-length": int,
}
_WORDS = {str: "a string", list: "a list of strings", bool: "true or false", int: "a positive number"}


@dataclasses.dataclass(frozen=True)
class Settings:
    selection: dict[str, Any]
    """The keywords for `Options.checked`."""
    exclude: list[str]
    """Absolute globs."""
    line_length: int | None


def settings_for(args: argparse.Namespace) -> Settings:
    """Read the nearest table at or above the first path. The command line wins, and adds to `skip` and `exclude`."""
    folder, table = _nearest_table(Path(os.path.abspath(args.paths[0])))
    given = selection(args)
    chosen = {
        "target": given["target"] or table.get("target"),
        "only": table.get("only") if given["only"] is None else given["only"],
        "skip": ",".join([*table.get("skip", ()), given["skip"] or ""]),
        "unsafe": given["unsafe"] or table.get("unsafe", False),
        "plain": given["plain"] or table.get("plain", False),
        "state": args.state or table.get("state", "keep"),
    }
    globs = [_anchored(folder, pattern) for pattern in table.get("exclude", ())]
    globs += [_anchored(Path.cwd(), pattern) for pattern in args.exclude or ()]
    return Settings(chosen, [pattern for pair in globs for pattern in pair], table.get("line-length"))


def _nearest_table(start: Path) -> tuple[Path, dict[str, Any]]:
    for file in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        tools = read_toml(file).get("tool") if os.path.isfile(file) else None
        if isinstance(tools, dict) and "rewriter" in tools:
            return file.parent, _checked(tools["rewriter"], file)
    return start, {}


def _checked(table: Any, file: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.rewriter must be a table")
    for key, value in table.items():
        if key not in _TYPES:
            raise UsageError(f"{file}: unknown setting {key!r} in [tool.rewriter]: choose from {', '.join(_TYPES)}")
        has_other_items = type(value) is list and any(type(item) is not str for item in value)
        if type(value) is not _TYPES[key] or has_other_items or (type(value) is int and value < 1):
            raise UsageError(f"{file}: tool.rewriter.{key} must be {_WORDS[_TYPES[key]]}")
    return table


def _anchored(folder: Path, pattern: str) -> list[str]:
    """Return absolute globs for a pattern. One with no slash inside matches at any depth, as in `.gitignore`."""
    depths = [""] if "/" in pattern.rstrip("/") else ["", "*"]
    return [os.path.normpath(os.path.join(glob.escape(str(folder)), depth, pattern)) for depth in depths]
