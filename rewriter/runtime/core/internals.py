"""The private torch API that the runtime uses.

Each function looks its API up when it is called. If torch moves one, only the helpers that call it fail.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_IS_RECENT = torch.__version__ >= "2.13"


def is_symbolic_tracing() -> bool:
    """Return whether `torch.fx.symbolic_trace` or `make_fx` runs this call."""
    tracing = torch.fx._symbolic_trace
    return tracing.is_fx_symbolic_tracing() if hasattr(tracing, "is_fx_symbolic_tracing") else tracing.is_fx_tracing()


def is_exporting() -> bool:
    """Return `torch.compiler.is_exporting()`, but `False` under torch.compile, where older releases say `True`."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_nonstrict_export() -> bool:
    return is_exporting() and not torch.compiler.is_dynamo_compiling()


def has_unbacked_size(tensor: torch.Tensor) -> bool:
    """Return whether tensor values decide a size. Older dynamo cannot ask, and by default has no such size."""
    can_ask = _IS_RECENT or not torch.compiler.is_dynamo_compiling()
    return can_ask and bool(torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(tensor))


def example_size(size: Any) -> int:
    """Return the value that a symbolic size has in the example."""
    shapes = torch.fx.experimental.symbolic_shapes
    return shapes.optimization_hint(size) if hasattr(shapes, "optimization_hint") else shapes.hint_int(size)


def is_eager() -> bool:
    """Return whether no tracer runs this call, nor a `torch.compile` that runs eagerly after a graph break.

    Rewritten code asks this very often, so it reads torch's flags itself.
    """
    compiler, native = torch.compiler, torch._C
    if compiler.is_dynamo_compiling() or compiler._is_compiling_flag or native._is_tracing():
        return False
    if native._dynamo.eval_frame.get_eval_frame_callback() or is_symbolic_tracing():
        return False
    return not native._len_torch_dispatch_stack() or torchax_mode() is None


def torchax_mode() -> Any:
    """Return the active dispatch mode of torchax, or `None`."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return next((mode for mode in modes if type(mode).__module__.startswith("torchax.")), None)


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    """Suspend every dispatch and function mode, so that operations run on real tensors."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


def pytrees() -> Any:
    """Return torch's pytree module."""
    return torch.utils._pytree


def register_as_builtin(cls: type, builtin: type, items: Callable[[Any], Any]) -> None:
    """Make `cls` a pytree that is rebuilt, saved and loaded as the list or tuple `builtin`."""
    trees, name = pytrees(), f"builtins.{builtin.__name__}"
    if cls not in trees.SUPPORTED_NODES:
        trees.register_pytree_node(
            cls,
            lambda own: (list(items(own)), None),
            lambda values, _: builtin(values),
            serialized_type_name=name,
            flatten_with_keys_fn=lambda own: ([(trees.SequenceKey(i), v) for i, v in enumerate(items(own))], None),
        )
        trees.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = builtin


def higher_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Promote two dtypes without calling an operator."""
    return torch._prims_common.get_higher_dtype(first, second)


def is_functorch_tensor(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_vmapped(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def is_fake_tensor(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def is_operator_with_results(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and bool(target._schema.returns)


def static_fake_mode() -> Any:
    """Create a `FakeTensorMode` with static shapes, which also accepts real tensors."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def current_shape_env() -> Any:
    """Return the `ShapeEnv` of the running export."""
    return torch._guards.detect_fake_mode().shape_env


def dynamo_shape_env() -> Any:
    """Return the `ShapeEnv` of the frame that dynamo is tracing."""
    return torch._guards.TracingContext.get().fake_mode.shape_env


def latest_subgraphs() -> list[Any]:
    """Return the `GraphModule`s, nested ones too, of the control-flow operator that export recorded last."""
    if (mode := torch.fx.experimental.proxy_tensor.get_proxy_mode()) is None:
        return []
    for node in reversed(mode.tracer.graph.nodes):
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            held = [getattr(mode.tracer.root, n.target, None) for n in node.all_input_nodes if n.op == "get_attr"]
            return [inner for part in held if isinstance(part, torch.fx.GraphModule) for inner in part.modules()]
    return []


def buffer_registration_hooks() -> dict[int, Callable[..., Any]]:
    return torch.nn.modules.module._global_buffer_registration_hooks


def hooks_of(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Return the module's forward pre-hooks, and its other hooks."""
    tables = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return list(module._forward_pre_hooks.values()), [hook for table in tables for hook in table.values()]


def allowing_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` inside a `torch.cond` branch, with dynamo's check for side effects turned off."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


class _RealizedSymbols(dict):
    def __getitem__(self, symbol: Any) -> Any:
        return proxy if isinstance(proxy := super().__getitem__(symbol), torch.fx.Proxy) else proxy()


def repair_dynamo_branches() -> None:
    """Stop torch 2.13 from losing attribute writes after a branch, or failing on an outer size read twice in it."""
    if (translator := getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)) is not None:
        output, tracer = translator.output, translator.output.current_tracer
        first = vars(output).setdefault("first_side_effects", output.side_effects)
        vars(first).update(vars(output.side_effects))
        output.side_effects = first
        tracer.bound_symbols = _RealizedSymbols(tracer.bound_symbols) if tracer.parent else tracer.bound_symbols
