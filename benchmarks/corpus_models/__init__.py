"""Tiny models from libraries other than transformers, with random weights. There is one module for each library.

Each public function gives a model, and a function of a batch size and a length that makes random inputs for it.
"""

from __future__ import annotations

import importlib
import inspect

import torch

LIBRARIES = ("diffusers", "timm", "torchaudio", "sentence_transformers", "peft", "torch_geometric", "vector_quantize")
SIZES = ((2, 8), (2, 8), (3, 12))
"""The batch size and the length of each call."""

# PyPI's torchvision, which timm imports, has no kernels for the CPU build of torch, and expects these operators.
for _operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def builders():
    found = {}
    for library in LIBRARIES:
        module = importlib.import_module(f"{__name__}.from_{library}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                found[f"{library}.{name}"] = function
    return found


def build(name):
    """Return the model and its calls. A name that ends in `_training` is in training mode."""
    torch.manual_seed(0)
    model, inputs = builders()[name]()
    return model.train(name.endswith("_training")), [inputs(batch, length) for batch, length in SIZES]


def lengths(batch, length):
    """Random lengths from half of `length` up, of which the first is full."""
    return torch.randint(length // 2, length + 1, (batch,)).index_fill(0, torch.tensor(0), length)


def padding_mask(batch, length):
    return torch.arange(length) < lengths(batch, length)[:, None]
