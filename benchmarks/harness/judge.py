"""Traces a model on its first call, replays every call, and compares with the original's eager outputs."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import io
import os
import random
import re
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Tensors = Sequence[torch.Tensor]
Runner = Callable[..., Sequence[Any]]
OPERATORS = ("aten", "prims", "transformers")  # any other namespace hides code from the tracer
STATELESS = ("jax", "onnx")  # every call starts from the exported weights, with its own random numbers
PUBLIC = "assert_async|check|check_is_size|check_with|grouped_mm"  # documented, despite the underscore
PRIVATE = re.compile(rf"\btorch(\.\w+)*\._(?!_|(?:{PUBLIC})\b)\w+|\b(import|from) rewriter\b")


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (torch.Tensor, torch.fx.Proxy)):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [t for v in value for t in tensors_in(v)] if isinstance(value, (list, tuple)) else []


class Flat(torch.nn.Module):
    """Positional tensors in, a tuple of tensors out, so that every tracer sees the same signature."""

    def __init__(self, model: torch.nn.Module, call: Mapping[str, Any] | Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self.by_name = isinstance(call, Mapping)
        items = list(call.items() if isinstance(call, Mapping) else enumerate(call))
        self.slots = [key for key, value in items if isinstance(value, torch.Tensor)]
        self.fixed = {key: None if key in self.slots else value for key, value in items}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = dict(self.fixed)
        for index, key in enumerate(self.slots):
            call[key] = tensors[index]
        return tuple(tensors_in(self.model(**call) if self.by_name else self.model(*call.values())))


def _eager(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    return flat


def _compile(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    """`fullgraph=True`: one graph or an error."""
    torch._dynamo.reset()
    return torch.compile(flat, fullgraph=True, backend="eager", dynamic=dynamic or None)


def _inductor(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    """`fullgraph=True` on the default backend, as users run it."""
    torch._dynamo.reset()
    torch._inductor.config.fallback_random = True  # Otherwise it draws its own dropout masks, in any model.
    torch._inductor.config.compile_threads = 1
    return torch.compile(flat, fullgraph=True, dynamic=dynamic or None)


def _onegraph(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    """Plain `torch.compile`, which breaks the graph at more constructs than `fullgraph=True` refuses."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs = []
    compiled = torch.compile(flat, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic or None)

    def run(*tensors: torch.Tensor) -> Tensors:
        before = len(graphs)
        out = compiled(*tensors)
        if breaks := torch._dynamo.utils.counters["graph_break"]:
            raise RuntimeError(f"{sum(breaks.values())} graph breaks: {next(iter(breaks))}")
        if not graphs or len(graphs) > before + 1:
            raise RuntimeError(f"{len(graphs) - before} graphs for one call")
        return out

    return run


def _shapes(first: Tensors, dynamic: bool) -> Any:
    return (tuple(dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in first),) if dynamic else None


def _program(flat: Flat, first: Tensors, dynamic: bool) -> torch.export.ExportedProgram:
    program = torch.export.export(flat, tuple(first), dynamic_shapes=_shapes(first, dynamic), strict=False)
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    for target in (node.target for graph in graphs for node in graph.nodes):
        if isinstance(target, torch._ops.OpOverload) and target.namespace not in OPERATORS:
            raise RuntimeError(f"code is hidden in the custom operator {target}")
    return program


def _export(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    return _program(flat, first, dynamic).module()


def _saved(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    """Exported, decomposed as AOTInductor and ExecuTorch do it, written to a file and read back."""
    file = io.BytesIO()
    torch.export.save(_program(flat, first, dynamic).run_decompositions(), file)
    file.seek(0)
    return torch.export.load(file).module()


def _exporters(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    """Through `transformers.exporters`, which has patches of its own, into a folder and back."""
    from transformers.exporters import DynamoConfig, DynamoExporter, ExportedModel

    def by_name(tensors: Tensors) -> dict[str, Any]:
        return flat.fixed | dict(zip(flat.slots, tensors, strict=True))

    with tempfile.TemporaryDirectory() as folder:
        DynamoExporter().export(flat.model, by_name(first), DynamoConfig(dynamic=dynamic)).save_pretrained(folder)
        loaded = ExportedModel.from_pretrained(folder, trust_remote_code=True)
    return lambda *tensors: tensors_in(loaded(**by_name(tensors)))


def _onnx(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    return torch.onnx.export(flat, tuple(first), dynamic_shapes=_shapes(first, dynamic), dynamo=True, verbose=False)


def _fx(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    traced = torch.fx.symbolic_trace(flat, concrete_args=(torch.fx.PH,) * len(first))
    if 2 * len(list(traced.parameters())) < len(list(flat.parameters())):
        raise RuntimeError("the layers are hidden in an opaque call")
    return traced


def import_torchax() -> Any:
    """torchax 0.0.13 names the named-tensor overloads that torch 2.13 dropped; let those look-ups pass."""
    packet = torch._ops.OpOverloadPacket
    real = packet.__getattr__

    def lenient(self: Any, key: str) -> Any:
        try:
            return real(self, key)
        except AttributeError:
            if "name" in key.lower() and not key.startswith("_"):
                return object()
            raise

    packet.__getattr__ = lenient
    try:
        import torchax

        torchax.default_env()
    finally:
        packet.__getattr__ = real
    return torchax


def _jax(flat: Flat, first: Tensors, dynamic: bool) -> Runner:
    import jax

    weights, function = import_torchax().extract_jax(flat)
    jitted = jax.jit(function)
    if "_callback[" in str(jitted.trace(weights, tuple(t.numpy() for t in first)).jaxpr).replace(
        "debug_callback[", ""
    ):
        raise RuntimeError("code is hidden in a host callback")
    return lambda *tensors: jitted(weights, tuple(t.numpy() for t in tensors))


RUNNERS = {
    "eager": _eager,
    "compile": _compile,
    "inductor": _inductor,
    "onegraph": _onegraph,
    "export": _export,
    "saved": _saved,
    "exporters": _exporters,
    "onnx": _onnx,
    "fx": _fx,
    "jax": _jax,
}
TRACERS = (*RUNNERS, "backward")
TARGETS = dict.fromkeys(("inductor", "onegraph", "backward"), "compile") | {"saved": "export", "exporters": "export"}
UNANNOUNCED = " [unannounced]"


def tracer_names(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(TRACERS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(TRACERS)}")
    return names


def rewritten(model: torch.nn.Module, example: Any) -> Callable[[str], torch.nn.Module]:
    """Returns a function that rewrites a copy of `model` for a tracer."""
    import rewriter

    def for_tracer(tracer: str) -> torch.nn.Module:
        return rewriter.rewrite(copy.deepcopy(model), copy.deepcopy(example), target="fx" if tracer == "fx" else None)

    return for_tracer


def mismatch(got: Sequence[Any], want: Tensors, tolerance: float, dtypes: bool = True) -> str | None:
    if len(got) != len(want):
        return f"{len(got)} outputs, expected {len(want)}"
    for a, b in zip(got, want, strict=True):
        if dtypes and a.dtype != b.dtype:
            return f"{a.dtype}, expected {b.dtype}"
        a = np.asarray(a.detach().double() if isinstance(a, torch.Tensor) else a, dtype=np.float64)
        b = b.detach().double().numpy()
        if a.shape != b.shape:
            return f"shape {a.shape}, expected {b.shape}"
        scale = np.abs(b[np.abs(b) < 1e6]).max(initial=1e-6)
        if not np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
            return f"differs by {np.nanmax(np.abs(a - b)):.3g} at scale {scale:.3g}"
    return None


def _describe(error: BaseException) -> str:
    places = [(f.filename, str(f.lineno)) for f in traceback.extract_tb(error.__traceback__)]
    places += re.findall(r'File "([^"]+)", line (\d+)', str(error))
    foreign = ("/torch/", "/jax/", "/torchax/", "/harness/judge", "/python3", "<")
    own = [(f, n) for f, n in places if "/transformers/" in f or not any(part in f for part in foreign)]
    where = f"{os.path.basename(own[-1][0])}:{own[-1][1]} " if own else ""
    lines = str(error).strip().splitlines()
    text = re.sub(r"/\S+/", "", lines[0] if lines else "")
    return f"{where}{type(error).__name__}: {text[:140]}"


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _replay(run: Runner, calls: Sequence[Any], seed: int = 2) -> list[list[Any]]:
    outputs = []
    for call in calls:
        _seed(seed)
        out = run(*(t.clone() for t in tensors_in(call)))
        outputs.append([o.clone() if isinstance(o, torch.Tensor) else o for o in out])
    return outputs


def _rejection(run: Runner, call: Any) -> type | None:
    try:
        _replay(run, [call])
    except Exception as error:
        return type(error)
    return None


def _gradients(model: torch.nn.Module, call: Any, compiled: bool = False) -> list[torch.Tensor]:
    """Gradients of one call for the parameters and float inputs: an untaken branch must not leak into them."""
    inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors_in(call)]
    run = Flat(model, call)
    if compiled:
        torch._dynamo.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    _seed(2)
    loss = sum(o.sin().sum() for o in run(*(t.clone() for t in inputs)) if o.requires_grad)
    leaves = [t for t in (*model.parameters(), *inputs) if t.requires_grad]
    grads = torch.autograd.grad(loss, leaves, allow_unused=True)
    return [torch.zeros_like(t) if g is None else g for t, g in zip(leaves, grads, strict=True)]


@dataclasses.dataclass
class Judge:
    """Gives per tracer "ok", "WRONG ..." (ran, other numbers), "fail ..." (did not trace) or "n/a"."""

    model: torch.nn.Module
    calls: Sequence[Any]
    changed: Callable[[str], torch.nn.Module] | None = None
    """Makes the model that a tracer is given. The default is a copy of the original."""
    dynamic: bool = False
    bad_calls: Sequence[Any] = ()

    def verdicts(self, tracers: Sequence[str]) -> dict[str, str]:
        self.original(self.calls)  # a model that does not run at all is unbuilt, not failed
        found = {}
        for tracer in sorted(tracers, key=lambda name: name == "jax"):  # importing torchax breaks the others
            try:
                faults = self.gradient_faults(tracer) if tracer == "backward" else self.output_faults(tracer)
                found[tracer] = "n/a" if faults is None else f"WRONG {faults[0]}" if faults else "ok"
            except Exception as error:
                found[tracer] = f"fail {_describe(error)}"
            if found[tracer] not in ("ok", "n/a") and self.changed and not self.is_announced(tracer):
                found[tracer] += UNANNOUNCED
        return found

    def is_announced(self, tracer: str) -> bool:
        """Whether the report has a refusal for this tracer. A model from a rewritten file has no report."""
        import rewriter

        try:
            refusals = rewriter.report(self.subject(tracer)).refusals
        except rewriter.RewriterError:
            return False
        return any(TARGETS.get(tracer, tracer) in refusal.blocks for refusal in refusals)

    def original(self, calls: Sequence[Any], seed: int = 2) -> list[list[Any]]:
        with torch.no_grad():
            return _replay(Flat(copy.deepcopy(self.model), self.calls[0]), calls, seed)

    def subject(self, tracer: str) -> torch.nn.Module:
        return self.changed(tracer) if self.changed else copy.deepcopy(self.model)

    def wanted(self, tracer: str) -> list[list[Any]] | None:
        in_order = self.original(self.calls)
        if tracer not in STATELESS:
            return in_order
        dtypes = {t.dtype for t in (*tensors_in(self.calls[0]), *self.model.parameters())}
        if torch.bfloat16 in dtypes or (tracer == "onnx" and torch.float16 in dtypes):
            return None  # onnxruntime computes these in other precisions; NumPy has no bfloat16
        if any(mismatch(a, b, 1e-5) for a, b in zip(self.original(self.calls, seed=3), in_order, strict=True)):
            return None
        return [self.original([call])[0] for call in self.calls]

    def output_faults(self, tracer: str) -> list[str] | None:
        if (wanted := self.wanted(tracer)) is None:
            return None
        flat = Flat(self.subject(tracer), self.calls[0])
        tolerance = 1e-5 if tracer == "eager" else 2e-3 if tracer in STATELESS else 1e-4
        with torch.no_grad():
            run = RUNNERS[tracer](flat, [t.clone() for t in tensors_in(self.calls[0])], self.dynamic)
            pairs = zip(_replay(run, self.calls), wanted, strict=True)
            faults = [m for a, b in pairs if (m := mismatch(a, b, tolerance, dtypes=tracer not in STATELESS))]
            for call in () if tracer in STATELESS else self.bad_calls:
                raised = _rejection(run, call)
                if raised is None:
                    faults.append("accepts an input that the original rejects")
                elif tracer == "eager" and raised is not _rejection(Flat(copy.deepcopy(self.model), call), call):
                    faults.append(f"rejects a bad input with {raised.__name__}, unlike the original")
        return faults + (self.gradient_faults(tracer) or []) if tracer == "eager" else faults

    def gradient_faults(self, tracer: str) -> list[str] | None:
        try:
            wanted = [_gradients(copy.deepcopy(self.model), call) for call in self.calls]
        except Exception:  # the original has no gradient either
            return None
        scale = max(float(g.nan_to_num(0, 0, 0).abs().max()) for grads in wanted for g in grads if g.numel())
        got = [_gradients(self.subject(tracer), call, compiled=tracer == "backward") for call in self.calls]
        pairs = [pair for a, b in zip(got, wanted, strict=True) for pair in zip(a, b, strict=True)]
        loose = {torch.float16: 10, torch.bfloat16: 100}
        for a, b in pairs:
            slack = loose.get(b.dtype, 1)
            if not torch.allclose(a, b, rtol=1e-3 * slack, atol=1e-4 * slack * scale, equal_nan=True):
                return ["gradients differ"]
        return []
