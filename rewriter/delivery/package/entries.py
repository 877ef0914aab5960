"""The classes that users of a package load, and the Auto classes that lead to them."""

from __future__ import annotations

import sys
from typing import Any

import transformers

from rewriter.delivery.package.copying import REMOTE

_GENERAL = ("AutoModelWithLMHead", "AutoModelForPreTraining", "AutoModelForMultimodalLM", "AutoModelForVision2Seq")


def auto_classes(model: Any) -> dict[str, type]:
    """Return the model's own class and that of its base model, by the names of their Auto classes."""
    base = getattr(model, "base_model", model)
    offered = [type(model)]
    if isinstance(base, transformers.PreTrainedModel) and base.config is model.config:
        offered.append(type(base))
    is_remote = type(model).__module__.startswith(REMOTE)
    found = _named_by_config(model.config, offered) if is_remote else _known_to_library(model.config, offered)
    if type(model) not in found.values():
        found["AutoModel"] = type(model)
    return dict(sorted(found.items(), key=lambda item: (item[1] is not type(model), len(item[0]), item[0])))


def _named_by_config(config: Any, offered: list[type]) -> dict[str, type]:
    names = {f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}": cls for cls in offered}
    references = {auto: str(to).rpartition("--")[2] for auto, to in (getattr(config, "auto_map", None) or {}).items()}
    return {auto: names[to] for auto, to in references.items() if to in names and hasattr(transformers, auto)}


def _known_to_library(config: Any, offered: list[type]) -> dict[str, type]:
    found = {}
    for name, auto in vars(sys.modules[transformers.AutoModel.__module__]).items():
        mapping = getattr(auto, "_model_mapping", None) if name.startswith("Auto") else None
        if mapping is not None and type(config) in mapping:
            mapped = mapping[type(config)]
            if matches := [cls for cls in offered if cls in (mapped if isinstance(mapped, tuple) else [mapped])]:
                found[name] = matches[0]
    return found


def usual_loader(autos: dict[str, type]) -> str:
    """Pick an Auto class that gives the model's own class. The most general ones make the worst examples."""
    own = [auto for auto, cls in autos.items() if cls is next(iter(autos.values()))]
    return min(own, key=lambda auto: auto in _GENERAL)
