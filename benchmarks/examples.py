"""Rewrites each rule's examples at load time, traces them, and compares with the rows pinned for this torch."""

from __future__ import annotations

import copy
import sys
import tempfile
from pathlib import Path

import torch
from cases import load
from harness import command, processes, rows
from harness.judge import Judge

import rewriter
from rewriter.engine.registry import all_rules
from rewriter.manual import options_for

TRACERS = ("eager", "compile", "export")
EXAMPLES = {
    f"{rule.name}-{index}": (example, options_for(rule, example))
    for rule in all_rules().values()
    if rule.dialect == "torch" and (not rule.blocks or {"compile", "export"} & set(rule.blocks))
    for index, example in enumerate(rule.fixes)
    if example.state == "keep"
}


def measure(name: str) -> rows.Row:
    example, options = EXAMPLES[name]
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "example.py")).write_text(example.source())
        model = load(path).Model().eval()
        chosen = {"target": options.target, "plain": options.plain, "unsafe": options.unsafe, "cache": False}
        rewritten = rewriter.rewrite(copy.deepcopy(model), **chosen)
        judge = Judge(model, [(x,), (-x * 3,), (x.abs() * 0.1,), (x * 2 + 1,)], lambda _: copy.deepcopy(rewritten))
        served = [tracer for tracer in TRACERS if tracer in {"eager", *options.tracers}]
        return dict.fromkeys(TRACERS, "n/a") | judge.verdicts(served)


def main() -> int:
    parser = command.parser_for(__doc__, "RULE-NUMBER (default: all)")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - EXAMPLES.keys():
        parser.error(f"unknown example {unknown.pop()!r}")
    processes.warm_up()
    return command.run("examples", args.names or list(EXAMPLES), measure, TRACERS, args)


if __name__ == "__main__":
    sys.exit(main())
