"""The tracers: each turns a flat model and its first call into something that can be called again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from rewriter.checker.tracing.flat import Flat
from rewriter.jax_bridge import import_torchax

Tensors = Sequence[torch.Tensor]
Program = Callable[..., Sequence[Any]]


@dataclasses.dataclass
class Session:
    """The settings and counters of one model under one tracer."""

    backend: str = "eager"
    dynamic: bool = True
    compilations: int = 0
    fixed_sizes: list[list[int]] = dataclasses.field(default_factory=list)
    """For each input tensor, the dimensions that the last export pinned."""


@dataclasses.dataclass(frozen=True)
class Tracer:
    trace: Callable[[Flat, Tensors, Session], Program]
    in_torch: bool = True
    """Other runtimes keep no state and no assertions, draw their own random numbers, and round in their own way."""
    fixes_shapes: bool = False
    """The program may refuse a size other than the one it was traced with."""
    packages: tuple[str, ...] = ()
    extra: str = ""


def _compile(flat: Flat, first: Tensors, session: Session) -> Program:
    backend = torch._dynamo.lookup_backend(session.backend)

    def counting(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        session.compilations += 1
        return backend(graph, inputs)

    torch._dynamo.reset()
    torch._dynamo.config.recompile_limit = 64  # this process is the tracer's alone
    return torch.compile(flat, fullgraph=True, backend=counting)


def count_graphs(flat: Flat, first: Tensors) -> tuple[int, int]:
    """The graphs and breaks of one call under plain `torch.compile`, which also breaks where fullgraph does not."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs: list[Any] = []

    def keep(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    torch.compile(flat, backend=keep)(*first)
    # Dynamo's own counter misses some breaks.
    return len(graphs), max(sum(torch._dynamo.utils.counters["graph_break"].values()), len(graphs) - 1)


def _free_sizes(first: Tensors, session: Session) -> Any:
    if not (session.dynamic and first):
        return None
    return (tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in first),)


def _export(flat: Flat, first: Tensors, session: Session, strict: bool = False) -> Program:
    program = torch.export.export(flat, tuple(first), dynamic_shapes=_free_sizes(first, session), strict=strict)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    session.fixed_sizes = [[dim for dim, size in enumerate(x.shape) if has_static_value(size)] for x in inputs]
    return program.module()


def _onnx(flat: Flat, first: Tensors, session: Session) -> Program:
    shapes = _free_sizes(first, session)
    return torch.onnx.export(flat, tuple(first), dynamic_shapes=shapes, dynamo=True, verbose=False)


def _fx(flat: Flat, first: Tensors, session: Session) -> Program:
    return torch.fx.symbolic_trace(flat, concrete_args=(torch.fx.PH,) * len(first))


def _jitted(flat: Flat) -> tuple[Any, Any]:
    torchax = import_torchax()
    import jax

    weights, function = torchax.extract_jax(flat)
    return weights, jax.jit(function)


def _arrays(tensors: Tensors) -> tuple[Any, ...]:
    import jax.numpy as jnp

    return tuple(jnp.asarray(tensor.cpu().numpy()) for tensor in tensors)


def _jax(flat: Flat, first: Tensors, session: Session) -> Program:
    weights, function = _jitted(flat)
    return lambda *tensors: function(weights, _arrays(tensors))


def _jax_export(flat: Flat, first: Tensors, session: Session) -> Program:
    weights, function = _jitted(flat)
    import jax

    programs: dict[Any, Any] = {}

    def run(*tensors: torch.Tensor) -> Any:
        arrays, shapes = _arrays(tensors), tuple(tensor.shape for tensor in tensors)
        if shapes not in programs:  # torchax has no symbolic sizes
            programs[shapes] = jax.export.export(function)(weights, arrays)
        return programs[shapes].call(weights, arrays)

    return run


TRACERS = {
    "compile": Tracer(_compile),
    "export": Tracer(_export, fixes_shapes=True),
    "export.strict": Tracer(functools.partial(_export, strict=True), fixes_shapes=True),
    "onnx": Tracer(_onnx, in_torch=False, fixes_shapes=True, packages=("onnxscript", "onnxruntime"), extra="onnx"),
    "fx": Tracer(_fx, fixes_shapes=True),
    "jax": Tracer(_jax, in_torch=False, packages=("jax", "torchax"), extra="jax"),
    "jax.export": Tracer(_jax_export, in_torch=False, packages=("jax", "torchax"), extra="jax"),
}
