"""Calls in a safetensors file."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

import safetensors
import safetensors.torch
import torch

from rewriter.checker.calls import Call
from rewriter.errors import UsageError

FORMAT_VERSION = "1"


def save_calls(calls: Sequence[Call], path: str | os.PathLike[str]) -> None:
    """Write calls to a file. Raise `TypeError` for an argument that is neither a tensor nor plain data."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach().cpu().contiguous().clone()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": {key: encode(item, f"{name}.{key}") for key, item in value.items()}}
        if isinstance(value, (list, tuple)):
            items = [encode(item, f"{name}.{index}") for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else {"list": items}
        return value

    layout = [[encode(c.args, str(i)), encode(dict(c.kwargs), str(i))] for i, c in enumerate(calls)]
    safetensors.torch.save_file(tensors, path, {"format_version": FORMAT_VERSION, "calls": json.dumps(layout)})


def load_calls(path: str | os.PathLike[str]) -> list[Call]:
    """Read calls from a file. Any other safetensors file is one call, with the names of its tensors as keywords."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read calls from {path}: {error}") from error
    if "calls" not in metadata:
        return [Call((), tensors)]
    if (version := metadata.get("format_version")) != FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}")

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return tensors[content]
        if kind == "dict":
            return {key: decode(item) for key, item in content.items()}
        return {"list": list, "tuple": tuple}[kind](map(decode, content))

    try:
        return [Call(decode(args), decode(kwargs)) for args, kwargs in json.loads(metadata["calls"])]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read calls from {path}: its list of calls is damaged") from error
