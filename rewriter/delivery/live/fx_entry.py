"""The `forward` through which torch.fx enters a model.

torch.fx reads the parameters of the innermost function behind a decorator, and then calls the outermost as if it had
them. It also knows nothing of its inputs. The entry has the parameters, and describes each input by an example.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import linecache
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rewriter.analysis.example_run import as_call
from rewriter.analysis.undoing import trial
from rewriter.delivery.plans.cloning import ORIGINAL
from rewriter.delivery.plans.plan import Plan, address_of
from rewriter.errors import UsageError
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.fx.recording import fx_is_running, fx_tracer_in
from rewriter.runtime.fx.specimens import FxSpecimens, fx_device_of, fx_specimen

Examples = dict[str, Any]
"""By the name of an argument: `{"shape": ..., "dtype": ...}` for a tensor, and `{"value": ...}` for a plain value."""
_ABSENT = object()


def with_entries(plan: Plan, model: torch.nn.Module, example: Any) -> Plan:
    """Return the plan, with an entry for the model and for each transformers model inside it."""
    inner = [module for module in model.modules() if hasattr(type(module), "main_input_name")]
    own = _made_up(model) if example is None else _described(model, example)
    # A wrapper may have names of its own for the inputs, or be one that no inputs can be made up for.
    is_understood = not inner or inner[0].main_input_name in own
    shared = own if is_understood else _made_up(inner[0])
    entries = {address_of(type(module)): shared for module in inner} | {address_of(type(model)): own}
    return dataclasses.replace(plan, entries=entries)


def _made_up(model: torch.nn.Module) -> Examples:
    from rewriter.models.inputs import infer_inputs

    try:
        with trial(model):
            return _described(model, infer_inputs(model).make())
    except UsageError:  # Many graphs need no example. One that does says so when it is traced.
        return {}


def _described(model: torch.nn.Module, example: Any) -> Examples:
    args, kwargs = as_call(example)
    found: Examples = {}
    for name, value in _named(_parameters(type(model).forward), args, kwargs).items():
        if isinstance(value, torch.Tensor):
            found[name] = {"shape": tuple(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        elif value is None or isinstance(value, (bool, int, float, str)):
            found[name] = {"value": value}
    return found


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters as torch.fx sees them: without `self`, and ignoring the signature of any decorator."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType):
        return []
    bare = types.FunctionType(inner.__code__, {}, None, inner.__defaults__, inner.__closure__)
    bare.__kwdefaults__ = inner.__kwdefaults__
    return list(inspect.signature(bare).parameters.values())[1:]


def _named(parameters: list[inspect.Parameter], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)} | kwargs


def entry(forward: Any, examples: Examples) -> Any:
    """Return a function that passes every call on as it came, unless torch.fx makes it."""
    if not isinstance(forward, types.FunctionType):
        return forward
    parameters = _parameters(forward)

    def enter(module: Any, slots: tuple[Any, ...], rest: Any, keywords: Any) -> Any:
        args = [value for value in slots if value is not _ABSENT]
        if not fx_is_running():
            return forward(module, *args, *rest, **keywords)
        if _is_root_call(parameters, slots, rest, keywords):
            args, keywords = _root_call(parameters, slots, (rest, keywords), examples)
        else:
            args += rest
        _describe_inputs(module, _named(parameters, args, keywords), examples)
        with _no_proxies_left(module):
            return forward(module, *args, **keywords)

    function = functools.update_wrapper(_with_slots(parameters, enter), forward)
    setattr(function, ORIGINAL, getattr(forward, ORIGINAL, forward))
    return function


@contextlib.contextmanager
def _no_proxies_left(model: torch.nn.Module) -> Iterator[None]:
    """Undo each store of a proxy on a module, which would break the model's next eager call."""
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            for name, value in list(table.items()):
                if value is not old.get(name) and fx_tracer_in(value) is not None:
                    del table[name]
                    if name in old:
                        table[name] = old[name]


def _with_slots(parameters: list[inspect.Parameter], enter: Callable[..., Any]) -> Any:
    """Make a function that takes any call, and whose variables lie in the order in which torch.fx fills them."""
    kinds = {parameter.kind for parameter in parameters}
    count = len([p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)])
    slots = "".join(f"slot{index}, " for index in range(count))
    # Where there are `**kwargs` and no `*args`, torch.fx fills the variable right after the slots with the former.
    has_rest = inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.VAR_KEYWORD not in kinds
    # It removes the stars from the function that it calls, and may so leave their variables unbound.
    rest, keywords = "given.get('rest', ())", "given.get('keywords', {})"
    text = (
        f"def forward(self, {slots.replace(',', '=absent,')}/, {'*rest, ' if has_rest else ''}**keywords):\n"
        f"    given = locals()\n    return enter(self, ({slots}), {rest}, {keywords})\n"
    )
    path = f"<fx entry {count} {has_rest}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"absent": _ABSENT, "enter": enter}
    exec(compile(text, path, "exec"), scope)
    return scope["forward"]


def _is_root_call(parameters: list[inspect.Parameter], slots: tuple[Any, ...], rest: Any, keywords: Any) -> bool:
    """Return whether torch.fx made the call, and filled parameters by position that cannot be passed so."""
    if isinstance(rest, torch.fx.Proxy) or isinstance(keywords, torch.fx.Proxy):
        return True
    return any(p.kind is p.KEYWORD_ONLY for p in parameters) and slots[-1] is not _ABSENT


def _root_call(
    parameters: list[inspect.Parameter], slots: tuple[Any, ...], starred: tuple[Any, ...], examples: Examples
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments with which a user would have made the call that torch.fx made."""
    for proxy in (value for value in starred if isinstance(value, torch.fx.Proxy)):
        empty: Any = {} if proxy.node.target.startswith("**") else ()
        torch._assert(proxy == empty, f"this graph was traced with nothing in {proxy.node.target}")
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given = dict(zip(named, slots, strict=True))
    # With no concrete_args every option is a proxy, which no model can take. The example then says what is passed.
    if examples and all(isinstance(value, torch.fx.Proxy) for value in slots):
        for parameter, proxy in given.items():
            example = examples.get(parameter.name, {"value": parameter.default})
            if example.get("value", parameter.empty) is not parameter.empty:
                given[parameter] = value = example["value"]
                torch._assert(proxy == value, f"this graph was traced with {parameter.name}={value!r}")
    args = [value for p, value in given.items() if p.kind is p.POSITIONAL_ONLY]
    # Decorators look for options among the keywords, and take one that is present for one that the caller chose.
    return args, {p.name: v for p, v in given.items() if p.kind is not p.POSITIONAL_ONLY and v is not p.default}


def _describe_inputs(module: torch.nn.Module, arguments: dict[str, Any], examples: Examples) -> None:
    """Give each proxy among the arguments the shape and dtype of its example."""
    tensors = {name: example for name, example in examples.items() if "shape" in example}
    for name, proxy in arguments.items():
        if not tensors or not isinstance(proxy, torch.fx.Proxy) or "value" in examples.get(name, ()):
            continue
        with contextlib.suppress(Untraceable):
            fx_specimen(proxy)
            continue
        # A mask or a list of positions that the example lacks is likely to be like the ids that it goes with.
        example = tensors[max(tensors, key=lambda other: (other == name, len(os.path.commonprefix([name, other]))))]
        dtype = getattr(torch, example["dtype"])
        FxSpecimens.of(proxy.tracer).describe(proxy.node, example["shape"], dtype, fx_device_of(module))
