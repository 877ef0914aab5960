"""Traces a model on its first call, replays every call, and compares with the original in eager mode."""

import copy
import io
import random
from collections.abc import Mapping

import numpy as np
import pytest
import torch


def tensors_in(value):
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Flat(torch.nn.Module):
    """Positional tensors in, a tuple of tensors out."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.by_name = model, isinstance(call, Mapping)
        items = list(call.items() if self.by_name else enumerate(call))
        self.slots = [key for key, value in items if isinstance(value, torch.Tensor)]
        self.fixed = {key: None if key in self.slots else value for key, value in items}

    def forward(self, *tensors):
        call = dict(self.fixed)
        for index, key in enumerate(self.slots):
            call[key] = tensors[index]
        return tuple(tensors_in(self.model(**call) if self.by_name else self.model(*call.values())))


def seed():
    torch.manual_seed(2)
    np.random.seed(2)
    random.seed(2)


def replay(run, calls):
    outputs = []
    for call in calls:
        seed()
        outputs.append([output.clone() for output in run(*(tensor.clone() for tensor in tensors_in(call)))])
    return outputs


def one_graph(flat):
    """Plain `torch.compile`, which breaks the graph at more than `fullgraph=True` refuses."""
    torch._dynamo.utils.counters.clear()
    graphs = []
    compiled = torch.compile(flat, backend=lambda graph, _: graphs.append(graph) or graph)

    def run(*tensors):
        before, outputs = len(graphs), compiled(*tensors)
        assert not (breaks := torch._dynamo.utils.counters["graph_break"]), f"graph break: {list(breaks)}"
        assert graphs and len(graphs) <= before + 1
        return outputs

    return run


def traced(tracer, model, call, dynamic=False):
    flat, first = Flat(model, call), tuple(tensor.clone() for tensor in tensors_in(call))
    torch._dynamo.reset()
    if tracer == "eager":
        return flat
    if tracer == "onegraph":
        return one_graph(flat)
    if tracer == "compile":
        return torch.compile(flat, fullgraph=True, backend="eager", dynamic=dynamic or None)
    if tracer == "fx":
        return Flat(torch.fx.symbolic_trace(model), call)
    if tracer == "onnx":
        return torch.onnx.export(flat.eval(), first, dynamo=True, verbose=False)
    shapes = (tuple(dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in first),) if dynamic else None
    program = torch.export.export(flat, first, dynamic_shapes=shapes, strict=tracer == "strict")
    if tracer == "saved":
        torch.export.save(program.run_decompositions(), file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue())).module()
    return (program.run_decompositions() if tracer == "decomposed" else program).module()


def assert_close(got, wanted, exact=False):
    torch.testing.assert_close(got, wanted, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))


def gradients(model, call, compiled=False):
    inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors_in(call)]
    run = Flat(model, call)
    if compiled:
        torch._dynamo.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    seed()
    outputs = [output for output in run(*(t.clone() for t in inputs)) if output.requires_grad]
    leaves = [t for t in (*model.parameters(), *inputs) if t.requires_grad]
    found = torch.autograd.grad(sum(o.sin().sum() for o in outputs), leaves, allow_unused=True) if outputs else ()
    return [
        torch.zeros_like(t) if g is None else g for t, g in zip(leaves, found or [None] * len(leaves), strict=True)
    ]


def assert_same_gradients(original, rewritten, calls, compiled=False):
    for call in calls:
        wanted = gradients(copy.deepcopy(original), call)
        got = gradients(copy.deepcopy(rewritten), call, compiled)
        loose = any(gradient.dtype in (torch.float16, torch.bfloat16) for gradient in wanted)
        torch.testing.assert_close(got, wanted, equal_nan=True, **({} if loose else {"rtol": 1e-4, "atol": 1e-4}))


def alone(model, calls):
    return [replay(Flat(copy.deepcopy(model), call), [call])[0] for call in calls]


def error_of(run, call):
    """Return what the call raises, whatever its type. This is for learning what an original does."""
    try:
        replay(run, [call])
    except Exception as error:
        return error
    pytest.fail("the original accepts a call that it should reject")


def assert_raises(run, call, wanted):
    """The type must be that of `wanted` itself: `Untraceable` and dynamo's errors are `RuntimeError`s too."""
    with pytest.raises(type(wanted)) as caught:
        replay(run, [call])
    assert caught.type is type(wanted) and str(wanted) in str(caught.value), f"{caught.value!r} is not {wanted!r}"


def assert_same(
    original,
    rewritten,
    calls,
    tracers=("eager", "compile", "export"),
    bad_calls=(),
    dynamic=False,
    fresh=False,
    traced_errors=None,
):
    """Neither model is changed. In eager mode the outputs must be the same bit for bit.

    With `fresh`, each traced call is compared with a copy of the original that has had no other call.
    In eager mode each of `bad_calls` must raise what the original raises. Traced, it must raise its entry of
    `traced_errors`, whose text is a part of the message. By default that is a failed assertion's `RuntimeError`.
    """
    with torch.no_grad():
        wanted = replay(Flat(copy.deepcopy(original), calls[0]), calls)
        eager_errors = [error_of(Flat(copy.deepcopy(original), call), call) for call in bad_calls]
        traced_errors = traced_errors or [RuntimeError() for _ in bad_calls]
        for tracer in tracers:
            run = traced(tracer, copy.deepcopy(rewritten), calls[0], dynamic)
            expected = alone(original, calls) if fresh and tracer != "eager" else wanted
            assert_close(replay(run, calls), expected, exact=tracer == "eager")
            for call, error in zip(bad_calls, eager_errors if tracer == "eager" else traced_errors, strict=True):
                assert_raises(run, call, error)
