"""Attributes that `forward` writes.

Eager mode and torch.compile keep them on the module. An exported program has no module, so it keeps each in two *state
buffers*: one for the value, and a flag that says whether the program has written it yet. ONNX and jax keep nothing
from call to call; there the module is only put back as it was, so that no tracer stays on it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from rewriter.runtime.core.attributes import is_persistent_buffer, unalias
from rewriter.runtime.core.buffers import pin_buffers
from rewriter.runtime.core.internals import current_shape_env, is_exporting, outside_all_modes
from rewriter.runtime.core.tracers import is_tracing
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.dispatch import realize
from rewriter.runtime.emulation.number import Number, scalar_tensor
from rewriter.runtime.emulation.predicates import negate_truth, truth
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.structure import Proxy
from rewriter.runtime.fx.recording import fx_is_running

_VALUE_PREFIX, _WRITTEN_PREFIX, _TRACED_STATE = "_cell_", "_written_", "_traced_state"
# A buffer holds float64 as its bits, so that the module can move to a device without that dtype, such as MPS.
_BUFFER_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float64: torch.int64}
_exit_stacks: list[contextlib.ExitStack] = []
"""While a decorated method is traced, what remains to be done when the outermost one returns."""


@dataclasses.dataclass
class _StateEntry:
    """One attribute's state buffers, and what the call being exported has loaded from them."""

    value: torch.Tensor
    dtype: torch.dtype
    """The dtype of what `value` holds."""
    written: torch.Tensor | None
    """`None` for a persistent buffer, which is its own state buffer."""
    wide: torch.Tensor
    """What the attribute held on entry, before it was narrowed to a 16-bit dtype."""
    loaded: Any
    """The latest object on the module that `present` describes. Any other that is not `None` is simply set."""
    present: Any = True


@dataclasses.dataclass
class _TracedState:
    entries: dict[str, _StateEntry]
    examples: dict[str, Any]
    """What each attribute that starts unset holds after a call."""
    trial: Callable[[], dict[str, Any]] | None = None
    """Finds the `examples`. That takes a whole run, so it waits until they are needed."""
    buffers: Sequence[str] = ()
    """The names of the module's buffers after that run."""


def carry_state(module: torch.nn.Module, *patterns: str, tensors: Sequence[str] = ()) -> None:
    """Give `module` buffers in which an exported program keeps the attributes that match. Eager mode ignores them.

    `run_decompositions` accepts no other state. The numbers that match `tensors` will become tensors. They do so now,
    which spares a compiled model a recompile.
    """
    _make_tensors(module, _carried_names(module, tensors))
    for name in (name for name in _carried_names(module, patterns) if not is_persistent_buffer(module, name)):
        value, written = _new_state_buffers(getattr(module, name), module)
        vars(module).update({_VALUE_PREFIX + name: value, _WRITTEN_PREFIX + name: written})
        pin_buffers(module, _VALUE_PREFIX + name, _WRITTEN_PREFIX + name)


def _make_tensors(module: torch.nn.Module, names: Sequence[str]) -> None:
    for name in names:
        if isinstance(getattr(module, name, None), (Number, int, float)):
            setattr(module, name, scalar_tensor(getattr(module, name), _device_of(module)))
            getattr(module, name).stands_for_number = True


def _device_of(module: torch.nn.Module) -> Any:
    """Return the device of the module's tensors, or the CPU while it has no real ones."""
    tensor = next(itertools.chain(module.parameters(), module.buffers()), None)
    return "cpu" if tensor is None or tensor.is_meta else tensor.device


def stateful(
    *patterns: str,
    lazy: bool = False,
    apart: Sequence[str] = (),
    tensors: Sequence[str] = (),
    reads_submodule: bool = False,
) -> Callable[..., Any]:
    """Decorate a method that writes attributes, so that an exported program keeps those that match `patterns`.

    While tracing, the attributes stay on the module until the outermost method with this decorator returns.
    `lazy` says that one of them may be unset at first. After an eager call, those in `apart` go through `unalias`,
    and numbers in `tensors` become tensors again, so that a compiled call finds them as it left them.
    `reads_submodule` says that the method reads what a submodule has just written, which strict export cannot keep.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if reads_submodule and is_exporting():
                    raise Untraceable("strict export would read a submodule's old state; export with strict=False")
                if not (patterns and is_exporting()) or hasattr(self, _TRACED_STATE):
                    return method(self, *args, **kwargs)
                if lazy or [n for n in patterns if "*" not in n and not _has_state_buffer(self, n)]:
                    raise Untraceable("strict export would drop this module's state; export with strict=False")
                names = [name for name in patterns if is_persistent_buffer(self, name)]
                save = _load_state(self, _TracedState({}, {}), names)
                result = method(self, *args, **kwargs)
                save()
                return result
            if not is_tracing():
                _read_numbers(vars(self))
                result = method(self, *args, **kwargs)
                unalias(self, *apart)
                _make_tensors(self, tensors)
                return result
            if _TRACED_STATE in vars(self):
                return method(self, *args, **kwargs)
            if patterns and fx_is_running():
                raise Untraceable(f"an fx graph would not keep `{patterns[0]}` from one call to the next")
            return _run_traced(self, patterns, lazy, lambda: method(self, *args, **kwargs))

        return run

    return decorate


def _read_numbers(attributes: dict[str, Any]) -> None:
    """Replace the proxies that a compiled call has left among the attributes with real numbers, for an eager call."""
    attributes.update({name: value.real() for name, value in attributes.items() if isinstance(value, Number)})


def with_real_numbers(value: Any, seen: set[int]) -> Any:
    """Replace each number that a compiled call has left in `value`, in place where that can be changed."""
    if isinstance(value, Number):
        return value.real()
    if isinstance(value, tuple):
        return realize(value)
    if id(value) in seen or isinstance(value, (type, types.ModuleType, torch.Tensor)):
        return value
    seen.add(id(value))
    holder = value if isinstance(value, (dict, list, collections.deque)) else getattr(value, "__dict__", {})
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if (real := with_real_numbers(item, seen)) is not item:
            holder[key] = real
    return value


def _restorer(module: Any, is_deep: bool) -> Callable[[], None]:
    """Return a function that puts the module back as it is now, and with `is_deep` its submodules too."""
    parts = [vars(part) for part in (module.modules() if is_deep else [module])]
    tables = [*parts, *(value for part in parts for value in part.values() if type(value) in (dict, set))]
    saved = [(table, table.copy()) for table in tables]

    def restore() -> None:
        for table, entries in saved:
            table.clear()
            table.update(entries)

    return restore


def _run_traced(module: Any, patterns: Sequence[str], lazy: bool, call: Callable[[], Any]) -> Any:
    reset, names, state = _restorer(module, lazy), _carried_names(module, patterns), _TracedState({}, {})

    def trial() -> dict[str, Any]:
        """Find the shapes that state buffers need before their first read, in a run that leaves nothing behind."""
        resume = _restorer(module, True)
        reset()
        vars(module)[_TRACED_STATE] = _TracedState({}, {})
        with disable_proxy_modes_tracing(), current_shape_env().ignore_fresh_unbacked_symbols():
            _exit_stacks.append(contextlib.ExitStack())
            try:
                call()
            finally:
                _exit_stacks.pop()  # `resume` undoes the run.
        examples = {n: getattr(module, n) for n in _carried_names(module, patterns) if n not in names}
        state.buffers = list(module._buffers)
        resume()
        return examples

    with contextlib.ExitStack() as own:
        if not _exit_stacks:
            _exit_stacks.append(own)
            own.callback(_exit_stacks.pop)
        state.trial = trial if lazy and _keeps_state() else None
        _begin(module, state, names, reset)
        return call()


def _keeps_state() -> bool:
    return is_exporting() and not torch.onnx.is_in_onnx_export()


def _begin(module: Any, state: _TracedState, names: Sequence[str], reset: Callable[[], None]) -> None:
    _exit_stacks[-1].callback(reset)
    vars(module)[_TRACED_STATE] = state
    if _keeps_state():
        save = _load_state(module, state, names)
        _exit_stacks[-1].push(lambda error, *_: save() if error is None else None)


def _load_state(module: Any, state: _TracedState, names: Sequence[str]) -> Callable[[], None]:
    """Give the attributes the values in their state buffers. Return the function that saves them there again."""
    registered = [name[len(_VALUE_PREFIX) :] for name in module._buffers if name.startswith(_VALUE_PREFIX)]
    before = {name: getattr(module, name) for name in (*registered, *names)}
    for name, start in before.items():
        kept, written = _state_buffers(module, name, start)
        is_number = not isinstance(start, torch.Tensor)
        start = scalar_tensor(start, kept.device) if is_number else start
        value = _contents(kept, start)
        wide = value.clone() if written is None else torch.where(written, value, start.to(value.device, value.dtype))
        state.entries[name] = _StateEntry(
            kept, value.dtype, written, wide, Number(wide) if is_number else wide.to(start.dtype)
        )
        setattr(module, name, state.entries[name].loaded)

    def save() -> None:
        for name, entry in state.entries.items():
            _save(name, entry, getattr(module, name, None))
        for name, start in before.items():
            put_attribute(module, name, start)

    return save


def put_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, without a module's checks of what may take the place of a buffer or a parameter."""
    if name in getattr(owner, "_buffers", ()):
        owner._buffers[name] = value
    elif name in getattr(owner, "_parameters", ()):
        owner._parameters[name] = value
    else:
        setattr(owner, name, value)


def _save(name: str, entry: _StateEntry, value: Any) -> None:
    present = entry.present if value is entry.loaded else value is not None
    if value is None and entry.present is True:
        raise Untraceable(f"`{name}` is set to None for the next call, which an exported program cannot keep")
    if entry.written is not None:
        entry.written.copy_(scalar_tensor(present, entry.written.device) if isinstance(present, bool) else present)
    if value is None:
        return
    value = value if isinstance(value, torch.Tensor) else scalar_tensor(value, entry.value.device)
    if value.shape != entry.value.shape or _width(value.dtype)[0] > _width(entry.dtype)[0]:
        raise Untraceable(f"`{name}` changes its shape or type from call to call, which an exported program cannot")
    value = value.detach()
    entry.value.copy_(value.to(torch.float64).view(torch.int64) if _holds_bits(entry.value, entry.dtype) else value)


def _carried_names(module: Any, patterns: Sequence[str]) -> list[str]:
    inherited = {name: getattr(type(module), name, None) for name in patterns}
    return [
        name
        for name, value in {**inherited, **vars(module), **module._buffers}.items()
        if isinstance(value, (torch.Tensor, Number, int, float))
        and not name.startswith((_VALUE_PREFIX, _WRITTEN_PREFIX))
        and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    ]


def _has_state_buffer(module: Any, name: str) -> bool:
    return _VALUE_PREFIX + name in module._buffers or is_persistent_buffer(module, name)


def _state_buffers(module: Any, name: str, like: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    if is_persistent_buffer(module, name):
        return like, None
    if _VALUE_PREFIX + name in module._buffers:
        return module._buffers[_VALUE_PREFIX + name], module._buffers[_WRITTEN_PREFIX + name]
    return _new_state_buffers(like, module)


def _holds_bits(buffer: torch.Tensor, dtype: torch.dtype) -> bool:
    return buffer.dtype == torch.int64 and dtype.is_floating_point


def _contents(buffer: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the value in a state buffer that was made for `like`."""
    return buffer.clone().view(torch.float64) if _holds_bits(buffer, like.dtype) else buffer


def _new_state_buffers(like: Any, module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_number = not isinstance(like, torch.Tensor) or hasattr(like, "stands_for_number")
    like = like if isinstance(like, torch.Tensor) else scalar_tensor(like, None)
    shape = [int(size) for size in like.shape]
    own_device = "cpu" if like.is_meta else like.device
    device = _device_of(module) if is_number else own_device
    dtype = _BUFFER_DTYPES.get(like.dtype, like.dtype)
    with outside_all_modes():  # Real tensors, which export keeps as constants.
        return torch.zeros(shape, dtype=dtype, device=device), torch.zeros((), dtype=torch.bool, device=device)


def _traced_state_of(module: Any) -> _TracedState | None:
    return None if torch.compiler.is_dynamo_compiling() else getattr(module, _TRACED_STATE, None)


def is_unset(module: Any, name: str) -> Any:
    """Return whether the attribute is missing or `None`. Under export this is traced, as earlier calls decide it."""
    value, state = getattr(module, name, None), _traced_state_of(module)
    if state is None:
        return value is None
    if value is None and state.trial is not None:
        trial, state.trial = state.trial, None
        state.examples = trial()
    if value is None and name in state.examples and name not in state.entries:
        example = state.examples[name]
        kept, written = _new_state_buffers(example, module)
        like = example if isinstance(example, torch.Tensor) else scalar_tensor(example, kept.device)
        value = _contents(kept, like).to(like.dtype, copy=True)
        value = value if like is example else Number(value)
        state.entries[name] = _StateEntry(kept, like.dtype, written, value, value, written.clone())
        if name in state.buffers:
            module._buffers[name] = value  # `register_buffer` would reject a plain attribute of that name.
            module._non_persistent_buffers_set.add(name)
        else:
            setattr(module, name, value)
    entry = state.entries.get(name)
    return negate_truth(entry.present) if entry is not None and value is entry.loaded else value is None


def may_be_unset(owner: Any, name: str) -> bool:
    """Return whether the attribute is missing or `None`, or is so in some calls of an exported program."""
    return _read_attribute(owner, name)[1] is not True


def snapshot(owner: Any, *names: str, taken: Any = None) -> dict[str, Any]:
    """Save the attributes that a branch is about to write, for `rollback_unless`. `taken` is a result of `truth`."""
    if not torch.compiler.is_dynamo_compiling() and _exit_stacks and _TRACED_STATE not in vars(owner):
        if any(name.startswith(_VALUE_PREFIX) or name in names for name in getattr(owner, "_buffers", ())):
            kept = [name for name in names if is_persistent_buffer(owner, name)]
            _begin(owner, _TracedState({}, {}), kept, _restorer(owner, False))  # A submodule that the branch calls.
    if taken is not True:
        for name in names:
            is_unset(owner, name)  # Under export, this makes state buffers for an attribute that no call has set yet.
    return {name: _read_attribute(owner, name) for name in names}


def rollback_unless(taken: Any, owner: Any, before: dict[str, Any]) -> None:
    """Undo the writes since `snapshot` unless `taken`, a result of `truth`, holds: while tracing, by selection."""
    if taken is True:
        return
    for name, (old, was_set, wide) in before.items():
        new, is_set, _ = _read_attribute(owner, name)
        entry = _entry_of(owner, name)
        if (new is None) != (old is None) and (entry is None or entry.present is True):
            raise Untraceable(f"tensor values decide whether `{name}` is set, which a graph cannot keep on the module")
        if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.dtype != old.dtype:
            # A table that `.to(bfloat16)` narrowed is replaced by a wider one. The wider dtype holds both exactly.
            dtype = old.dtype if _width(old.dtype) > _width(new.dtype) else new.dtype
            new, old = new.to(dtype), wide.to(dtype)
        if new is None or old is None:
            value = old if new is None else new
        else:
            value = select(taken, new, old)
        if isinstance(value, Proxy) and not isinstance(value, Number):
            value = value.plain()
        if value is not None:
            put_attribute(owner, name, value)
        if entry is not None and entry.present is not True:
            entry.loaded, entry.present = getattr(owner, name), truth(select(taken, is_set, was_set))
            entry.wide = entry.loaded


def _width(dtype: torch.dtype) -> tuple[int, int]:
    return 2 if dtype.is_complex else int(dtype.is_floating_point), dtype.itemsize


def _entry_of(owner: Any, name: str) -> _StateEntry | None:
    state = _traced_state_of(owner)
    return None if state is None else state.entries.get(name)


def _read_attribute(owner: Any, name: str) -> tuple[Any, Any, Any]:
    """Return an attribute's value, whether it counts as set, and its value at full precision."""
    value, entry = getattr(owner, name, None), _entry_of(owner, name)
    if entry is not None and value is entry.loaded:
        return value, entry.present, entry.wide
    return value, value is not None, value
