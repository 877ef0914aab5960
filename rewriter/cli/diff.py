"""`rewriter diff PATH...`."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from rewriter.cli.selection import add_selection
from rewriter.errors import UsageError
from rewriter.reporting import Report

if TYPE_CHECKING:
    from rewriter.delivery.patch.build import Patch
    from rewriter.delivery.patch.reproduction import Reproduction
    from rewriter.engine.options import Options

HELP = "print a patch, for `git apply`, that fixes the blockers in a repository's own code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a Python file, or a folder of them")
    add("-o", "--output", metavar="FILE", help="where the patch goes (default: standard output)")
    add("--all", action="store_true", help="also make the edits that only tidy, or take a parameter for a tensor")
    add("--wide", action="store_true", help="also fix code that many other models share, in all of them")
    add("--exclude", action="append", metavar="GLOB", help="leave out these files or folders")
    add("--line-length", type=int, metavar="N", help="(default: that of the repository's ruff or black, else 119)")
    add_selection(parser)
    add = parser.add_argument_group("for a pull request").add_argument
    add("--check", action="store_true", help="run a model before and after the patch, in a scratch copy")
    add("--pr-body", metavar="FILE", help="write a description; with --check it holds the measured results")
    add("--with-test", action="store_true", help="add a regression test to the patch; implies --check")
    add("--model", metavar="MODEL", help="a model type, or FILE.py:NAME of a class or function (default: from PATH)")
    add("--config", action="append", default=[], metavar="KEY=VALUE", help="set a field of the model's configuration")


def run(args: argparse.Namespace) -> int:
    from rewriter.cli.settings import settings_for
    from rewriter.delivery.patch.build import Patch, build_patch
    from rewriter.delivery.patch.repository import Repository
    from rewriter.delivery.patch.reproduction import evidence_from, reproduction_for
    from rewriter.engine.options import Options
    from rewriter.sources.discovery import python_files

    if args.line_length is not None and args.line_length < 1:
        raise UsageError("--line-length must be at least 1")
    # A test and a description with results in it need the code to run, as the check does.
    args.check = args.check or args.with_test or bool(args.model or args.config)
    settings = settings_for(args)
    files, errors = python_files(args.paths, settings.exclude)
    if errors and not files:
        raise UsageError("; ".join(errors))
    repository = Repository.holding(files or args.paths)
    line_length = args.line_length or settings.line_length or repository.line_length or Options().line_length
    options = Options.checked(**settings.selection, tidy=args.all, line_length=line_length)
    example = None
    if args.model:
        example = reproduction_for(Patch(repository, inputs=list(files)), args.model, args.config, options)
    evidence = None if example is None else evidence_from(example)
    patch = build_patch(repository, files, options, wide=args.wide, named=args.paths, evidence=evidence)
    patch.errors[:0] = errors
    if args.check and example is None:
        example = reproduction_for(patch, None, args.config, options)
    passed = _deliver(patch, example, args, options)
    is_complete = _summarise(patch, options)
    if patch.errors:
        return 2
    return 0 if passed and is_complete else 1


def _deliver(patch: Patch, example: Reproduction | None, args: argparse.Namespace, options: Options) -> bool:
    """Check and write the patch, with its test and description if asked. Return whether the check passed."""
    from rewriter.delivery.patch import proposal, unified, verification
    from rewriter.sources.files import write_atomically

    if args.check and patch.texts and example is None:
        raise UsageError("no model was found to run: name one with --model")
    files, results = unified.contents(patch), None
    if example is not None:
        results = verification.verify(patch.repository, files, example, options)
        print(results, file=sys.stderr)
    if example is not None and args.with_test and patch.texts:
        files |= proposal.regression_test(patch, example, results, options)
    if args.pr_body and patch.texts:
        write_atomically(args.pr_body, proposal.description(patch, files, example, results, options).encode())
    if args.output in (None, "-"):
        sys.stdout.buffer.write(unified.git_diff(files))
        sys.stdout.flush()
    else:
        write_atomically(args.output, unified.git_diff(files))
    return results is None or results.ok


def _summarise(patch: Patch, options: Options) -> bool:
    """Print what the patch does and leaves, and return whether no blocker is left."""
    relative = patch.repository.relative
    left = [finding for finding in patch.findings if finding.remains]
    lines = [*(f"rewriter: {error}" for error in patch.errors), *map(str, left), *patch.notices]
    for function, origin in patch.deferred.items():
        place = f"{relative(function.module.path)}:{function.node.lineno}"
        advice = f"diff {relative(origin.module.path)}, or pass --wide"
        lines.append(f"{place}: {function.qualname} is left as it is, since many models share it: {advice}.")
    for helpers in patch.helpers:
        size = f"{relative(helpers.path)} has {helpers.lines:,} lines of helpers."
        if helpers.has_emulator:
            size += " They include the emulator: --plain leaves that out, and refuses what needs it."
        elif not options.is_torch_only:
            size += " With --plain or --target export, fewer edits need one."
        lines.append(size)
    if not patch.texts and not patch.findings and not options.tidy:
        lines.append("A parameter counts as a tensor only if the code shows that, or with --model or --all.")
    where = f"Apply it in {patch.repository.root}" + ("." if patch.repository.is_git else ", which is not a git root.")
    lines.append(f"{Report(tuple(patch.findings)).summary}. " + (where if patch.texts else "The patch is empty."))
    print("\n".join(lines), file=sys.stderr)
    return not left and not patch.deferred and not patch.notices
