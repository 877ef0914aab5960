"""Runs in a process of its own: builds a small model from the repository's code, and spells out calls for it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
import math
from typing import Any

import torch

from rewriter.checker.calls import Call, parse_calls
from rewriter.checker.plan.profile import profile_of
from rewriter.checker.plan.traced_calls import traced_calls
from rewriter.models.failures import one_line

MAX_CALLS, MAX_SPELLED_FLOATS = 4, 64


def sample(request: dict[str, Any]) -> dict[str, Any]:
    attempts = [functools.partial(_of_type, name, request["overrides"]) for name in request["types"]]
    attempts += [functools.partial(_of_source, *source) for source in request["sources"]]
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except Exception as error:  # It is the user's code, which may fail in any way.
            errors.append(one_line(error))
    return {"error": errors[0] if errors else "there is no model"}


def _of_type(model_type: str, overrides: dict[str, Any]) -> dict[str, Any]:
    from rewriter.models import catalog, tiny

    known = [name for name in catalog.model_types() if name.replace("-", "_") == model_type.replace("-", "_")]
    if not known:
        raise ValueError(f"{model_type!r} is neither a model type nor FILE.py:NAME")
    model = tiny.build_model_type(known[0], overrides)
    config, name = model.config, type(model).__name__
    fields = json.loads(config.to_json_string(use_diff=False))
    for key in list(fields):  # A field stays only if the configuration is another without it.
        fewer = {other: value for other, value in fields.items() if other != key}
        with contextlib.suppress(Exception):
            fields = fewer if type(config)(**json.loads(json.dumps(fewer))).to_dict() == config.to_dict() else fields
    fields |= {key.lstrip("_"): value for key, value in overrides.items() if key.endswith("_implementation")}
    keywords = ", ".join(
        f"{key}={_code(value)}" if key.isidentifier() else f"**{_code({key: value})}" for key, value in fields.items()
    )
    build = f"{name}({type(config).__name__}({keywords}))"
    return _answer("transformers", [name, type(config).__name__], build, _calls(model))


def _of_source(module_name: str, name: str) -> dict[str, Any]:
    """Build the model `name`. With no name, take the module's `build`, or its last model that takes no arguments."""
    module = importlib.import_module(module_name)
    classes = [c for c in vars(module).values() if isinstance(c, type) and issubclass(c, torch.nn.Module)]
    names = [c.__name__ for c in classes if c.__module__ == module_name and _takes_nothing(c)]
    name = name or ("build" if hasattr(module, "build") else names[-1])
    model = getattr(module, name)().eval()
    calls = parse_calls(module.calls()) if callable(getattr(module, "calls", None)) else _calls(model)
    return _answer(module_name, [name], f"{name}()", calls) | {"name": type(model).__name__}


def _takes_nothing(cls: type) -> bool:
    with contextlib.suppress(TypeError):
        inspect.signature(cls).bind()
        return True
    return False


def _calls(model: torch.nn.Module) -> list[Call]:
    """Return the checker's calls, which pad and cross limits, of one size: one exported program must serve all."""
    calls = traced_calls(profile_of(model, model, None), brief=True)
    shapes = [[tensor.shape for tensor in call.tensors] for call in calls]
    return [call for call, own in zip(calls, shapes, strict=True) if own == shapes[0]][-MAX_CALLS:]


def _answer(module: str, names: list[str], build: str, calls: list[Call]) -> dict[str, Any]:
    spelled = [_code((tuple(call.args), dict(call.kwargs))) for call in calls]
    return {"name": names[0], "module": module, "names": sorted(names), "build": build, "calls": spelled}


def _code(value: Any) -> str:
    """Return source text that gives `value`. Large float tensors become random ones like them."""
    if isinstance(value, torch.Tensor):
        is_usual = value.dtype in (torch.float32, torch.int64, torch.bool)
        dtype, first = "" if is_usual else f", dtype={value.dtype}", value.flatten()[:1]
        if value.numel() > 1 and (value == first).all():
            return f"torch.full({tuple(value.shape)}, {_code(first.item())}{dtype})"
        if value.is_floating_point() and value.numel() > MAX_SPELLED_FLOATS:
            return f"torch.randn({tuple(value.shape)}{dtype}) * {value.std():.3g} + {value.mean():.3g}"
        return f"torch.tensor({_code(value.tolist())}{dtype})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_code(key)}: {_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(map(_code, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if value is None or isinstance(value, (bool, int, str)):
        return repr(value)
    raise ValueError(f"a {type(value).__name__} among the arguments cannot be written as source")
