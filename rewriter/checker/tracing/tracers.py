"""The tracers: each turns a flat model and its first call into something that can be called again."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from rewriter.checker.tracing.flat import Flat
from rewriter.checker.tracing.saved_program import SavedProgram
from rewriter.jax_bridge import import_torchax

Tensors = Sequence[torch.Tensor]
Program = Callable[..., Sequence[Any]]


@dataclasses.dataclass
class Session:
    """The settings and counters of one model under one tracer."""

    backend: str = "eager"
    dynamic: bool = True
    is_flat: bool = True
    """Otherwise `export` is given the model itself, whose inputs and outputs then have to be pytrees."""
    pins_ones: bool = False
    """Whether a size of 1 stays fixed. The ONNX exporter would leave it free."""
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
    frees_sizes: bool = False
    """It is first tried with every size free."""
    own_kernels: bool = False
    packages: tuple[str, ...] = ()
    extra: str = ""

    @property
    def same_kernels(self) -> bool:
        return self.in_torch and not self.own_kernels

    @property
    def missing_package(self) -> str | None:
        return next((package for package in self.packages if importlib.util.find_spec(package) is None), None)


def _compile(flat: Flat, first: Tensors, session: Session) -> Program:
    backend = torch._dynamo.lookup_backend(session.backend)

    def counting(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        session.compilations += 1
        return backend(graph, inputs)

    torch._dynamo.reset()
    torch._dynamo.config.recompile_limit = 64  # this process is the tracer's alone
    return torch.compile(flat, fullgraph=True, backend=counting)


def count_graphs(flat: Flat, first: Tensors) -> tuple[int, int]:
    """Count the graphs and breaks of a call under plain `torch.compile`, which breaks where fullgraph does not."""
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
    free = [[dim for dim, size in enumerate(x.shape) if size != 1 or not session.pins_ones] for x in first]
    return (tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in free),)


def _exported(flat: Flat, first: Tensors, session: Session, strict: bool = False) -> torch.export.ExportedProgram:
    program = torch.export.export(flat, tuple(first), dynamic_shapes=_free_sizes(first, session), strict=strict)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    session.fixed_sizes = [[dim for dim, size in enumerate(x.shape) if has_static_value(size)] for x in inputs]
    return program


def _export(flat: Flat, first: Tensors, session: Session, strict: bool = False) -> Program:
    if session.is_flat:
        return _exported(flat, first, session, strict).module()
    flat.model = torch.export.export(flat.model, *flat.arguments(first), strict=strict).module()
    return flat


def _saved(flat: Flat, first: Tensors, session: Session) -> Program:
    return SavedProgram(functools.partial(torch.export.save, _exported(flat, first, session).run_decompositions()))


def _aoti(flat: Flat, first: Tensors, session: Session) -> Program:
    program = _exported(flat, first, session)
    return SavedProgram(lambda path: torch._inductor.aoti_compile_and_package(program, package_path=path), True)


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


_exporter = functools.partial(Tracer, fixes_shapes=True, frees_sizes=True)
TRACERS = {
    "compile": Tracer(_compile),
    "export": _exporter(_export),
    "export.strict": _exporter(functools.partial(_export, strict=True)),
    "saved": _exporter(_saved),
    "aoti": _exporter(_aoti, own_kernels=True),
    "onnx": _exporter(_onnx, in_torch=False, packages=("onnxscript", "onnxruntime"), extra="onnx"),
    "fx": Tracer(_fx, fixes_shapes=True),
    "jax": Tracer(_jax, in_torch=False, packages=("jax", "torchax"), extra="jax"),
    "jax.export": Tracer(_jax_export, in_torch=False, packages=("jax", "torchax"), extra="jax"),
}
TARGETS = (*TRACERS, "generate")
