"""Puts a plan's functions on a model's modules, and takes them off again."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rewriter import runtime
from rewriter.analysis import contracts
from rewriter.delivery.live.fx_entry import entry
from rewriter.delivery.live.patched_methods import unless_patched
from rewriter.delivery.plans.cloning import ORIGINAL, STOCK, Cloner
from rewriter.delivery.plans.fx_hooks import rebind_hooks
from rewriter.delivery.plans.plan import Plan, address_of, at_address, plan_from_json
from rewriter.delivery.plans.settings import SETTINGS, settings_of
from rewriter.errors import RewriteWarning
from rewriter.runtime.core.stacks import STACKS

_PLAN, _UNDO, _ON_TRAIN = "_rewriter_plan", "_rewriter_undo", "_rewriter_on_train"


def plans_in(model: torch.nn.Module) -> list[tuple[torch.nn.Module, Plan]]:
    """Return each module that was given to `rewrite`, with its plan."""
    return [(module, vars(module)[_PLAN]) for module in model.modules() if _PLAN in vars(module)]


@contextlib.contextmanager
def rolled_back_on_error(model: torch.nn.Module) -> Iterator[list[tuple[torch.nn.Module, Plan]]]:
    """Take the model's plans off, and yield them. Put them back if the block raises."""
    earlier = plans_in(model)
    callbacks = [vars(root).get(_ON_TRAIN) for root, _ in earlier]
    ungraft(model)
    try:
        yield earlier
    except BaseException:
        ungraft(model)
        for (root, plan), on_train in zip(earlier, callbacks, strict=True):
            graft(root, plan, on_train)
        raise


def graft(model: torch.nn.Module, plan: Plan, on_train: Callable[[Any], None] | None = None) -> None:
    """Apply a plan to a model. If it is provisional, `on_train` gets the model whenever that may begin to train."""
    plan = plan_from_json(plan.as_json)  # Equal plans are one object, and so share their classes.
    setups = {at_address(address): [_compiled(*setup) for setup in found] for address, found in plan.setups.items()}
    settings = [(module, settings_of(module, plan)) for module in model.modules() if plan.frozen or plan.called]
    try:
        for module in list(model.modules()):
            _set_up(module, setups.get(type(module), []))
            _rebind_methods(module, _cloner(plan).clone)
            cls: Any = type(module)
            if (variant := _variant(cls, plan)) is not cls:
                module.__class__ = variant
        for module, found in settings:
            if found:
                vars(module)[SETTINGS] = found
        vars(model)[_PLAN] = plan
        if plan.provisional and on_train is not None:
            vars(model)[_ON_TRAIN] = on_train
    except BaseException:
        ungraft(model)
        raise


def ungraft(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), STOCK):
            module.__class__ = _without_variants(type(module))  # type: ignore[arg-type]
        _rebind_methods(module, lambda function: getattr(function, ORIGINAL, function))
        for name in (_PLAN, _ON_TRAIN, SETTINGS, STACKS):
            vars(module).pop(name, None)
        if _UNDO in vars(module):
            _tear_down(module, **vars(module).pop(_UNDO))
    if "rewriter.runtime.emulation" in sys.modules:  # Otherwise no call can have left one of its numbers.
        from rewriter.runtime.emulation.state import with_real_numbers

        with_real_numbers(model, set())


@functools.lru_cache(maxsize=1024)
def _without_variants(cls: Any) -> Any:
    """Return the stock class. A subclass that FSDP or a parametrization added is made again on the stock class."""
    if STOCK in vars(cls) or not hasattr(cls, STOCK):
        return vars(cls).get(STOCK, cls)
    # `__init_subclass__` may have wrapped a rewritten method, and will wrap the stock one.
    members = {name: member for name, member in vars(cls).items() if not hasattr(member, ORIGINAL)}
    return type(cls)(cls.__name__, tuple(map(_without_variants, cls.__bases__)), members)


@functools.lru_cache(maxsize=32)
def _cloner(plan: Plan) -> Cloner:
    return Cloner(plan)


@functools.lru_cache(maxsize=1024)
def _variant(cls: Any, plan: Plan) -> Any:
    """Make the rewritten subclass of `cls`. It keeps the name and the module, which key transformers' registries."""
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    clones = {name: clone for name, m in members.items() if (clone := _cloned_member(m, _cloner(plan))) is not m}
    if plan.entries and (examples := plan.entries.get(address_of(cls))) is not None:
        clones["forward"] = entry(clones.get("forward", members["forward"]), examples)
    else:
        clones = {name: _patchable(cls, name, clone) for name, clone in clones.items()}
    if plan.provisional and plan.provisional == address_of(cls):
        switching = [name for name in contracts.TRAINING_SWITCHES.values() if name in members]
        clones |= {name: _calling_on_train(clones.get(name, members[name])) for name in switching}
    if not clones:
        return cls

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        recipe = cls.__reduce_ex__(self, max(protocol, 2))
        return (new_instance, (cls, plan), *recipe[2:]) if recipe[0] is copyreg.__newobj__ else recipe  # type: ignore[attr-defined]

    identity = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    variant = type(cls)(cls.__name__, (cls,), identity)
    for name in [name for name in vars(variant) if name in members and not name.startswith(("__", "_abc_"))]:
        delattr(variant, name)  # `__init_subclass__` has run for the original already.
    for name, member in {**clones, STOCK: cls, "__reduce_ex__": reduce}.items():
        setattr(variant, name, member)
    return variant


def _patchable(cls: type, name: str, member: Any) -> Any:
    if isinstance(member, staticmethod):
        return staticmethod(_patchable(cls, name, member.__func__))
    return unless_patched(cls, name, member) if isinstance(member, types.FunctionType) else member


def _calling_on_train(method: Any) -> Any:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if self.training and not runtime.is_tracing() and _ON_TRAIN in vars(self):
            vars(self)[_ON_TRAIN](self)
        return result

    return wrapper


def _cloned_member(member: Any, cloner: Cloner) -> Any:
    if isinstance(member, (staticmethod, classmethod)) and cloner.replaces(member.__func__):
        return type(member)(cloner.clone(member.__func__))
    if isinstance(member, property) and cloner.replaces(member.fget):
        return member.getter(cloner.clone(member.fget))
    if isinstance(member, functools.cached_property) and cloner.replaces(member.func):
        clone = functools.cached_property(cloner.clone(member.func))
        clone.attrname = member.attrname
        return clone
    return cloner.clone(member)


def new_instance(cls: Any, plan: Plan) -> Any:
    """Make an empty instance of the rewritten class. Pickles name this function, so it must not move."""
    variant = _variant(cls, plan)
    if variant is cls:
        message = f"{cls.__name__} has changed since this model was rewritten: call rewriter.rewrite on it again"
        warnings.warn(message, RewriteWarning, stacklevel=2)
    return variant.__new__(variant)


def _rebind_methods(module: torch.nn.Module, replace: Callable[[Any], Any]) -> None:
    """Replace the hooks and bound methods that an instance holds, such as the `forward` that accelerate wraps."""
    rebind_hooks(module, replace)
    for name, value in list(vars(module).items()):
        if isinstance(value, types.MethodType) and (function := replace(value.__func__)) is not value.__func__:
            vars(module)[name] = types.MethodType(function, value.__self__)


def _compiled(text: str, alias: str) -> Callable[[Any], None]:
    code = compile(text, "<rewritten __init__>", "exec")
    return lambda module: exec(code, {alias: runtime, "torch": torch, "self": module})


def _set_up(module: torch.nn.Module, setups: list[Callable[[Any], None]]) -> None:
    """Run what `__init__` gains on a built module, and record how to undo it."""
    if not setups:
        return
    attributes, buffers = dict(vars(module)), set(module._buffers)
    try:
        for setup in setups:
            setup(module)
    finally:
        now = {**vars(module), **module._buffers}
        vars(module)[_UNDO] = {
            "added": [name for name in now if name not in attributes and name not in buffers],
            "registered": [name for name in attributes if name in module._buffers],
            "numbers": [n for n, old in attributes.items() if isinstance(old, (int, float)) and now.get(n) is not old],
        }


def _tear_down(module: torch.nn.Module, added: list[str], registered: list[str], numbers: list[str]) -> None:
    for name in (*added, *registered):
        value = module._buffers.pop(name) if name in module._buffers else vars(module).pop(name, None)
        module._non_persistent_buffers_set.discard(name)
        if name in registered:
            vars(module)[name] = value
    for name in numbers:
        # A tensor that a forward pass stored is what the original would hold too.
        if getattr(vars(module).get(name), "stands_for_number", False):
            vars(module)[name] = vars(module)[name].item()
