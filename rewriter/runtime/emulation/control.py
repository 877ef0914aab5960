"""Control flow inside a graph, for each tracer. Every function here takes a traced predicate."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.branches import (
    as_floats,
    as_jax_array,
    from_floats,
    has_backward,
    is_differentiable,
    is_static,
    keeping_writes,
    lifted_cond,
    private_copy,
)
from rewriter.runtime.core.internals import is_exporting, is_nonstrict_export
from rewriter.runtime.core.literals import rebuild_literals
from rewriter.runtime.core.tracers import jax_environment
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.structure import (
    Flagged,
    describe_size,
    is_unbacked_dim,
    put_together,
    resolve_size,
    take_apart,
)

Arm = Callable[..., Any]

# Only tensors leave an arm, and dynamo discards an arm's side effects. It does run the functions below for real, under
# its own lock, so a description of each result is registered here, and only its key leaves the arm.
_KEYS: dict[str, str] = {}
_LAST_KEY = [""]
_JAX_BRANCHES = itertools.count()


class _Descriptions:
    """Holds each description under its key. Dynamo reads attributes afresh, where it would snapshot a dict."""


@torch.compiler.assume_constant_result
def _register(description: tuple[Any, ...]) -> str:
    key = _LAST_KEY[0] = _KEYS.setdefault(f"{description!r} {hash(description)}", f"result{len(_KEYS)}")
    if not hasattr(_Descriptions, key):
        setattr(_Descriptions, key, description)
    return key


@torch.compiler.assume_constant_result
def _last_key() -> str:
    return _LAST_KEY[0]


def _as_arm_outputs(tensors: list[torch.Tensor], taken: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Copy the tensors into a form that an arm of `torch.cond` may return."""
    if has_backward() and any([is_differentiable(tensor) for tensor in tensors]):
        tensors = [as_floats(tensor) for tensor in tensors]
    return tuple([private_copy(tensor) for tensor in tensors or [taken]])


def _register_gradients(tensors: list[torch.Tensor], other_arm: str | None = None) -> None:
    """Register which results need gradients in either arm: `torch.cond` makes all of them require one."""
    needed = [tensor.requires_grad for tensor in tensors]
    others = () if other_arm is None else getattr(_Descriptions, other_arm)
    _register(tuple([own or place < len(others) and others[place] for place, own in enumerate(needed)]))


def _from_arm_outputs(result: dict[Any, Any], operands: Sequence[Any], needs_gradient: Sequence[bool] | None) -> Any:
    ((key, arrived),) = result.items()
    layout, dtypes, axes = getattr(_Descriptions, key)[:3]
    tensors = [from_floats(tensor, dtype) for tensor, dtype in zip(arrived[: len(dtypes)], dtypes, strict=True)]
    if needs_gradient is not None:  # A result may be kept as state, which must not join the autograd graph.
        tensors = [t if needed else t.detach() for t, needed in zip(tensors, needs_gradient, strict=True)]
    for place, axis in enumerate(axes):
        tensors[place] = private_copy(tensors[place].movedim(0, axis)) if axis else tensors[place]
    return put_together(layout, tensors, operands)


def _arm_inputs(operands: Sequence[Any]) -> Callable[[], list[Any]]:
    """Return a function that gives the operands inside an arm.

    `torch.cond` rejects operands that share memory, and those that it keeps for backward must not change. Inductor
    compiles an arm for the strides of the trace, but may give its operands others. So they enter as vectors.
    """
    tensors = {place: item for place, item in enumerate(operands) if isinstance(item, torch.Tensor)}
    shapes = {place: tuple(tensor.shape) for place, tensor in tensors.items() if _may_get_other_strides(tensor)}
    for place, tensor in list(tensors.items()):
        if place in shapes or has_backward():
            tensors[place] = private_copy(tensor).flatten() if place in shapes else private_copy(tensor)
        elif len(tensors) > 1 or (len(operands) > 1 and tensor._base is not None):
            tensors[place] = tensor.clone()
    given = [tensors[place] if place in tensors else _without_views(item) for place, item in enumerate(operands)]
    # Inside an arm export takes even static sizes for dynamic.
    shapes |= {place: tuple(t.shape) for place, t in tensors.items() if is_static(tuple(t.shape))}
    # Nor does it know there which dynamic sizes are equal.
    dynamic = [place for place in tensors if place not in shapes] if is_nonstrict_export() else []
    sizes = [_register(tuple([describe_size(n, operands) for n in operands[place].shape])) for place in dynamic]

    def inside() -> list[Any]:
        for place, key in zip(dynamic, sizes, strict=True):
            for axis, description in enumerate(getattr(_Descriptions, key)):
                for tensor in (operands[place], tensors[place]):
                    torch._check(tensor.shape[axis] == resolve_size(description, operands))
        return [
            _with_contiguous_gradient(item.view(shapes[place]) if place in shapes else item)
            for place, item in enumerate(given)
        ]

    return inside


def _without_views(value: Any) -> Any:
    """Return `value` with a copy in place of each view that it holds."""
    if isinstance(value, torch.Tensor):
        return value if value._base is None else private_copy(value)
    if isinstance(value, Flagged):
        return type(value)(*[_without_views(part) for part in value.parts()])
    if type(value) in (tuple, list, dict):
        return type(value)([_without_views(item) for item in (value.items() if isinstance(value, dict) else value)])
    return value


def _may_get_other_strides(tensor: torch.Tensor) -> bool:
    if tensor.dim() < 2 or not torch.compiler.is_dynamo_compiling() or is_exporting():
        return False
    return not any([is_unbacked_dim(tensor, axis) for axis in range(tensor.dim())])


def _with_contiguous_gradient(item: Any) -> Any:
    """Make the gradient of an operand contiguous: `torch.cond` needs the same strides from both arms."""
    if isinstance(item, torch.Tensor) and item.requires_grad and has_backward():
        return (item.flatten() * 1).view(item.shape)
    return item


def run_either(taken: Any, if_true: Arm, if_false: Arm, operands: Sequence[Any]) -> Any:
    """Run one of two arms whose results have the same structure, dtypes and ranks."""
    if (environment := jax_environment()) is not None:
        return _jax_cond(environment, taken, if_true, if_false, operands)
    inside = _arm_inputs(operands)

    def run(arm: Arm, other_arm: str | None = None) -> dict[Any, Any]:
        tensors: list[torch.Tensor] = []
        layout = take_apart(arm(*inside()), tensors, operands)
        # With the key in a dict, torch.cond itself rejects arms that disagree on the layout.
        key = _register((layout, tuple([tensor.dtype for tensor in tensors]), ()))
        if has_backward():
            _register_gradients(tensors, other_arm)
        return {key: _as_arm_outputs(tensors, taken)}

    result = lifted_cond(taken, lambda: run(if_true), lambda: run(if_false, _last_key()))
    return _from_arm_outputs(result, operands, getattr(_Descriptions, _last_key()) if has_backward() else None)


def can_run_in_place_arms(operands: Sequence[Any], mutates: Sequence[int]) -> bool:
    """Return whether `run_in_place_arms` applies: nothing needs gradients, and no two are views of one tensor."""
    if not torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    roots = [item if item._base is None else item._base for item in operands if isinstance(item, torch.Tensor)]
    shared = [root for place, root in enumerate(roots) for other in roots[:place] if root is other]
    nested = [item for item in operands if isinstance(item, (tuple, list, dict))]
    return not shared and not nested and all([isinstance(operands[place], torch.Tensor) for place in mutates])


def run_in_place_arms(taken: Any, if_true: Arm, if_false: Arm, operands: Sequence[Any], mutates: Sequence[int]) -> Any:
    """Run one of two arms that only change tensors in place, and return the new values. Each is copied just once.

    A loop over experts runs one such branch for each, and further copies would cost as much as the experts do.
    """

    def run(arm: Arm) -> tuple[torch.Tensor, ...]:
        copies = [private_copy(item) if place in mutates else item for place, item in enumerate(operands)]
        arm(*copies)
        return tuple([copies[place] for place in mutates])

    return lifted_cond(taken, lambda: run(if_true), lambda: run(if_false))


def run_if(taken: Any, arm: Arm, operands: Sequence[Any]) -> Any:
    """Run `arm` where `taken` holds. Elsewhere the result has the same layout, and tensors full of ones."""
    if (environment := jax_environment()) is not None:
        return _jax_cond(environment, taken, arm, None, operands)
    if not torch.compiler.is_compiling():
        return arm(*operands)  # torch.fx and torch.jit.trace have no control flow.
    inside = _arm_inputs(operands)

    def run() -> dict[Any, Any]:
        tensors: list[torch.Tensor] = []
        layout = take_apart(arm(*inside()), tensors, operands)
        shapes = [_placeholder_shape(tensor, operands) for tensor in tensors]
        tensors = [
            _with_placeholder_sizes(tensor, shape, operands) for tensor, shape in zip(tensors, shapes, strict=True)
        ]
        axes = tuple([_leading_axis(tensor, shape) for tensor, shape in zip(tensors, shapes, strict=True)])
        tensors = [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in zip(tensors, axes, strict=True)]
        places = tuple([(tensor.device, _placeholder_shape(tensor, operands)) for tensor in tensors])
        dtypes = tuple([tensor.dtype for tensor in tensors])
        needs_gradient = tuple([tensor.requires_grad for tensor in tensors]) if has_backward() else None
        tensors = [t.flatten() if _leaves_flat(shape) else t for t, (_, shape) in zip(tensors, places, strict=True)]
        return {_register((layout, dtypes, axes, places, needs_gradient)): _as_arm_outputs(tensors, taken)}

    def fill_in() -> dict[Any, Any]:
        key = _last_key()  # torch.cond has just traced `run`.
        _, dtypes, _, places, _ = getattr(_Descriptions, key)
        tensors = [
            torch.ones([2 if n is None else resolve_size(n, operands) for n in shape], dtype=dtype, device=device)
            for dtype, (device, shape) in zip(dtypes, places, strict=True)
        ]
        tensors = [t.flatten() if _leaves_flat(shape) else t for t, (_, shape) in zip(tensors, places, strict=True)]
        return {key: _as_arm_outputs(tensors, taken)}

    ((key, arrived),) = lifted_cond(taken, run, fill_in).items()
    places, needs_gradient = getattr(_Descriptions, key)[3:]
    tensors = [
        tensor.view([resolve_size(n, operands) for n in shape]) if _leaves_flat(shape) else tensor
        for tensor, (_, shape) in zip(arrived[: len(places)], places, strict=True)
    ]
    return _from_arm_outputs({key: tensors}, operands, needs_gradient)


def _leaves_flat(shape: tuple[Any, ...]) -> bool:
    """Return whether a result must be flattened: under export, torch.cond cannot merge strides with computed sizes."""
    return is_exporting() and None not in shape and not all([isinstance(n, int) for n in shape])


def _leading_axis(tensor: torch.Tensor, shape: tuple[Any, ...]) -> int:
    """Return the axis of unbacked size, or 0. It goes first, since torch.cond cannot merge strides that hold it."""
    decided = [axis for axis in range(tensor.dim()) if is_unbacked_dim(tensor, axis)]
    if None in shape:
        return shape.index(None)
    return decided[0] if decided else 0


def _with_placeholder_sizes(tensor: torch.Tensor, shape: tuple[Any, ...], operands: Sequence[Any]) -> torch.Tensor:
    """Give `tensor` the size symbols of its placeholder: to torch.cond, `2 * (n // 2)` is not `n`, even if equal."""
    if None in shape or all([isinstance(size, int) for size in shape]):
        return tensor
    return tensor.expand([resolve_size(size, operands) for size in shape])


def _placeholder_shape(tensor: torch.Tensor, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Describe the shape, with `None` for an unbacked size that exists only inside the arm."""
    return tuple([describe_size(size, operands, is_unbacked_dim(tensor, a)) for a, size in enumerate(tensor.shape)])


def run_while(going: Any, step: Arm, carried: Sequence[Any]) -> Any:
    """Replace `going, carried` by `step(*carried)` while `going` holds."""
    start: list[torch.Tensor] = []
    layout = take_apart((going, tuple(carried)), start, carried)
    shapes = [tuple(tensor.shape) if is_static(tuple(tensor.shape)) else None for tensor in start]

    def body(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        stepped: list[torch.Tensor] = []
        if is_exporting():  # Inside a loop export takes even static sizes for dynamic.
            for tensor, shape in zip(tensors, shapes, strict=True):
                for size, known in zip(tensor.shape, shape or (), strict=False):
                    torch._check(size == known)
        if take_apart(step(*put_together(layout, list(tensors), carried)[1]), stepped, carried) != layout:
            raise Untraceable("a loop that depends on tensor values changes the structure of a variable")
        return tuple([private_copy(tensor) for tensor in stepped])

    if (environment := jax_environment()) is not None:
        end = _jax_while(environment, body, start)
    elif torch.compiler.is_compiling():
        test, copies = lambda *tensors: tensors[0].clone(), tuple([private_copy(tensor) for tensor in start])
        end = keeping_writes(torch.while_loop)(test, keeping_writes(body), copies)
        rebuild_literals()
    else:
        raise Untraceable("torch.fx and torch.jit.trace cannot record a loop that depends on tensor values")
    return put_together(layout, list(end), carried)[1]


def _jax_arrays(environment: Any, tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [as_jax_array(environment, tensor) for tensor in tensors]


def _jax_key(environment: Any) -> Any:
    """Derive a random key. Rotating torchax's own would leave a tracer there, on which the next `jax.jit` fails."""
    return sys.modules["jax"].random.fold_in(environment.prng_key, next(_JAX_BRANCHES))


def _jax_while(environment: Any, body: Arm, start: Sequence[torch.Tensor]) -> Any:
    jax, key = sys.modules["jax"], _jax_key(environment)

    def step(state: Any) -> Any:
        arrays, iteration = state
        with environment.override_property(prng=jax.random.fold_in(key, iteration)):
            return _jax_arrays(environment, body(*environment.j2t_iso(arrays))), iteration + 1

    arrays, _ = jax.lax.while_loop(lambda state: state[0][0], step, (_jax_arrays(environment, start), 0))
    return environment.j2t_iso(arrays)


def _jax_cond(environment: Any, taken: Any, if_true: Arm, if_false: Arm | None, operands: Sequence[Any]) -> Any:
    jax, key = sys.modules["jax"], _jax_key(environment)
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
