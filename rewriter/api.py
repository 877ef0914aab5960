"""The library's entry points for built models."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from typing import Any, Literal, TypeVar

import torch

from rewriter.analysis.example_run import as_call, observe
from rewriter.analysis.live_resolver import switches_of
from rewriter.delivery.live.fx_entry import with_entries
from rewriter.delivery.live.grafting import graft, plans_in, rolled_back_on_error, ungraft
from rewriter.delivery.live.reuse import plan_for
from rewriter.delivery.live.torch_releases import torch_release, warn_if_untested
from rewriter.delivery.live.training import RewriteForTraining
from rewriter.delivery.plans.cache_trees import register_caches
from rewriter.delivery.plans.plan import Plan
from rewriter.engine.options import Names, Options
from rewriter.errors import MismatchError, RefusedError, RewriteWarning, UsageError
from rewriter.findings import Finding
from rewriter.models.readable import readable
from rewriter.reporting import Report, warn_of
from rewriter.runtime.core.fresh_state import forget_initial_state
from rewriter.tracers import EXPORTERS

Model = TypeVar("Model")
_OPTIONS = ("example_inputs", "target", "only", "skip", "unsafe", "strict", "verify", "cache", "plain", "state")


def rewrite(
    model: Model,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    only: Names = None,
    skip: Names = None,
    unsafe: bool = False,
    strict: bool = False,
    verify: bool | Literal["trace"] | None = None,
    cache: bool = True,
    plain: bool = False,
    state: Literal["keep", "fresh"] = "keep",
) -> Model:
    """Rewrite `model` in place so that it can be traced, and return it. Other instances of its class are untouched.

    Args:
        example_inputs: A dict of keyword arguments or a tuple of positional ones. One eager run on them shows which
            values are tensors. It leaves no trace, and decides no branch.
        target: `"compile"`, `"export"`, `"onnx"`, `"jax"` or `"fx"`. `None` serves the first four at once.
        only: The names of the rules to apply.
        skip: Names of rules, or qualified names of functions or classes, to leave out.
        unsafe: Also make the edits that rest on an assumption. The report names each assumption.
        strict: Raise `RefusedError`, and change nothing, if a blocker would remain. Otherwise that is one warning.
            With example inputs it also traces the result, unless `verify` is `False` or `only` is given.
        verify: Compare the result with the original in eager mode. On a mismatch raise, and change nothing.
            `"trace"` also traces it for its target, or for compile and export. A failure there is a refusal.
        cache: Reuse the edits for a model that is like one seen before.
        plain: Refuse what needs the emulator. With no target, serve compile, export and ONNX.
        state: With `"keep"`, a traced model carries what `forward` writes to its next call, as eager mode does. With
            `"fresh"`, each traced call starts from the initial state and writes nothing.
    """
    module = _as_module(model)
    if (compiled := module._modules.get("_orig_mod")) is not None:  # torch.compile's wrapper cannot change its class.
        module = compiled
    options = Options.checked(target, only, skip, unsafe, plain=plain, state=state)
    options = dataclasses.replace(options, torch=torch_release())
    if isinstance(verify, str) and verify != "trace":
        raise UsageError(f'verify takes True, False or "trace", not {verify!r}')
    traces = verify == "trace" or (strict and example_inputs is not None and verify is not False and only is None)
    with rolled_back_on_error(module):
        evidence = None if example_inputs is None else observe(module, example_inputs)

        def planned(chosen: Options) -> Plan:
            ungraft(module)
            plan = plan_for(module, evidence, chosen, cache)
            return with_entries(plan, module, example_inputs) if target == "fx" else plan

        def applied(plan: Plan, chosen: Options) -> Plan:
            ungraft(module)
            graft(module, plan, RewriteForTraining(chosen, evidence, cache, switches_of(module)))
            return plan

        plan = planned(options)
        refusals = _refusals(plan, strict, target)
        original = copy.deepcopy(module) if verify else None
        trials = _trials(module, example_inputs, verify == "trace") if traces else None
        applied(plan, options)
        if options.tracers.intersection(EXPORTERS):
            register_caches(module)
        if original is not None:
            _verify(original, module, example_inputs)
        if trials is not None:
            from rewriter.verification import verify_by_tracing

            plan, options = verify_by_tracing(
                module, plan, options, trials, lambda fewer: applied(planned(fewer), fewer)
            )
            refusals = _refusals(applied(plan, options), strict, target)
    warn_of(refusals)
    warn_if_untested(plan.findings if trials is None else ())
    return model


def _refusals(plan: Plan, strict: bool, target: str | None) -> tuple[Finding, ...]:
    """Return the refusals, or raise with `strict`. With no target, an operator that only ONNX lacks does not raise."""
    refusals = Report(plan.findings).refusals
    if strict and any(target or not refusal.is_missing_onnx_operator for refusal in refusals):
        raise RefusedError("\n".join(map(str, refusals)))
    return refusals


def _trials(original: torch.nn.Module, example_inputs: Any, makes_calls: bool) -> Any:
    from rewriter.checker.calls import Call
    from rewriter.checker.trials import Trials

    return Trials(original, None if example_inputs is None else Call(*as_call(example_inputs)), makes_calls)


def _verify(original: torch.nn.Module, model: torch.nn.Module, example_inputs: Any) -> None:
    from rewriter.checker import check

    reports = []
    if example_inputs is not None:
        args, kwargs = as_call(example_inputs)
        reports.append(check(original, model, [kwargs or args], targets=()))
    try:
        reports.append(check(original, model, targets=()))
    except UsageError:  # The checker cannot make up inputs for every model.
        if not reports:
            raise
    for found in reports:
        if not found.ok:
            raise MismatchError(str(found))


def from_pretrained(name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load the class that a checkpoint names, and rewrite it. Takes `rewrite`'s keywords, and transformers' own."""
    with readable(name_or_path) as location:
        return _from_pretrained(location, kwargs)


def _from_pretrained(name_or_path: str, kwargs: dict[str, Any]) -> Any:
    import transformers

    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    Options.checked(
        options.get("target"), options.get("only"), options.get("skip"), state=options.get("state", "keep")
    )
    hub = ("revision", "code_revision", "cache_dir", "token", "subfolder", "local_files_only", "force_download")
    access = {name: kwargs[name] for name in (*hub, "proxies", "gguf_file") if name in kwargs}
    config, trusted = kwargs.get("config"), kwargs.get("trust_remote_code", False)
    if not isinstance(config, transformers.PretrainedConfig):
        config = transformers.AutoConfig.from_pretrained(config or name_or_path, trust_remote_code=trusted, **access)
    loader = _loader_name(config, trusted)
    if not loader.startswith("Auto"):
        kwargs.pop("code_revision", None)  # Only the Auto classes load code, and know this keyword.
    return rewrite(getattr(transformers, loader).from_pretrained(name_or_path, **kwargs), **options)


def _loader_name(config: Any, trusted: bool) -> str:
    """Name the class that the configuration names, or else one with the same head."""
    import transformers

    from rewriter.models.catalog import head_of, with_same_head

    names = list(config.architectures or ())
    auto_map = (getattr(config, "auto_map", None) or {}) if trusted else {}
    remote = {auto: code.rpartition(".")[2] for auto, code in auto_map.items() if auto.startswith("AutoModel")}
    candidates = [auto for auto, name in remote.items() if name in names]
    candidates += [auto for auto, name in remote.items() if head_of(name) in map(head_of, names)]
    for name in (*candidates, *names, *with_same_head(config.model_type, names)):
        if hasattr(transformers, name):
            return name
    if any(map(head_of, names)):
        message = f"transformers has no class like {names[0]}, so the model is loaded without its head"
        warnings.warn(message, RewriteWarning, stacklevel=4)
    return "AutoModel"


def report(model: Any) -> Report:
    """Return what `rewrite` did to `model`, and what it refused. It is empty for a model that was not rewritten."""
    plans = [plan for _, plan in plans_in(_as_module(model))]
    findings = tuple(finding for plan in plans for finding in plan.findings)
    return Report(findings, tuple(trial for plan in plans for trial in plan.trials))


def restore(model: Model) -> Model:
    """Undo `rewrite`, and return the model. Its weights and its state stay as they are now."""
    ungraft(_as_module(model))
    for module in _as_module(model).modules():
        forget_initial_state(module)
    return model


def _as_module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model
