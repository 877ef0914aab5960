"""Analyses a built model, runs the rules, and works out which functions have to be cloned."""

from __future__ import annotations

import ast
import collections
import dataclasses
import types
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.analysis.facts import Callee
from rewriter.analysis.live_resolver import analyse_model, wrapped_chain
from rewriter.analysis.program import Evidence
from rewriter.analysis.references import Function
from rewriter.delivery.plans.assumptions import Assumptions
from rewriter.delivery.plans.exact_classes import asks_for_class, hooks_that_ask, methods_that_ask
from rewriter.delivery.plans.failures import dropped_state
from rewriter.delivery.plans.fx_hooks import hooks_in
from rewriter.delivery.plans.hook_state import hooks_with_state
from rewriter.delivery.plans.kernel_scopes import is_kernel_scope
from rewriter.delivery.plans.plan import FunctionPlan, Plan, address_of, function_key
from rewriter.delivery.plans.unseen import buffers_seen, untried_guards
from rewriter.engine.draft import Draft
from rewriter.engine.driver import rewrite_program
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome, runtime_alias
from rewriter.findings import Finding
from rewriter.sources.live import source_of
from rewriter.sources.module import SourceFunction
from rewriter.tracers import EVERY_TRACER


def make_plan(model: torch.nn.Module, evidence: Evidence | None, options: Options) -> tuple[Plan, set[str]]:
    """Return the plan for a model, and the files that it rests on."""
    program, resolver = analyse_model(model, evidence)
    if options.target == "fx":
        for target in (target for hook in hooks_in(model) for target in resolver.value_of(hook).references):
            if isinstance(target, Function):
                program.add_root(target, takes_inputs=False)
                program.settle()
    outcomes = list(rewrite_program(program, options, export_apart=True))
    cloned = {outcome.unit.source for outcome in outcomes if outcome.is_edited}
    if "gradient_checkpointing" in resolver.switches and "compile" in options.tracers:
        chains = [list(wrapped_chain(cls.forward)) for cls in resolver.modules]  # type: ignore[attr-defined]
        scoped = [source_of(chain[-1]) for chain in chains if any(map(is_kernel_scope, chain))]
        cloned |= {source for source in scoped if source is not None}
    assumptions = Assumptions(outcomes if options.target != "fx" else [])
    # What a layer does, such as a batch norm in a lowered branch, also depends on its mode.
    is_provisional = resolver.is_provisional or (bool(assumptions.called) and not resolver.switches)
    provisional = address_of(type(model)) if is_provisional and options.target != "fx" else ""
    has_subclasses = bool(cloned or provisional)
    asking = {o.unit.source for o in outcomes if has_subclasses and asks_for_class(o.draft.node, o.facts)}
    cloned |= asking
    while more := {o.unit.source for o in outcomes if o.unit.source not in cloned and any(_calls_into(o, cloned))}:
        cloned |= more
    functions = {
        function_key(function): FunctionPlan(_text(Draft.of(source)), *_home(source), (), (), (), asks_for_class=True)
        for function, source in methods_that_ask(resolver.modules if has_subclasses else ())
        if source not in program.units
    }
    functions |= {
        function_key(layer.live): dataclasses.replace(
            _function_plan(outcome, cloned),
            asks_for_class=outcome.unit.source in asking,
            checks_settings=outcome.unit in assumptions.checking,
        )
        for outcome in outcomes
        for layer in outcome.unit.layers[:1]
        if outcome.unit.source in cloned and layer.live is not None
    }
    setups: dict[str, dict[tuple[str, str], None]] = collections.defaultdict(dict)
    for outcome in (outcome for outcome in outcomes if outcome.setup):
        runtime = runtime_alias(outcome.unit.source.module)
        for receiver in outcome.unit.receivers():
            setups[address_of(receiver.cls)] |= dict.fromkeys((text, runtime) for text in outcome.setup)
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    findings += [_no_source(f) for f in resolver.unreadable if _is_forward_code(f, resolver.modules)]
    if cloned:
        findings += hooks_that_ask(model)
    if options.only is None and "outside-state" not in options.skip:
        findings += hooks_with_state(model, options.tracers)
    findings += buffers_seen(outcomes, options.tracers)
    if evidence is None and options.only is None:
        findings += untried_guards(outcomes)
    if evidence and evidence.kept and options.only is None and not options.skip:
        findings += dropped_state(model, evidence.kept, findings, options.tracers)
    findings.sort(key=lambda finding: (finding.path, finding.line, finding.rule))
    by_class = {address: tuple(found) for address, found in setups.items()}
    plan = Plan(functions, by_class, tuple(findings), provisional=provisional, **assumptions.tables())
    return plan, {source.module.path for source in program.units} | {finding.path for finding in findings}


def _calls_into(outcome: Outcome, cloned: set[SourceFunction]) -> Iterator[tuple[ast.Call, Callee]]:
    """Yield the calls that would reach the original of a cloned function, if the caller were left as it is."""
    if not outcome.facts:
        return
    for node, callees in outcome.facts.callees.items():
        for callee in callees:
            if callee.route != "dispatch" and any(layer.source in cloned for layer in callee.function.layers):
                yield node, callee  # type: ignore[misc]


def _function_plan(outcome: Outcome, cloned: set[SourceFunction]) -> FunctionPlan:
    draft, calls = outcome.draft, list(_calls_into(outcome, cloned))
    shift = 2 - draft.first
    indirect = [(node.func, callee.function.live) for node, callee in calls if callee.route == "indirect"]
    spans = {(f.lineno + shift, f.col_offset, (f.end_lineno or 0) + shift, f.end_col_offset or 0) for f, _ in indirect}
    return FunctionPlan(
        _text(draft),
        *_home(outcome.unit.source),
        tuple(sorted({ast.unparse(node.func) for node, callee in calls if callee.route == "name"})),
        tuple(sorted(spans)),
        tuple(sorted({address_of(function) for _, function in indirect})),
    )


def _text(draft: Draft) -> str:
    return "\n".join(["if True:" if draft.own_lines[0][:1].isspace() else "", *draft.own_lines, ""])


def _home(source: SourceFunction) -> tuple[str, str]:
    return source.module.path, runtime_alias(source.module)


def _is_forward_code(function: types.FunctionType, classes: Any) -> bool:
    """Return whether a function is a module's own method, and no small helper that a library generates."""
    return any(function is vars(base).get(function.__name__) for cls in classes for base in cls.__mro__)


def _no_source(function: types.FunctionType) -> Finding:
    code = function.__code__
    reason = f"The source of `{function.__qualname__}` cannot be read, or has changed since it was imported."
    advice = "Define it in a file or a notebook cell, and import it again."
    place = (code.co_filename, code.co_firstlineno, 0, function.__qualname__)
    return Finding("no-source", *place, "refused", reason, advice, blocks=EVERY_TRACER)
