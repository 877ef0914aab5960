"""Runs in a process of its own: replays a reproduction's calls, in eager mode and under tracers.

The run on the unpatched code saves its eager results. Every later run is compared with those.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rewriter.jax_bridge import import_torchax
from rewriter.loading.failures import one_line

TOLERANCE = 1e-4
STATELESS = ("jax", "onnx")


def probe(request: dict[str, Any]) -> dict[str, str]:
    scope: dict[str, Any] = {}
    exec(compile(request["code"], "<reproduction>", "exec"), scope)
    build, calls = scope["build"], scope["calls"]
    with torch.no_grad():
        if not os.path.exists(request["expected"]):
            fresh = [_tensors(build()(*args, **kwargs)) for args, kwargs in calls()]
            torch.save({"in_order": _replayed(build(), calls()), "fresh": fresh}, request["expected"])
        expected, verdicts = torch.load(request["expected"]), {}
        for tracer in request["tracers"]:
            try:
                results = _replayed(_TRACERS[tracer](build(), *calls()[0]), calls())
            except Exception as error:  # Each tracer has its own ways to fail.
                verdicts[tracer] = f"fails: {one_line(error, 100).partition(' Explanation:')[0]}"
                continue
            wanted = expected["fresh" if tracer in STATELESS else "in_order"]
            verdicts[tracer] = _verdict(results, wanted, 0 if tracer == "eager" else TOLERANCE)
    return verdicts


def _replayed(function: Callable[..., Any], calls: list[Any]) -> list[list[torch.Tensor]]:
    torch.manual_seed(0)
    return [_tensors(function(*args, **kwargs)) for args, kwargs in calls]


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf.detach().clone() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _verdict(results: list[list[torch.Tensor]], expected: list[list[torch.Tensor]], tolerance: float) -> str:
    if [[t.shape for t in call] for call in results] != [[t.shape for t in call] for call in expected]:
        return "WRONG: other shapes"
    pairs = [
        (a.double(), b.double()) for x, y in zip(results, expected, strict=True) for a, b in zip(x, y, strict=True)
    ]
    worst = max((float((a - b).nan_to_num(0).abs().max()) for a, b in pairs if a.numel()), default=0.0)
    is_close = all(torch.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
    return f"{'ok' if is_close else 'WRONG'}: differs by {worst:.2g}"


def _compiled(model: torch.nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
    return torch.compile(model, fullgraph=True, backend="eager")


def _exported(model: torch.nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
    return torch.export.export(model, args, kwargs).module()


def _as_onnx(model: torch.nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
    flat = _Flat(model, args, kwargs)
    flat.training = model.training
    program = torch.onnx.export(flat, tuple(_tensors((args, kwargs))), dynamo=True, verbose=False)
    return lambda *args, **kwargs: program(*_tensors((args, kwargs)))


def _as_fx(model: torch.nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
    flat = _Flat(model, args, kwargs)
    graph = torch.fx.symbolic_trace(flat, concrete_args=(torch.fx.PH,) * len(flat.slots))
    return lambda *args, **kwargs: graph(*_tensors((args, kwargs)))


def _jitted(model: torch.nn.Module, *example: Any) -> Callable[..., Any]:
    torchax = import_torchax()
    import jax
    import numpy

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        weights, function = torchax.extract_jax(_Flat(model, args, kwargs))
        arrays = tuple(jax.numpy.asarray(tensor.numpy()) for tensor in _tensors((args, kwargs)))
        return [torch.from_numpy(numpy.array(array)) for array in jax.jit(function)(weights, arrays)]

    return run


class _Flat(torch.nn.Module):
    """Takes the tensors of a call by position, and keeps the other arguments of the example."""

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.model = model
        leaves, self.layout = pytree.tree_flatten((args, kwargs))
        self.slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.fixed = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        leaves = list(self.fixed)
        for position, index in enumerate(self.slots):
            leaves[index] = tensors[position]
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        outputs = pytree.tree_leaves(self.model(*args, **kwargs))
        return [leaf for leaf in outputs if isinstance(leaf, (torch.Tensor, torch.fx.Proxy))]


_TRACERS: dict[str, Any] = {
    "eager": lambda model, args, kwargs: model,
    "compile": _compiled,
    "export": _exported,
    "onnx": _as_onnx,
    "fx": _as_fx,
    "jax": _jitted,
}

if __name__ == "__main__":
    print("\n" + json.dumps(probe(json.load(sys.stdin))))
