"""Builds the programs of `value_programs`, rewrites them, and compares them with the originals."""

import contextlib
import copy
import importlib.util
import inspect
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import torch
from support.value_programs import MODULE, PROGRAMS, inputs
from torch.utils._python_dispatch import TorchDispatchMode

import rewriter
from rewriter.runtime.emulation import dispatch


def build(name, body, folder):
    """The model whose `forward` has this body."""
    path = folder / f"program_{name.replace('-', '_')}.py"
    path.write_text(MODULE + textwrap.indent(inspect.cleandoc("\n" + body), " " * 8) + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    return module.Model().eval()


def rewritten(model, example=True):
    return rewriter.rewrite(copy.deepcopy(model), inputs()[0] if example else None, strict=True, verify=False)


class _StaticShapesOnly(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(part is not None and part.dtype == torch.bool for part in args[1])
        dynamic = torch.Tag.dynamic_output_shape in function.tags and name != "index"
        assert not (by_mask or dynamic or name == "_local_scalar_dense"), f"{name} reads tensor values"
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def pretend_to_trace():
    """Take the paths that plain torch.compile takes, on real tensors. That costs milliseconds, and not seconds."""
    with (
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(torch.compiler, "is_dynamo_compiling", lambda: True),
        mock.patch.object(dispatch, "dynamo_captures_sizes", lambda: False),
        _StaticShapesOnly(),
    ):
        yield


def flat(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def gradients(run, model, call):
    x = call[0].clone().requires_grad_()
    loss = sum(output.float().sin().sum() for output in flat(run(x, *call[1:])) if output.requires_grad)
    leaves = [x, *model.parameters()]
    found = torch.autograd.grad(loss, leaves, allow_unused=True) if torch.is_tensor(loss) else [None] * len(leaves)
    return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found, strict=True)]


def assert_same(original, run, *, check_dtype=True):
    for call in inputs():
        with torch.no_grad():
            wanted, got = flat(original(*call)), flat(run(*call))
        torch.testing.assert_close(got, wanted, check_dtype=check_dtype, rtol=1e-4, atol=1e-5, equal_nan=True)


def assert_same_gradients(original, model, run):
    for call in inputs():
        wanted, got = gradients(original, original, call), gradients(run, model, call)
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4, equal_nan=True)


def traced(tracer, model):
    """A function that runs `model` as `tracer` captured it, on the first call of `inputs`."""
    first = inputs()[0]
    if tracer == "export":
        with torch.no_grad():
            return torch.export.export(model, first).module()
    if tracer == "onnx":
        with torch.no_grad():
            return torch.onnx.export(model, first, dynamo=True, verbose=False)
    if tracer == "jax":
        return _under_jax(model)
    torch._dynamo.reset()
    if tracer == "onegraph":
        return torch._dynamo.error_on_graph_break(True)(torch.compile(model, backend="eager").__call__)
    return torch.compile(model, fullgraph=True, backend="aot_eager" if tracer == "backward" else "eager")


def _under_jax(model):
    import jax
    import numpy as np

    from rewriter.jax_bridge import import_torchax

    weights, function = import_torchax().extract_jax(model)
    jitted = jax.jit(function)
    return lambda *call: [torch.from_numpy(np.array(a)) for a in flat(jitted(weights, tuple(t.numpy() for t in call)))]


def check_under_jax(name):
    """Tests call this through `jax_process`."""
    with tempfile.TemporaryDirectory() as folder:
        original = build(name, PROGRAMS[name], Path(folder))
        assert_same(original, traced("jax", rewritten(original)), check_dtype=False)
