"""`rewriter rewrite FILE -o OUT`."""

from __future__ import annotations

import argparse
import collections
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.cli.selection import add_selection, selection
from rewriter.delivery.imports import with_absolute_imports
from rewriter.errors import UsageError

if TYPE_CHECKING:
    from rewriter.engine.options import Options
    from rewriter.findings import Finding

HELP = "write the trace-friendly form of a file, without running it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a Python file, or - for standard input")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output", metavar="OUT", help="the file to write (default: standard output)")
    where.add_argument("--in-place", action="store_true", help="replace each FILE")
    parser.add_argument(
        "--line-length", type=int, default=119, metavar="N", help="for the changed lines (default: 119)"
    )
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    from rewriter.engine.options import Options

    if len(args.files) > 1 and not args.in_place:
        raise UsageError("several files need --in-place")
    if args.in_place and "-" in args.files:
        raise UsageError("standard input cannot be rewritten in place")
    options, status = Options.checked(**selection(args), line_length=args.line_length), 0
    for path in args.files:
        try:
            status = max(status, _rewrite(path, path if args.in_place else args.output, options))
        except UsageError as error:
            print(f"rewriter: {error}", file=sys.stderr)
            status = 2
    return status


def _rewrite(path: str, output: str | None, options: Options) -> int:
    from rewriter.delivery import files
    from rewriter.sources.files import decode_source, plain_newlines, read_source, with_newlines_of, write_atomically
    from rewriter.sources.library import package_root
    from rewriter.sources.module import SourceModule

    source = decode_source(sys.stdin.buffer.read(), "<stdin>") if path == "-" else read_source(path)
    place = ("<stdin>", "") if path == "-" else (path, package_root(path)[1])
    module = SourceModule(plain_newlines(source.text), *place)
    text, findings = files.rewrite_module(module, options)
    if output not in (None, "-", path):
        text = text if text == module.text else files.with_notice(text)
        if Path(os.path.realpath(output or "")).parent != Path(os.path.realpath(path)).parent:
            text = with_absolute_imports(module, text)
    data = source.encode(source.text if text == module.text else with_newlines_of(source.text, text))
    if output is None or output == "-":
        sys.stdout.buffer.write(data)
    elif output != path or text != module.text:
        write_atomically(output, data)
    return _summarise(module.path, findings)


def _summarise(path: str, findings: tuple[Finding, ...]) -> int:
    from rewriter.reporting import Report

    own = Report(tuple(finding for finding in findings if finding.path == path))
    for finding in own.refusals:
        print(finding, file=sys.stderr)
    elsewhere = collections.defaultdict(list)
    for finding in findings:
        if finding.path != path:
            elsewhere[finding.path].append(finding)
    for group in elsewhere.values():
        first = next((finding for finding in group if "rewriter rewrite" in finding.advice), group[0])
        more = f" ({len(group) - 1} more in that file)" if len(group) > 1 else ""
        print(
            f"{first.place}: [{first.rule}] in {first.function}: {first.reason} {first.advice}{more}", file=sys.stderr
        )
    print(f"{path}: {own.summary}", file=sys.stderr)
    return 1 if own.refusals else 0
