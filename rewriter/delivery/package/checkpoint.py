"""The files of a model other than its rewritten code: the configuration, the weights, the tokenizer and the like."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from rewriter.delivery.package.folder import MANIFEST
from rewriter.errors import UsageError
from rewriter.models import ModelSpec, catalog
from rewriter.models.failures import one_line

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# A package is made to be published, so it takes no hidden files and no training state, at any depth.
_PRIVATE = [".*", "__pycache__", "checkpoint-*", "global_step*", "runs", "wandb", "logs", "*.log", "events.out.*"]
_PRIVATE += ["optimizer*", "scheduler.*", "scaler.pt", "rng_state*", "training_args.*", "trainer_state.json"]
_PRIVATE += ["*_results.json", "*.pem", "*.key", "*.env"]
# At the top: what the package writes itself, and the same weights in other formats.
_REPLACED = ["config.json", "*.index.json", "model*.safetensors", "pytorch_model*", "consolidated*", "original"]
_REPLACED += ["*.h5", "*.msgpack", "*.ot", "*.ckpt*", "*.gguf", "*.tflite", "*.onnx*", "onnx", "openvino*", "coreml"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    weights: dict[str, Path]
    companions: dict[str, Path]
    """By their paths in the package."""
    is_random: bool
    revision: str = ""
    """The commit, for a model from the Hub."""


def gather(spec: ModelSpec, model: Any, scratch: Path, notify: Callable[[str], None]) -> Checkpoint:
    """Find the model's files. Random weights are saved under `scratch`, and all other files stay where they are."""
    folder, revision = Path(spec.name).expanduser(), ""
    is_local = (folder / "config.json").is_file()
    is_type = not is_local and spec.name in catalog.model_types()
    if not (is_local or is_type):
        folder = _snapshot(spec.name, notify)
        revision = folder.name
    companions = {} if is_type else _companions(folder)
    if is_type or spec.tiny:
        model.save_pretrained(folder := scratch / "random")
        companions |= {name: path for name, path in _companions(folder).items() if name.endswith(".json")}
    config = _read_json(folder / "config.json")
    if spec.overrides and not (is_type or spec.tiny):
        config = json.loads(model.config.to_json_string())
    config.pop("_name_or_path", None)
    weights = _weights(folder)
    companions = {name: path for name, path in companions.items() if name not in weights}
    return Checkpoint(config, weights, companions, is_type or spec.tiny, revision)


def _snapshot(name: str, notify: Callable[[str], None]) -> Path:
    """Return the model's folder in the Hub's cache, after fetching the files that loading did not need."""
    folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    try:
        for file in huggingface_hub.list_repo_files(name, revision=folder.name):
            if _is_companion(file):
                huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    except Exception as error:  # The Hub client and its transport have many types of error.
        notify(f"only cached tokenizer and processor files are included, for the Hub says: {one_line(error, 120)}")
    return folder


def _is_companion(name: str) -> bool:
    parts = name.split("/")
    is_private = any(fnmatch.fnmatchcase(part, pattern) for part in parts for pattern in _PRIVATE)
    return not is_private and not any(fnmatch.fnmatchcase(parts[0], pattern) for pattern in _REPLACED)


def _companions(folder: Path) -> dict[str, Path]:
    """Find the checkpoint's other files, in its subfolders too. A package that was written there is left out."""
    paths: dict[str, Path] = {}
    for parent, subfolders, files in os.walk(folder):
        if MANIFEST in files and Path(parent) != folder:
            subfolders.clear()
        else:
            paths |= {Path(parent, file).relative_to(folder).as_posix(): Path(parent, file) for file in files}
    found = {name: path for name, path in sorted(paths.items()) if _is_companion(name) and path.is_file()}
    return {"README.original.md" if name == "README.md" else name: path for name, path in found.items()}


def _weights(folder: Path) -> dict[str, Path]:
    name = next((name for name in _WEIGHTS if (folder / name).is_file()), None)
    if name is None:
        raise UsageError(f"{folder} has none of {', '.join(_WEIGHTS)}")
    shards = sorted(set(_read_json(folder / name)["weight_map"].values())) if name.endswith(".json") else []
    if outside := [shard for shard in shards if Path(shard).name != shard or not (folder / shard).is_file()]:
        raise UsageError(f"{folder / name} names {outside[0]!r}, which is not a file beside it")
    return {file: folder / file for file in (name, *shards)}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {one_line(error)}") from error
