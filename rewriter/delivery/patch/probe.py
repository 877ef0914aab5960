"""Runs in a process of its own: hands a reproduction's model and calls to the checker.

The run on the unpatched code saves its eager results. Those of the patched code must be the same, bit for bit.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import torch

from rewriter.checker.blame import summary
from rewriter.checker.calls import Call
from rewriter.checker.numbers import Tolerance, compare, leaves_of
from rewriter.checker.outcomes import seed_all
from rewriter.checker.results import Cell
from rewriter.checker.tracing.flat import Flat
from rewriter.checker.tracing.isolation import run_isolated
from rewriter.checker.tracing.replay import Job
from rewriter.delivery.patch.reproduction import TIMEOUT


def probe(request: dict[str, Any]) -> dict[str, str]:
    scope: dict[str, Any] = {}
    exec(compile(request["code"], "<reproduction>", "exec"), scope)
    calls = [Call(tuple(args), kwargs) for args, kwargs in scope["calls"]()]
    cells = {"eager": _eager(scope["build"](), calls, request["expected"])}
    model = scope["build"]()
    for tracer in request["tracers"]:
        cells[tracer] = run_isolated(Job(tracer, "eager", model, model, calls, as_it_is=True), TIMEOUT)
    return {name: _verdict(cell) for name, cell in cells.items()}


def _eager(model: torch.nn.Module, calls: list[Call], saved: str) -> Cell:
    seed_all(0)
    try:
        with torch.no_grad():
            got = leaves_of([[t.clone() for t in Flat(model, call)(*call.fresh().tensors)] for call in calls])
    except Exception as error:
        return Cell("fails", summary(error))
    if not os.path.exists(saved):
        torch.save(got, saved)
    verdict = compare(torch.load(saved), got, Tolerance(0, 0))
    return Cell("wrong", verdict.fault) if verdict.fault else Cell("ok", difference=verdict.difference)


def _verdict(cell: Cell) -> str:
    if cell.status in ("ok", "pinned"):
        return f"ok: differs by {cell.difference:.2g}"
    return f"{cell.status.replace('wrong', 'WRONG')}: {cell.detail.partition(' Explanation:')[0]}"


if __name__ == "__main__":
    print("\n" + json.dumps(probe(json.load(sys.stdin))))
