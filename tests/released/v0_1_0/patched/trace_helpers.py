"""Helpers that rewritten code calls, from trace-rewriter. In eager mode each one is plain Python."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import (
    guard_scalar,
    has_free_unbacked_symbols,
    has_static_value,
    statically_known_true,
)
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack


def fx_is_running() -> bool:
    if torch.compiler.is_compiling() or not torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    return get_proxy_mode() is None  # `make_fx` raises the same flag, and traces real tensors.


class Untraceable(RuntimeError):
    """Raised while tracing, where the graph would not compute what the Python code does."""


class _Unbound:
    def __repr__(self) -> str:
        return "<a name that the branch taken did not bind>"


UNBOUND: Any = _Unbound()


class StandIn:
    """Holds, inside a graph, what eager code holds as a Python object. It exists only while tracing."""

    def parts(self) -> tuple[Any, ...]:
        """The constructor's arguments: tensors, constants, and containers or stand-ins of those."""
        raise NotImplementedError

    def plain(self) -> Any:
        """The nearest value that code which knows nothing of stand-ins can take."""
        raise NotImplementedError

    def as_test(self) -> Any:
        """A value with the same truth."""
        return self.plain()


class Constant:
    """Any object, as part of a layout. Two with equal keys do the same."""

    def __init__(self, key: Any, value: Any = None) -> None:
        self.key = key
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def is_decided_size(tensor: torch.Tensor, axis: int) -> bool:
    """Whether tensor values decide this size of a real tensor."""
    if not torch.compiler.is_compiling() or has_static_value(tensor.shape[axis]):
        return False
    return bool(has_free_unbacked_symbols(torch.empty(tensor.shape[axis], device="meta")))  # Dynamo takes no size.


def describe_size(size: Any, known: Sequence[Any], is_decided: bool = False) -> Any:
    """A constant from which `resolve_size` finds `size` again.

    A symbol that `known` cannot express is pinned, or gives `None` if tensor values decide it.
    """
    if has_static_value(size):
        return guard_scalar(size)
    places = [
        (i, axis) for i, item in enumerate(known) if isinstance(item, torch.Tensor) for axis in range(item.dim())
    ]
    for place in places:
        if statically_known_true(resolve_size((place,), known) == size):
            return (place,)
    for first in places:
        for second in places:
            if statically_known_true(resolve_size((first, second), known) == size):
                return (first, second)
    return None if is_decided else guard_scalar(size)


def resolve_size(description: Any, known: Sequence[Any]) -> Any:
    if isinstance(description, int):
        return description
    size = 1
    for index, axis in description:
        size = size * known[index].shape[axis]
    return size


def take_apart(value: Any, tensors: list[torch.Tensor], known: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Append the tensors in `value` to `tensors`, and return its layout. Other objects must be among `known`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if value is UNBOUND:
        return ("unbound",)
    if isinstance(value, (bool, float)):
        return ("constant", guard_scalar(value))
    if value is None or isinstance(value, (str, torch.dtype, torch.device, Constant)):
        return ("constant", value)
    if isinstance(value, (int, torch.SymInt)):
        return ("size", describe_size(value, known))
    if isinstance(value, StandIn):
        return ("spread", type(value), tuple([take_apart(part, tensors, known) for part in value.parts()]))
    if isinstance(value, (tuple, list)):
        style = "spread" if hasattr(type(value), "_fields") else "sequence"
        return (style, type(value), tuple([take_apart(item, tensors, known) for item in value]))
    if isinstance(value, dict):
        return ("mapping", type(value), tuple([take_apart(v, tensors, known) for v in value.values()]), tuple(value))
    if hasattr(type(value), "__dataclass_fields__") and not any([item is value for item in known]):  # noqa: C419
        names = tuple(type(value).__dataclass_fields__)
        return ("mapping", type(value), tuple([take_apart(getattr(value, n), tensors, known) for n in names]), names)
    for index, item in enumerate(known):
        if type(item) is type(value) and item is value:
            return ("known", index)
    raise Untraceable(f"a {type(value).__name__} cannot leave a branch or a loop that depends on tensor values")


def put_together(layout: tuple[Any, ...], tensors: list[torch.Tensor], known: Sequence[Any] = ()) -> Any:
    """Undo `take_apart`, consuming `tensors` from the front."""
    style = layout[0]
    if style == "tensor":
        return tensors.pop(0)
    if style == "unbound":
        return UNBOUND
    if style == "constant":
        return layout[1]
    if style == "size":
        return resolve_size(layout[1], known)
    if style == "known":
        return known[layout[1]]
    children = [put_together(child, tensors, known) for child in layout[2]]
    if style == "mapping":
        items = dict(zip(layout[3], children, strict=True))
        return items if layout[1] is dict else layout[1](**items)
    return layout[1](*children) if style == "spread" else layout[1](children)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`torch.cond` and `torch.while_loop` reject aliases, and arms whose results differ in strides."""
    return tensor.clone(memory_format=torch.contiguous_format)


# Looked up once: eager mode asks at every helper.
_jit_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


def jax_environment() -> Any:
    """The torchax environment that runs this call, or `None`."""
    if torch.compiler.is_compiling() or not _dispatch_modes():
        return None
    for mode in _get_current_dispatch_mode_stack():
        if type(mode).__module__.startswith("torchax."):
            return mode.env
    return None


def under_jax() -> bool:
    return jax_environment() is not None


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, ONNX export, torch.jit.trace, torch.fx or torchax runs this call."""
    if torch.compiler.is_compiling() or _jit_is_tracing() or is_fx_symbolic_tracing():
        return True
    return _dispatch_modes() > 0 and under_jax()


def is_abstract(value: Any) -> bool:
    """Whether `value` is a tensor whose contents Python cannot read, or must not bake into a trace."""
    if not isinstance(value, torch.Tensor):
        return not torch.compiler.is_compiling() and isinstance(value, torch.fx.Proxy)
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return hasattr(type(value), "jax") and isinstance(value.jax(), sys.modules["jax"].core.Tracer)


class PinnedBuffers:
    """Stands in for a module's `_apply`, through which `.to()` reaches buffers."""

    def __init__(self, module: torch.nn.Module, names: tuple[str, ...]) -> None:
        self.module = module
        self.names = names

    def register(self) -> None:
        for name in self.names:
            if type(vars(self.module).get(name)) is torch.Tensor:
                self.module.register_buffer(name, vars(self.module).pop(name), persistent=False)

    def __call__(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.register()
        buffers = self.module._buffers
        kept = {name: buffers[name] for name in self.names if buffers.get(name) is not None}
        result = type(self.module)._apply(self.module, convert, *args, **kwargs)
        for name, tensor in kept.items():
            # A real tensor stays off the meta device: no checkpoint holds its values, so nothing could refill it.
            buffers[name] = tensor if tensor.is_meta or buffers[name].is_meta else tensor.to(buffers[name].device)
        return result


def pin_buffers(module: torch.nn.Module, *names: str) -> None:
    """Turn plain tensor attributes into non-persistent buffers that keep their values and their dtype."""
    earlier = vars(module).get("_apply")
    pinned = PinnedBuffers(module, (*earlier.names, *names) if isinstance(earlier, PinnedBuffers) else names)
    vars(module)["_apply"] = pinned
    # `from_pretrained` builds on the meta device and then overwrites each such buffer with uninitialised memory.
    # There the attributes stay plain until the module is first moved.
    if not torch.empty(0).is_meta:
        pinned.register()


Arm = Callable[..., Any]
# Only tensors leave an arm, and dynamo discards an arm's side effects. It does run the functions below for real, under
# its own lock, so constants about a result are filed here and travel as a ticket.
_TICKETS: dict[str, str] = {}
_LAST_TICKET = [""]
_JAX_BRANCHES = itertools.count()


class _Filed:
    """Holds each description under its ticket. Dynamo reads attributes afresh, where it would snapshot a dict."""


@torch.compiler.assume_constant_result
def _file_away(description: tuple[Any, ...]) -> str:
    ticket = _LAST_TICKET[0] = _TICKETS.setdefault(f"{description!r} {hash(description)}", f"result{len(_TICKETS)}")
    if not hasattr(_Filed, ticket):
        setattr(_Filed, ticket, description)
    return ticket


@torch.compiler.assume_constant_result
def _rejoin_attribute_writes() -> bool:
    """Keep one record of attribute writes for the frame that dynamo is tracing.

    After each arm, torch 2.13 goes on with a copy of that record, while objects that it has already looked into keep
    writing to the old one. A later `self.x = ...` would be lost without an error.
    """
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if translator is not None:
        output = translator.output
        first = vars(output).setdefault("first_side_effects", output.side_effects)
        vars(first).update(vars(output.side_effects))
        output.side_effects = first
    return True


def _rejoined(function: Arm) -> Arm:
    def run(*args: Any) -> Any:
        _rejoin_attribute_writes()
        result = function(*args)
        _rejoin_attribute_writes()
        return result

    return run


def _torch_cond(taken: Any, if_true: Arm, if_false: Arm) -> Any:
    return _rejoined(torch.cond)(taken, _rejoined(if_true), _rejoined(if_false), ())


def _leaving(tensors: list[torch.Tensor], taken: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensors, as they can leave an arm."""
    kinds = [tensor.is_floating_point() for tensor in tensors]
    if any(kinds) and not all(kinds) and _has_backward():
        # torch.cond has no backward for a mix of float and other results, so the others pass for floats, bit for bit.
        tensors = [t if t.is_floating_point() else t.to(torch.int64).view(torch.float64) for t in tensors]
    return tuple([private_copy(tensor) for tensor in tensors or [taken]])


def _arrived(result: dict[Any, Any], operands: Sequence[Any]) -> Any:
    ((ticket, arrived),) = result.items()
    layout, dtypes, axes = getattr(_Filed, ticket)[:3]
    tensors = [
        tensor if tensor.dtype == dtype else tensor.detach().view(torch.int64).to(dtype)
        for tensor, dtype in zip(arrived, dtypes, strict=False)
    ]
    for place, axis in enumerate(axes):
        tensors[place] = private_copy(tensors[place].movedim(0, axis)) if axis else tensors[place]
    return put_together(layout, tensors, operands)


def _has_backward() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def _handed_over(operands: Sequence[Any]) -> Callable[[], list[Any]]:
    """A function that gives the operands inside an arm.

    `torch.cond` rejects operands that share memory, and those that it keeps for backward must not change. Inductor
    compiles an arm for the strides of the trace, but may give its operands others. So they enter as vectors.
    """
    tensors = {place: item for place, item in enumerate(operands) if isinstance(item, torch.Tensor)}
    shapes = {place: tuple(tensor.shape) for place, tensor in tensors.items() if _may_be_laid_out_anew(tensor)}
    for place, tensor in list(tensors.items()):
        if place in shapes or _has_backward():
            tensors[place] = private_copy(tensor).flatten() if place in shapes else private_copy(tensor)
        elif len(tensors) > 1:
            tensors[place] = tensor.clone()

    def inside() -> list[Any]:
        given = [tensors.get(place, item) for place, item in enumerate(operands)]
        return [_entering(item.view(shapes[place]) if place in shapes else item) for place, item in enumerate(given)]

    return inside


def _may_be_laid_out_anew(tensor: torch.Tensor) -> bool:
    if tensor.dim() < 2 or not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    return not any([is_decided_size(tensor, axis) for axis in range(tensor.dim())])  # noqa: C419


def _entering(item: Any) -> Any:
    """An operand whose gradient is contiguous: `torch.cond` needs the same strides from both arms."""
    if isinstance(item, torch.Tensor) and item.requires_grad and _has_backward():
        return (item.flatten() * 1).view(item.shape)
    return item


def run_either(taken: Any, if_true: Arm, if_false: Arm, operands: Sequence[Any]) -> Any:
    """Run one of two arms whose results have the same structure, dtypes and ranks."""
    if (environment := jax_environment()) is not None:
        return _jax_cond(environment, taken, if_true, if_false, operands)
    inside = _handed_over(operands)

    def run(arm: Arm) -> dict[Any, Any]:
        tensors: list[torch.Tensor] = []
        layout = take_apart(arm(*inside()), tensors, operands)
        # The ticket is a dictionary key, so torch.cond itself rejects arms that disagree on the layout.
        return {_file_away((layout, tuple([tensor.dtype for tensor in tensors]), ())): _leaving(tensors, taken)}

    return _arrived(_torch_cond(taken, lambda: run(if_true), lambda: run(if_false)), operands)


def _jax_arrays(environment: Any, tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [t.jax() if hasattr(type(t), "jax") else environment.t2j_copy(t) for t in tensors]


def _jax_cond(environment: Any, taken: Any, if_true: Arm, if_false: Arm | None, operands: Sequence[Any]) -> Any:
    jax = sys.modules["jax"]
    # Rotating the key would leave a tracer in torchax's environment, and the next `jax.jit` would fail on it.
    key = jax.random.fold_in(environment.prng_key, next(_JAX_BRANCHES))
    layouts: list[Any] = []
    shapes: list[Any] = []

    def run(arm: Arm) -> list[Any]:
        tensors: list[torch.Tensor] = []
        with environment.override_property(prng=key):  # A key split inside the arm must not outlive it.
            layouts.append(take_apart(arm(*operands), tensors, operands))
        if layouts[-1] != layouts[0]:
            raise Untraceable("the two sides of a branch on tensor values give results of different structure")
        arrays = _jax_arrays(environment, tensors)
        shapes[:] = [(array.shape, array.dtype) for array in arrays]
        return arrays

    def fill_in() -> list[Any]:
        if not layouts:
            jax.eval_shape(lambda: run(if_true))
        return [jax.numpy.ones(shape, dtype) for shape, dtype in shapes]

    arrays = jax.lax.cond(taken.jax(), lambda: run(if_true), fill_in if if_false is None else lambda: run(if_false))
    return put_together(layouts[0], environment.j2t_iso(arrays), operands)


class Number:
    """While tracing, a number that tensor values decide is just its 0-d tensor."""

    def __new__(cls, tensor: torch.Tensor) -> Any:
        return tensor


def scalar_tensor(value: Any, device: Any) -> torch.Tensor:
    """A Python number or a `Number` as a 0-d tensor that loses none of its precision."""
    if isinstance(value, Number):
        return value.tensor
    if isinstance(value, (float, torch.SymFloat)):
        if torch.compiler.is_exporting() and isinstance(value, float) and 1e-20 < abs(value) < 1e30:
            pieces = [torch.full((), piece, dtype=torch.float64, device=device) for piece in _float32_pieces(value)]
            return sum(pieces[1:], pieces[0])
        return torch.full((), value, dtype=torch.float64, device=device)
    return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else torch.int64, device=device)


def _float32_pieces(value: float) -> list[float]:
    """Numbers that add up to `value`, and that float32 holds exactly: ONNX export rounds every scalar to float32."""
    pieces = []
    while value != 0:
        scaled = value * (2**29 + 1)
        pieces.append(scaled - (scaled - value))
        value -= pieces[-1]
    return pieces


def truth(test: Any) -> Any:
    """`bool(test)`, or a 0-d bool tensor where the value cannot be read."""
    if is_abstract(test):
        return (test if test.dtype == torch.bool else test != 0).reshape(())
    return True if test else False


def opposite(taken: Any) -> Any:
    return not taken if isinstance(taken, bool) else torch.logical_not(taken)


def negate(test: Any) -> Any:
    """`not test`."""
    return opposite(truth(test))


def holds(test: Any, message: str) -> bool:
    """`bool(test)`. Where that cannot be read, the graph asserts it, and the answer is `True`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return taken
    if not under_jax():
        torch._assert_async(taken, message)
    return True


def rejects(test: Any, message: str) -> bool:
    """`bool(test)`. Where that cannot be read, the graph asserts the opposite, and the answer is `False`."""
    taken = truth(test)
    return taken if isinstance(taken, bool) else not holds(opposite(taken), message)


def select(test: Any, a: Any, b: Any) -> Any:
    """`a if test else b`. While tracing, each pair of tensors goes through `torch.where`."""
    taken = truth(test)
    if isinstance(taken, bool):
        return a if taken else b
    if a is UNBOUND or b is UNBOUND:
        return b if a is UNBOUND else a
    if type(a) in (tuple, list) and type(a) is type(b) and len(a) == len(b):
        return type(a)([select(taken, x, y) for x, y in zip(a, b, strict=True)])
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return _merge_tensors(taken, a, b)
    if type(a) is type(b) and a == b:
        return a
    a, b = [torch.full((), n, device=taken.device) if isinstance(n, (int, torch.SymInt)) else n for n in (a, b)]
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        raise Untraceable(f"tensor values choose between a {type(a).__name__} and a {type(b).__name__} that differ")
    return _merge_tensors(taken, a, b)


def _merge_tensors(taken: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # torch.where would promote and broadcast, and so hand one side a tensor that it never had.
    if a.dtype != b.dtype or a.shape != b.shape:
        raise Untraceable("tensor values choose between tensors that differ in dtype or shape")
    if under_jax():
        a, b = a.to(taken.device), b.to(taken.device)
    return (taken & a) | (~taken & b) if a.dtype == torch.bool else torch.where(taken, a, b)


def cond(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """Run one of two functions: under `torch.cond` when compiling, and `jax.lax.cond` under torchax."""
    taken = truth(test)
    if isinstance(taken, bool):
        return if_true(*operands) if taken else if_false(*operands)
    if torch.compiler.is_compiling() or under_jax():
        return run_either(taken, if_true, if_false, operands)
    raise Untraceable("this tracer cannot record a branch on tensor values")


def both(first: Any, second: Callable[[], Any]) -> Any:
    """The truth of `first and second()`."""
    taken = truth(first)
    if isinstance(taken, bool):
        return second() if taken else False
    other = truth(second())
    return (taken if other else False) if isinstance(other, bool) else taken & other


_CELL, _WRITTEN, _SESSION = "_cell_", "_written_", "_traced_state"


@dataclasses.dataclass
class _Cell:
    value: torch.Tensor
    written: torch.Tensor | None
    """`None` for a persistent buffer, which is its own cell."""
    wide: torch.Tensor
    """What the attribute held on entry, before it was narrowed to a 16-bit dtype."""
    loaded: Any
    """The latest object on the module that `present` describes. Any other that is not `None` is simply set."""
    present: Any = True


@dataclasses.dataclass
class _Session:
    cells: dict[str, _Cell]
    examples: dict[str, Any]
    """What each attribute that starts unset holds after a call."""
    trial: Callable[[], dict[str, Any]] | None = None
    """Finds the `examples`. That takes a whole run, so it waits until they are needed."""


def carry_state(module: torch.nn.Module, *patterns: str, tensors: Sequence[str] = ()) -> None:
    """Give `module` cells for the attributes that match, as buffers: `run_decompositions` accepts no other state.

    The numbers that match `tensors` will become tensors. They do so now, which spares a compiled model a recompile.
    """
    for name in _carried_names(module, tensors):
        if not isinstance(getattr(module, name), torch.Tensor):
            setattr(module, name, scalar_tensor(getattr(module, name), "cpu"))
            getattr(module, name).stands_for_number = True
    for name in (name for name in _carried_names(module, patterns) if not _is_persistent(module, name)):
        value, written = _new_cell(getattr(module, name))
        vars(module).update({_CELL + name: value, _WRITTEN + name: written})
        pin_buffers(module, _CELL + name, _WRITTEN + name)


def set_apart(module: Any, *names: str) -> None:
    """Make each of these tensors an object of its own. Dynamo compiles again when two attributes stop being one."""
    for name in names:
        table = module._buffers if name in module._buffers else vars(module)
        if type(table.get(name)) is torch.Tensor and not table[name].requires_grad:
            table[name] = table[name].detach()


def stateful(*patterns: str, lazy: bool = False, apart: Sequence[str] = ()) -> Callable[..., Any]:
    """Decorate a method that writes attributes. Those that match `patterns` matter to the next call.

    `lazy` says that one of them may be unset at first. Those in `apart` go through `set_apart` after an eager call.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if not (patterns and torch.compiler.is_exporting()):
                    return method(self, *args, **kwargs)
                if lazy or [n for n in patterns if "*" not in n and not _has_buffer_cell(self, n)]:
                    raise Untraceable("strict export would drop this module's state; export with strict=False")
                names = [name for name in patterns if _is_persistent(self, name)]
                return _run_with_cells(self, _Session({}, {}), names, lambda: method(self, *args, **kwargs))
            if not is_tracing():
                result = method(self, *args, **kwargs)
                set_apart(self, *apart)
                return result
            if _SESSION in vars(self):
                return method(self, *args, **kwargs)
            if patterns and fx_is_running():
                raise Untraceable(f"an fx graph would not keep `{patterns[0]}` from one call to the next")
            return _run_traced(self, patterns, lazy, lambda: method(self, *args, **kwargs))

        return run

    return decorate


def _restorer(module: Any, is_deep: bool) -> Callable[[], None]:
    """Puts the module back as it is now. With `is_deep`, its submodules too: a trial run must leave nothing there."""
    parts = [vars(part) for part in (module.modules() if is_deep else [module])]
    tables = [*parts, *(value for part in parts for value in part.values() if type(value) is dict)]
    saved = [(table, dict(table)) for table in tables]

    def restore() -> None:
        for table, entries in saved:
            table.clear()
            table.update(entries)

    return restore


def _run_traced(module: Any, patterns: Sequence[str], lazy: bool, call: Callable[[], Any]) -> Any:
    reset, names, session = _restorer(module, lazy), _carried_names(module, patterns), _Session({}, {})

    def trial() -> dict[str, Any]:
        """A cell needs its shape before the first read: a run that records nothing finds it."""
        resume = _restorer(module, True)
        reset()
        vars(module)[_SESSION] = _Session({}, {})
        mode = torch._guards.detect_fake_mode()
        with disable_proxy_modes_tracing(), mode.shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[union-attr]
            call()
        examples = {n: getattr(module, n) for n in _carried_names(module, patterns) if n not in names}
        resume()
        return examples

    try:
        vars(module)[_SESSION] = session
        if not torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export():
            return call()
        session.trial = trial if lazy else None
        return _run_with_cells(module, session, names, call)
    finally:
        reset()


def _run_with_cells(module: Any, session: _Session, names: Sequence[str], call: Callable[[], Any]) -> Any:
    registered = [name[len(_CELL) :] for name in module._buffers if name.startswith(_CELL)]
    before = {name: getattr(module, name) for name in (*registered, *names)}
    for name, start in before.items():
        value, written = _cell_of(module, name, start)
        is_number = not isinstance(start, torch.Tensor)
        start = scalar_tensor(start, value.device) if is_number else start
        wide = value.clone() if written is None else torch.where(written, value, start.to(value.device, value.dtype))
        session.cells[name] = _Cell(value, written, wide, Number(wide) if is_number else wide.to(start.dtype))
        setattr(module, name, session.cells[name].loaded)
    result = call()
    for name, cell in session.cells.items():
        _save(name, cell, getattr(module, name, None))
    for name, start in before.items():
        put_attribute(module, name, start)
    return result


def put_attribute(owner: Any, name: str, value: Any) -> None:
    """`setattr`, without a module's checks of what may take the place of a buffer or a parameter."""
    if name in getattr(owner, "_buffers", ()):
        owner._buffers[name] = value
    elif name in getattr(owner, "_parameters", ()):
        owner._parameters[name] = value
    else:
        setattr(owner, name, value)


def _save(name: str, cell: _Cell, value: Any) -> None:
    present = cell.present if value is cell.loaded else value is not None
    if value is None and cell.present is True:
        raise Untraceable(f"`{name}` is set to None for the next call, which an exported program cannot keep")
    if cell.written is not None:
        cell.written.copy_(scalar_tensor(present, cell.written.device) if isinstance(present, bool) else present)
    if value is None:
        return
    value = value if isinstance(value, torch.Tensor) else scalar_tensor(value, cell.value.device)
    if value.shape != cell.value.shape or (value.is_floating_point() and not cell.value.is_floating_point()):
        raise Untraceable(f"`{name}` changes its shape or type from call to call, which an exported program cannot")
    cell.value.copy_(value.detach())


def _carried_names(module: Any, patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name, value in {**vars(module), **module._buffers}.items()
        if isinstance(value, (torch.Tensor, Number, int, float))
        and not name.startswith((_CELL, _WRITTEN))
        and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    ]


def _is_persistent(module: Any, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def _has_buffer_cell(module: Any, name: str) -> bool:
    return _CELL + name in module._buffers or _is_persistent(module, name)


def _cell_of(module: Any, name: str, like: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    if _is_persistent(module, name):
        return like, None
    if _CELL + name in module._buffers:
        return module._buffers[_CELL + name], module._buffers[_WRITTEN + name]
    return _new_cell(like)


def _new_cell(like: Any) -> tuple[torch.Tensor, torch.Tensor]:
    like = like if isinstance(like, torch.Tensor) else scalar_tensor(like, "cpu")
    shape, device = [int(size) for size in like.shape], "cpu" if like.is_meta else like.device
    dtype = torch.float32 if like.dtype in (torch.float16, torch.bfloat16) else like.dtype
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # Real tensors, which export keeps as constants.
        return torch.zeros(shape, dtype=dtype, device=device), torch.zeros((), dtype=torch.bool, device=device)


def _session_of(module: Any) -> _Session | None:
    return None if torch.compiler.is_dynamo_compiling() else getattr(module, _SESSION, None)


def is_unset(module: Any, name: str) -> Any:
    """Whether the attribute is missing or `None`. In an exported program, earlier calls decide that."""
    value, session = getattr(module, name, None), _session_of(module)
    if session is None:
        return value is None
    if value is None and session.trial is not None:
        trial, session.trial = session.trial, None
        session.examples = trial()
    if value is None and name in session.examples and name not in session.cells:
        example = session.examples[name]
        kept, written = _new_cell(example)
        value = kept.to(example.dtype, copy=True) if isinstance(example, torch.Tensor) else Number(kept.clone())
        session.cells[name] = _Cell(kept, written, value, value, written.clone())
        setattr(module, name, value)
    cell = session.cells.get(name)
    return opposite(cell.present) if cell is not None and value is cell.loaded else value is None


def snapshot(owner: Any, *names: str, taken: Any = None) -> dict[str, Any]:
    """The attributes that a branch is about to write, for `commit`. `taken` is the branch's result of `truth`."""
    for name in () if taken is True else names:
        is_unset(owner, name)  # In an exported program, this gives a cell to an attribute that no call has set yet.
    return {name: _held(owner, name) for name in names}


def commit(taken: Any, owner: Any, before: dict[str, Any]) -> None:
    """Undo the writes since `snapshot` where `taken`, a result of `truth`, does not hold."""
    if taken is True:
        return
    for name, (old, was_set, wide) in before.items():
        new, is_set, _ = _held(owner, name)
        cell = _cell_in_use(owner, name)
        if (new is None) != (old is None) and (cell is None or cell.present is True):
            raise Untraceable(f"tensor values decide whether `{name}` is set, which a graph cannot keep on the module")
        if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.dtype != old.dtype:
            # A table that `.to(bfloat16)` narrowed is replaced by a wider one. The wider dtype holds both exactly.
            dtype = old.dtype if _width(old) > _width(new) else new.dtype
            new, old = new.to(dtype), wide.to(dtype)
        value = old if new is None else new if old is None else select(taken, new, old)
        if isinstance(value, StandIn) and not isinstance(value, Number):
            value = value.plain()
        if value is not None:
            put_attribute(owner, name, value)
        if cell is not None and cell.present is not True:
            cell.loaded, cell.present = getattr(owner, name), truth(select(taken, is_set, was_set))
            cell.wide = cell.loaded


def _width(tensor: torch.Tensor) -> tuple[bool, int]:
    return tensor.is_floating_point(), tensor.dtype.itemsize


def _cell_in_use(owner: Any, name: str) -> _Cell | None:
    session = _session_of(owner)
    return None if session is None else session.cells.get(name)


def _held(owner: Any, name: str) -> tuple[Any, Any, Any]:
    """An attribute's value, whether it counts as set, and its value at full precision."""
    value, cell = getattr(owner, name, None), _cell_in_use(owner, name)
    if cell is not None and value is cell.loaded:
        return value, cell.present, cell.wide
    return value, value is not None, value
