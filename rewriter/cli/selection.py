"""The options by which every command chooses its rules."""

from __future__ import annotations

import argparse
from typing import Any

from rewriter.tracers import EVERY_TRACER


def add_selection(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing rules")
    group.add_argument("--target", choices=EVERY_TRACER, help="serve this tracer alone (default: all but fx)")
    group.add_argument("--only", action="append", metavar="RULE", help="apply these rules alone")
    group.add_argument("--skip", action="append", metavar="NAME", help="leave out a rule, a function or a class")
    group.add_argument("--unsafe", action="store_true", help="also make the edits that rest on an assumption")
    group.add_argument("--plain", action="store_true", help="refuse what needs the emulator")
    explained = "fresh: each traced call starts from the initial state and writes nothing (default: keep)"
    group.add_argument("--state", choices=("keep", "fresh"), help=explained)


def selection(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `rewriter.rewrite` or `Options.checked`. Names may be repeated, or joined by commas."""
    only, skip = (None if names is None else ",".join(names) for names in (args.only, args.skip))
    switches = {"unsafe": args.unsafe, "plain": args.plain, "state": args.state or "keep"}
    return {"target": args.target, "only": only, "skip": skip, **switches}
