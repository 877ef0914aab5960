"""Load a checkpoint from the Hub or a folder, as the class that it names."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rewriter.errors import RewriterError, UsageError
from rewriter.models import catalog, tiny
from rewriter.models.failures import one_line
from rewriter.models.overrides import with_overrides
from rewriter.models.spec import ModelSpec


def load_checkpoint(location: str, spec: ModelSpec) -> torch.nn.Module:
    try:
        config = _read_config(location, spec.trust_remote_code)
        cls = _named_class(config, location, spec.trust_remote_code)
        if spec.tiny:
            return tiny.build_tiny([cls], config, spec.overrides)
        if spec.overrides:
            config = type(config).from_dict(with_overrides(config, config.to_dict(), spec.overrides))
        return cls.from_pretrained(location, config=config).eval()
    except RewriterError:
        raise
    except Exception as error:  # the Hub client, safetensors and each configuration raise types of their own
        raise UsageError(f"cannot load {spec.name!r}: {one_line(error)}") from error


def _read_config(location: str, trusted: bool) -> Any:
    fields, _ = transformers.PretrainedConfig.get_config_dict(location)
    # With a native model type transformers would load its stock class, silently: not the model that was named.
    if _remote_classes(fields.get("auto_map")) and not trusted:
        raise UsageError(f"{location!r} comes with its own code; pass --trust-remote-code to run it.")
    return transformers.AutoConfig.from_pretrained(location, trust_remote_code=trusted)


def _remote_classes(auto_map: dict[str, Any] | None) -> list[str]:
    return [reference for auto, reference in (auto_map or {}).items() if auto.startswith("AutoModel")]


def _named_class(config: Any, location: str, trusted: bool) -> Any:
    named = list(config.architectures or ())
    if trusted and (remote := _remote_classes(getattr(config, "auto_map", None))):
        reference = next((r for r in remote if r.rpartition(".")[2] in named), remote[0])
        return get_class_from_dynamic_module(reference, location)
    alike = catalog.with_same_head(config.model_type, named)
    for name in (*named, *alike, *catalog.model_types().get(config.model_type, ())):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise UsageError(f"transformers {transformers.__version__} has no model class for {location!r}.")
