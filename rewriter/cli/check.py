"""`rewriter check MODEL`: the original against the rewritten model, tracer by tracer."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import warnings
from pathlib import Path

from rewriter.cli.selection import add_selection, selection
from rewriter.errors import RewriteWarning, UsageError
from rewriter.models import ModelSpec, add_model_arguments, load_model
from rewriter.tracers import CHECKED_BY_DEFAULT

HELP = "rewrite a model, and compare it with the original in eager mode and under each tracer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("what to check").add_argument
    add(
        "--targets",
        type=_names,
        metavar="NAMES",
        help="compile, export, export.strict, saved, aoti, onnx, fx, jax, jax.export, generate, all or none "
        "(default: that of --target, or compile,export)",
    )
    add("--backend", default="eager", help="the backend of torch.compile, such as inductor (default: eager)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for one model under one tracer (default: 600)")
    add("--thorough", action="store_true", help="run the whole plan on a large model too")
    add("--allow-rounding", action="store_true", help="accept other rounding in half precision")
    add("--keep-going", action="store_true", help="do not stop at the first mismatch")
    add("--require-coverage", action="store_true", help="fail if an edit stays unverified")
    add_selection(parser)
    add = parser.add_argument_group("inputs (the checker makes its own if there are none)").add_argument
    add("--inputs", metavar="FILE", help="a safetensors file of keyword arguments, or the saved calls of a mismatch")
    add("--text", action="append", default=[], help="a text for the model's processor (repeatable)")
    add("--image", action="append", default=[], metavar="FILE", help="an image for the processor (repeatable)")
    add("--audio", action="append", default=[], metavar="FILE", help="a WAV file for the processor (repeatable)")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=Path, metavar="FILE", help="also write the report as one web page")
    add("--save-to", type=Path, metavar="DIR", help="where the calls that reproduce a mismatch go")


def run(args: argparse.Namespace) -> int:
    spec = ModelSpec.from_arguments(args)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise UsageError(f"cannot write {args.html}: it is a folder, or its folder does not exist")
    if args.save_to and args.save_to.exists() and not args.save_to.is_dir():
        raise UsageError(f"--save-to {args.save_to} is not a folder")

    import rewriter
    from rewriter.checker.call_files import load_calls
    from rewriter.checker.processed import processed_call
    from rewriter.checker.settings import validate
    from rewriter.checker.tracing.tracers import TARGETS
    from rewriter.models.cloning import clone

    named = args.targets or ([args.target] if args.target else list(CHECKED_BY_DEFAULT))
    targets = {("all",): list(TARGETS), ("none",): []}.get(tuple(named), named)
    validate(targets, args.backend, args.timeout)
    calls = load_calls(args.inputs) if args.inputs else []
    _progress(f"loading {spec.name}")
    original = load_model(spec)
    if args.text or args.image or args.audio:
        calls.append(processed_call(original, spec, args.text, args.image, args.audio))
    _progress("rewriting")
    with warnings.catch_warnings(action="ignore", category=RewriteWarning):  # the report lists each refusal
        rewritten = rewriter.rewrite(clone(original, share_weights=True), **selection(args))
    report = rewriter.check(
        original,
        rewritten,
        calls or None,
        targets=targets,
        backend=args.backend,
        timeout=args.timeout,
        thorough=args.thorough,
        allow_rounding=args.allow_rounding,
        keep_going=args.keep_going,
        save_to=args.save_to,
        progress=lambda part: _progress(f"checking {part}"),
    )
    report = dataclasses.replace(report, model=f"{spec.name}, {report.model}")
    if sys.stderr.isatty():
        _progress("")
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    if args.html:
        try:
            args.html.write_text(report.to_html(), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {args.html}: {error.strerror}") from error
    return 0 if report.ok and not (args.require_coverage and report.unverified) else 1


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _progress(text: str) -> None:
    """Show progress on one line that is overwritten on a terminal, and as a log elsewhere."""
    print(f"\r\x1b[K{text}" if sys.stderr.isatty() else f"{text}\n", end="", file=sys.stderr, flush=True)
