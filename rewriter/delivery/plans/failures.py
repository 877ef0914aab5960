"""Turns what a run shows, such as a tracer's failure, into a refusal at the user's own file and line."""

from __future__ import annotations

import ast
import difflib
import inspect
import linecache
import re

import torch

from rewriter.delivery.plans.plan import Plan
from rewriter.findings import Finding
from rewriter.sources.module import SourceFunction
from rewriter.tracers import DROPPING_STATE

_STATE_RULES = ("forward-state", "fresh-state", "high-water-mark", "buffer-update")


def refusal_at(
    rule: str, source: SourceFunction, node: ast.expr | ast.stmt, reason: str, advice: str, blocks: tuple[str, ...]
) -> Finding:
    place = (source.module.path, node.lineno, node.col_offset, source.qualname)
    return Finding(rule, *place, "refused", reason, advice, blocks=blocks)


def refusal_for(model: torch.nn.Module, plan: Plan, tracer: str, failure: str, place: str) -> Finding:
    """Return the refusal "Under TRACER the model FAILURE". `place` is `path:line: source`, or empty."""
    path, line, function = _located(plan, place) or _forward_of(model)
    reason = f"Under {tracer} the model {failure}."
    advice = "Change the code by hand, or run `rewriter.check` for the details."
    return Finding("trace", path, line, 0, function, "refused", reason, advice, blocks=(tracer,))


def dropped_state(
    model: torch.nn.Module, names: frozenset[str], findings: list[Finding], tracers: frozenset[str]
) -> list[Finding]:
    """Return a refusal for state that the example run showed, unless a rule has found state or a blocker."""
    blocks = tuple(tracer for tracer in DROPPING_STATE if tracer in tracers)
    if not blocks or any(f.rule in _STATE_RULES or (f.remains and blocks[0] in f.blocks) for f in findings):
        return []
    listed = ", ".join(f"`{name}`" for name in sorted(names)[:5])
    reason = f"The example run changed {listed}, and the next call depends on that, which export drops."
    path, line, function = _forward_of(model)
    return [
        Finding("outside-state", path, line, 0, function, "refused", reason, "Keep it in a buffer.", blocks=blocks)
    ]


def _located(plan: Plan, place: str) -> tuple[str, int, str] | None:
    """Return the path, the line and the function in the user's own file that `place` stands for."""
    if (found := re.match(r"(.+?):(\d+)(?:: |$)", place)) is None:
        return None
    path, line = found[1], int(found[2])
    for key, planned in plan.functions.items():
        function, first, _ = key.rsplit(":", 2)
        if path == planned.file_name(function):
            original = inspect.getblock(linecache.getlines(planned.path)[int(first) - 1 :])
            return planned.path, int(first) + _origin(original, planned.text.split("\n")[1:], line - 2), function
    above = re.findall(r"^\s*def (\w+)", "".join(linecache.getlines(path)[:line]), re.MULTILINE)
    return path, line, above[-1] if above else ""


def _origin(original: list[str], edited: list[str], index: int) -> int:
    """Find the line that an edited line came from. For a new one, that is where the edit starts."""
    old, new = ([line.strip() for line in lines] for lines in (original, edited))
    for tag, start, _, new_start, new_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if new_start <= index < new_end:
            return min(start + (index - new_start if tag == "equal" else 0), len(old) - 1)
    return 0


def _forward_of(model: torch.nn.Module) -> tuple[str, int, str]:
    forward = inspect.unwrap(type(model).forward)
    code = getattr(forward, "__code__", None)
    return (code.co_filename, code.co_firstlineno, code.co_qualname) if code else ("<unknown>", 0, "forward")
