"""Reports what no rule sees in one function alone, and what only example inputs could have settled."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.contracts import COMPILING
from rewriter.analysis.facts import Facts
from rewriter.analysis.values import ARRAYS
from rewriter.delivery.plans.failures import refusal_at
from rewriter.engine.run import Outcome
from rewriter.findings import Finding

_NO_BUFFERS = ("config-lookup", "stacked-experts")


def buffers_seen(outcomes: list[Outcome], tracers: frozenset[str]) -> Iterator[Finding]:
    """Yield a refusal where the forward pass goes through all buffers, if an edit may add one."""
    if not any(f.status == "fixed" and f.rule not in _NO_BUFFERS for o in outcomes if o.setup for f in o.findings):
        return
    for unit, facts in ((o.unit, o.unit.facts) for o in outcomes if o.unit.facts is not None):
        firsts = [site.node.args[0] for site in facts.calls.values() if site.name == "builtins.next" and site.args]
        for node, site in facts.calls.items():
            if site.operation in ("buffers", "named_buffers") and node not in firsts:
                reason = f"`{ast.unparse(node)}` also gives the buffers that the rewrite adds."
                yield refusal_at("unsupported", unit.source, node, reason, "Name the buffers.", tuple(sorted(tracers)))


def untried_guards(outcomes: list[Outcome]) -> Iterator[Finding]:
    """Yield a remark, which blocks nothing, on each guard of the model's own that gives a compiler another formula."""
    for outcome, facts in ((o, o.unit.facts) for o in outcomes if o.unit.facts is not None):
        unit, edited = outcome.unit, {finding.line for finding in outcome.findings}
        for node in facts.excluded:
            if isinstance(node, (ast.If, ast.IfExp)) and node.lineno not in edited and _picks_formula(facts, node):
                reason = "A compiler takes another path here than eager mode, and the two were not compared."
                yield refusal_at("diverging-guard", unit.source, node, reason, "Pass example inputs.", ())


def _picks_formula(facts: Facts, node: ast.If | ast.IfExp) -> bool:
    test = facts.value(node.test)
    if not (test.true_under | test.false_under) & COMPILING:
        return False
    if isinstance(node, ast.IfExp):
        return facts.value(node).may_be(ARRAYS)
    results = [part.value for part in ast.walk(node) if isinstance(part, (ast.Assign, ast.AugAssign, ast.Return))]
    return any(result is not None and facts.value(result).holds(ARRAYS) for result in results)
