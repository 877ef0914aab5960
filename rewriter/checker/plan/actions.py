"""Things that users do with a model, other than call it."""

from __future__ import annotations

import math
import sys
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from rewriter.checker.call_results import seed_all
from rewriter.checker.calls import Call
from rewriter.checker.numbers import GRADIENT, Named, leaves_of
from rewriter.checker.plan.variations import named_tensors
from rewriter.checker.steps import Change, forward


def backward(names: Sequence[str], model: torch.nn.Module, call: Call) -> Named:
    """Return the output and gradients. A missing one counts as zero, which `where` and `cond` give an untaken arm."""
    model.zero_grad(set_to_none=True)
    inputs = [(name, t.requires_grad_()) for name, t in named_tensors(call) if t.is_floating_point()]
    with torch.enable_grad():
        output = call.map(torch.clone).on(model)  # a model may write to its arguments, which a leaf forbids
        tensors = [t for t in leaves_of(output).values() if isinstance(t, torch.Tensor) and t.requires_grad]
        if tensors:
            torch.autograd.backward(tensors, [_cotangent(tensor) for tensor in tensors])
    weights = dict(model.named_parameters(remove_duplicate=False))
    result = Named({"output": output})
    for index, (name, leaf) in enumerate([*inputs, *((name, weights[name]) for name in names if name in weights)]):
        key = GRADIENT + name + (f" ({index})" if GRADIENT + name in result else "")
        result[key] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return result


def _cotangent(tensor: torch.Tensor) -> torch.Tensor:
    """Return uneven weights, because a plain sum has no gradient through a softmax or a normalisation."""
    return torch.arange(tensor.numel(), dtype=torch.float64).cos().view(tensor.shape).to(tensor)


def saved_state(model: torch.nn.Module, call: Call) -> Named:
    return Named({"state_dict": {name: _snapshot(value) for name, value in model.state_dict().items()}})


def _snapshot(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) and value.numel() < 2**20 else value


def reload(loader: Any, model: torch.nn.Module, call: Call, dtype: torch.dtype | None = None) -> Named:
    """Save the model, load it as `loader` or else as its own class, and call the result."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        weight = next(model.parameters())
        keyword = "torch_dtype" if sys.modules["transformers"].__version__.startswith("4.") else "dtype"
        loaded = (loader or type(model)).from_pretrained(folder, **{keyword: dtype or weight.dtype})
        seed_all(0)
        return forward(loaded.to(weight.device), call)


def autocast(model: torch.nn.Module, call: Call) -> Named:
    device = next((tensor.device.type for tensor in call.tensors), "cpu")
    with torch.autocast(device, torch.bfloat16):
        return forward(model, call)


def after(change: Change, model: torch.nn.Module, call: Call) -> Named:
    change(model)
    return forward(model, call)


def perturb_weights(names: Sequence[str], model: torch.nn.Module, strength: float = 1.0) -> None:
    """Add the same noise to both models.

    Fresh weights hide mistakes: biases are zero, gains are one, and attention is so flat that positions hardly
    matter. Values that a model has worked out from its weights and kept go stale here, too.
    """
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in names:
        weight = weights[name]
        if weight.is_floating_point() and weight.numel():
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            size = strength * 0.7 / math.sqrt(max(weight.shape[1:].numel(), 16)) if weight.dim() > 1 else 0.1
            weight.add_((size * noise).to(weight))


def convert(dtype: torch.dtype, model: torch.nn.Module) -> None:
    model.to(dtype)


def set_field(name: str, value: Any, model: torch.nn.Module) -> None:
    setattr(model.config, name, value)


def use_eager_attention(model: torch.nn.Module) -> None:
    if hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation("eager")
    else:
        model.config._attn_implementation = "eager"


def grow_vocabulary(model: torch.nn.Module) -> None:
    model.resize_token_embeddings(model.get_input_embeddings().weight.shape[0] + 8, mean_resizing=False)
