"""The library's entry points for built models."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any, TypeVar

import torch

from rewriter.analysis.example_run import as_call, observe
from rewriter.delivery.live.cache_trees import register_caches
from rewriter.delivery.live.fx_entry import with_entries
from rewriter.delivery.live.grafting import graft, plans_in, ungraft
from rewriter.delivery.live.reuse import plan_for
from rewriter.engine.options import Names, Options
from rewriter.errors import MismatchError, RefusedError, RewriteWarning, UsageError
from rewriter.loading.readable import readable
from rewriter.reporting import Report

Model = TypeVar("Model")
_OPTIONS = ("example_inputs", "target", "only", "skip", "unsafe", "strict", "verify", "cache", "plain")
_LISTED = 5


def rewrite(
    model: Model,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    only: Names = None,
    skip: Names = None,
    unsafe: bool = False,
    strict: bool = False,
    verify: bool = False,
    cache: bool = True,
    plain: bool = False,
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
        verify: Compare the result with the original in eager mode. On a mismatch raise, and change nothing.
        cache: Reuse the edits for a model that is like one seen before.
        plain: Refuse what needs the emulator. With no target, serve compile, export and ONNX.
    """
    module = _as_module(model)
    options = Options.checked(target, only, skip, unsafe, plain=plain)
    earlier = plans_in(module)
    ungraft(module)
    try:
        evidence = None if example_inputs is None else observe(module, example_inputs)
        plan = plan_for(module, evidence, options, cache)
        plan = with_entries(plan, module, example_inputs) if target == "fx" else plan
        refusals = Report(plan.findings).refusals
        if strict and refusals:
            raise RefusedError("\n".join(map(str, refusals)))
        original = copy.deepcopy(module) if verify else None
        graft(module, plan)
        if options.tracers & {"export", "onnx"}:
            register_caches()
        if original is not None:
            _verify(original, module, example_inputs)
    except BaseException:
        ungraft(module)
        for root, earlier_plan in earlier:
            graft(root, earlier_plan)
        raise
    if refusals:
        lines = [
            f"{len(refusals)} place(s) were left as they are, and may stop a tracer:",
            *map(str, refusals[:_LISTED]),
        ]
        lines += ["See rewriter.report(model) for the rest."] * (len(refusals) > _LISTED)
        warnings.warn("\n".join(lines), RewriteWarning, stacklevel=2)
    return model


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
    Options.checked(options.get("target"), options.get("only"), options.get("skip"))
    hub = ("revision", "cache_dir", "token", "subfolder", "local_files_only", "force_download", "proxies")
    access = {name: kwargs[name] for name in hub if name in kwargs}
    config = kwargs.get("config")
    if not isinstance(config, transformers.PretrainedConfig):
        trusted = kwargs.get("trust_remote_code", False)
        config = transformers.AutoConfig.from_pretrained(config or name_or_path, trust_remote_code=trusted, **access)
    names = config.architectures or []
    remote = getattr(config, "auto_map", None) or {} if kwargs.get("trust_remote_code") else {}
    loaders = [
        auto for auto, code in remote.items() if auto.startswith("AutoModel") and code.rpartition(".")[2] in names
    ]
    found = [cls for name in (*loaders, *names) if (cls := getattr(transformers, name, None)) is not None]
    return rewrite((found[0] if found else transformers.AutoModel).from_pretrained(name_or_path, **kwargs), **options)


def report(model: Any) -> Report:
    """What `rewrite` did to `model`, and what it refused. Empty for a model that was not rewritten."""
    return Report(tuple(finding for _, plan in plans_in(_as_module(model)) for finding in plan.findings))


def restore(model: Model) -> Model:
    """Undo `rewrite`, and return the model. Its weights and its state stay as they are now."""
    ungraft(_as_module(model))
    return model


def _as_module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model
