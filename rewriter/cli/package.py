"""`rewriter package MODEL -o DIR`: the rewritten model, for people who do not have the rewriter."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rewriter.cli.selection import add_selection, selection
from rewriter.errors import UsageError
from rewriter.models import ModelSpec, add_model_arguments
from rewriter.tracers import CHECKED_BY_DEFAULT

HELP = "write a rewritten model as a folder for the Hub or a package for pip, and check it"
_TRACERS = ("compile", "export", "saved", "aoti", "onnx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, metavar="DIR", help="the folder to write (default: one under generated/)")
    add("--format", choices=("hub", "pip"), default="hub", help="a model folder (default), or the code alone for pip")
    add("--no-weights", action="store_true", help="leave the weights out of the model folder")
    add = parser.add_argument_group("checking the package").add_argument
    add("--targets", metavar="NAMES", help=f"among {', '.join(_TRACERS)}; or none (default: compile,export)")
    add("--inputs", metavar="FILE", help="a safetensors file of keyword arguments (default: made-up inputs)")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for the whole check (default: 1800)")
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    from rewriter.delivery.package.folder import earlier_files
    from rewriter.delivery.package.request import Request
    from rewriter.engine.options import Options

    if not 0 < args.timeout < 1e6:
        raise UsageError("--timeout takes a number of seconds between 0 and a million")
    if args.target == "fx":
        raise UsageError("a package cannot serve torch.fx, which needs example inputs: use rewriter.rewrite")
    spec, options = ModelSpec.from_arguments(args), Options.checked(**selection(args))
    request = Request(spec, options, args.format, not args.no_weights, _targets(args), args.inputs, args.timeout)
    destination = args.output or Path("generated", f"{request.name}_pip" if args.format == "pip" else request.name)
    earlier_files(destination)  # Refuses an unfit folder before the slow part.

    from rewriter.delivery.package.build import build_package

    package = build_package(request, destination, lambda text: print(text, file=sys.stderr, flush=True))
    print(f"wrote {destination}: {package.report.summary}")
    for result in package.results:
        print(f"  {result.name}: {'ok' if result.passed else 'FAILED'} ({result.detail})")
    for refusal in package.report.refusals:
        print(f"  {refusal}")
    print(f"\n{package.usage}", end="")
    # A refusal in code that the tracers got past, or that only others mind, is no failure.
    is_blocked = not request.targets and bool(package.report.refusals)
    return int(is_blocked or not all(result.passed for result in package.results))


def _targets(args: argparse.Namespace) -> tuple[str, ...]:
    if args.targets is None:
        return tuple(name for name in CHECKED_BY_DEFAULT if args.target in (None, name))
    names = tuple(dict.fromkeys(name.strip() for name in args.targets.split(",")))
    if names != ("none",) and not set(names) <= set(_TRACERS):
        raise UsageError(f"--targets takes none, or some of {', '.join(_TRACERS)}, not {args.targets!r}")
    return () if names == ("none",) else names
