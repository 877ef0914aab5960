"""Reuses the plan for a model that is like one seen before, in this process or on disk."""

from __future__ import annotations

import json
import os
import sys
import types
from typing import Any

import torch

from rewriter import cache
from rewriter.analysis.program import Evidence
from rewriter.analysis.values import Value
from rewriter.delivery.plans.hook_state import hook_functions
from rewriter.delivery.plans.plan import Plan, address_of, digest, plan_from_json
from rewriter.engine.options import Options

_KEPT = 64
_recent: dict[Any, Plan] = {}
# What every module has, and no forward pass depends on.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


def plan_for(model: torch.nn.Module, evidence: Evidence | None, options: Options, use_cache: bool) -> Plan:
    # A plan for torch.fx also covers the model's hooks, which the key describes only in part.
    if not use_cache or cache.folder() is None or options.target == "fx":
        return _planned(model, evidence, options)[0]
    key = _key(model, evidence, options)
    own_key = (key, frozenset(map(type, model.modules())))  # A module that was imported again has new classes.
    plan = _recent.get(own_key) or _from_disk(key)
    if plan is None:
        plan, paths = _planned(model, evidence, options)
        if plan.is_portable and all(map(os.path.isfile, paths)):
            cache.save("plans", key, json.dumps({"sources": {p: _content(p) for p in paths}, "plan": plan.as_json}))
    _recent[own_key] = plan
    for stale in list(_recent)[:-_KEPT]:
        _recent.pop(stale, None)
    return plan


def _planned(model: torch.nn.Module, evidence: Evidence | None, options: Options) -> tuple[Plan, set[str]]:
    from rewriter.delivery.plans.planning import make_plan  # A hit needs neither the engine nor the rules.

    return make_plan(model, evidence, options)


def _from_disk(key: str) -> Plan | None:
    if (text := cache.load("plans", key)) is None:
        return None
    entry = json.loads(text)
    is_current = all(_content(path) == content for path, content in entry["sources"].items())
    return plan_from_json(entry["plan"]) if is_current else None


def _content(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return digest(file.read().decode("latin-1"))
    except OSError:
        return ""


def _key(model: torch.nn.Module, evidence: Evidence | None, options: Options) -> str:
    """Hash all that the analysis can read off the model, apart from the text of source files."""
    describe, modules = _Describer(), list(model.modules())
    classes = [(address_of(cls), _methods(cls)) for cls in dict.fromkeys(map(type, modules))]
    attributes = {
        (address_of(type(module)), name, describe(value))
        for module in modules
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING
    }
    seen = evidence and (
        sorted((place, name, _kinds(v)) for place, values in evidence.arguments.items() for name, v in values.items()),
        sorted(evidence.tested),
        sorted(evidence.diverging),
        sorted(evidence.kept),
        sorted(evidence.scalar_indices),
    )
    hooks = sorted({_code_of(hook) for hook, _ in hook_functions(model)})
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in ("torch", "transformers")]
    return digest(repr((cache.tool_version(), versions, options, classes, sorted(attributes), hooks, seen)))


def _kinds(value: Value) -> str:
    return f"{value.kind.value}{[_kinds(part) for part in value.parts()]}"


def _methods(cls: type) -> list[str]:
    members = [member for base in cls.__mro__[:-1] if base is not torch.nn.Module for member in vars(base).values()]
    return [_code_of(member) for member in members if isinstance(member, types.FunctionType)]


def _code_of(function: types.FunctionType) -> str:
    code = function.__code__
    return f"{code.co_filename}:{code.co_firstlineno}:{hash(tuple(code.co_code))}"


class _Describer:
    def __init__(self) -> None:
        self._objects: dict[int, str] = {}

    def __call__(self, thing: Any, depth: int = 0) -> str:
        if thing is None or isinstance(thing, (bool, int, float, str)):
            return repr(thing)
        if type(thing) is torch.Tensor and thing.numel() == 1 and not thing.is_meta:
            return f"flag {bool(thing)}"  # It may say that a set-up has run.
        if isinstance(thing, (torch.Tensor, torch.nn.Module)) or depth > 4:
            return type(thing).__qualname__
        if isinstance(thing, (types.FunctionType, types.MethodType)):
            function = getattr(thing, "__func__", thing)
            return _code_of(function) if isinstance(function, types.FunctionType) else "callable"
        if isinstance(thing, dict):
            # A generation configuration keeps a hash of itself, which differs from process to process.
            items = [(key, value) for key, value in dict.items(thing) if key != "_original_object_hash"]
            return repr(sorted(f"{self(key, 5)}={self(value, depth + 1)}" for key, value in items))
        if isinstance(thing, (list, tuple, set, frozenset)):
            return repr(sorted({self(item, depth + 1) for item in thing}))
        if id(thing) not in self._objects:
            self._objects[id(thing)] = type(thing).__qualname__
            if not isinstance(thing, (type, types.ModuleType)):
                self._objects[id(thing)] += digest(self(getattr(thing, "__dict__", None), depth + 1))
        return self._objects[id(thing)]
