"""`rewriter scan PATH...`."""

from __future__ import annotations

import argparse
import collections
import functools
import sys
from typing import TYPE_CHECKING

from rewriter.cli.selection import add_selection
from rewriter.errors import UsageError
from rewriter.reporting import counted

if TYPE_CHECKING:
    from rewriter.delivery.scan.run import Scan

HELP = "list what blocks tracing, and whether it can be fixed, without running anything"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a Python file, or a folder of them")
    add("--format", choices=("full", "concise", "json", "github", "sarif"), default="full", help="(default: full)")
    add("--statistics", action="store_true", help="count the blockers by rule, and list none")
    add("--follow-imports", action="store_true", help="also list the blockers in helpers outside PATH")
    add("--everything", action="store_true", help="in a file with no model, take every function as reached")
    add("--exclude", action="append", metavar="GLOB", help="leave out these files or folders")
    add("--jobs", type=int, metavar="N", help="the number of processes (default: one for each core)")
    add("--no-cache", action="store_true", help="neither read nor write the cache")
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    from rewriter.cli.settings import settings_for
    from rewriter.delivery.scan import exchange, terminal
    from rewriter.delivery.scan.run import scan
    from rewriter.engine.options import Options

    if args.jobs is not None and args.jobs < 1:
        raise UsageError("--jobs must be at least 1")
    if args.statistics and args.format not in ("full", "concise"):
        raise UsageError(f"--statistics has no {args.format} form")
    settings = settings_for(args)
    options = Options.checked(**settings.selection, tidy=False)
    result = scan(
        args.paths,
        options,
        exclude=settings.exclude,
        everything=args.everything,
        jobs=args.jobs,
        use_cache=not args.no_cache,
    )
    diagnostics = result.diagnostics + (result.elsewhere if args.follow_imports else [])
    formats = {"full": terminal.full, "concise": terminal.concise}
    formats |= {"json": exchange.as_json, "github": exchange.as_github}
    formats["sarif"] = functools.partial(exchange.as_sarif, errors=result.errors)
    text = (terminal.statistics if args.statistics else formats[args.format])(diagnostics)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    for line in _notices(result, args.follow_imports):
        print(line, file=sys.stderr)
    if diagnostics or not result.errors:
        print(terminal.summary(diagnostics, result.files), file=sys.stderr)
    if result.errors:
        return 2
    return 1 if any(diagnostic.blocks for diagnostic in diagnostics) else 0


def _notices(result: Scan, follows_imports: bool) -> list[str]:
    from rewriter.delivery.scan.terminal import shown_path

    lines = [f"rewriter: {' '.join(error.splitlines())}" for error in result.errors]
    if result.unreached:
        which = result.unreached[0] if len(result.unreached) == 1 else counted(len(result.unreached), "file")
        lines.append(f"No model was found in or for {which}: --everything scans all functions of such a file.")
    if result.elsewhere and not follows_imports:
        files = collections.Counter(diagnostic.path for diagnostic in result.elsewhere)
        where = shown_path(next(iter(files))) if len(files) == 1 else counted(len(files), "other file")
        lines.append(
            f"The models may also reach {counted(files.total(), 'blocker')} in {where}: see --follow-imports."
        )
    return lines
