"""What a model shows of the inputs that it takes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

Keywords = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Draw:
    """The size of one call, and the source of its random values."""

    batch: int
    length: int
    generator: torch.Generator
    turned: bool = False
    """Images whose shape is free get the other aspect ratio."""

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.long)

    def rows(self, *row: int) -> torch.Tensor:
        return torch.tensor([row] * self.batch)


Part = Callable[[Draw], Keywords]
"""Makes the arguments of one kind, such as text or images."""


class Traits:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        # A wrapper that passes everything on, such as PEFT's, takes what the model inside it takes.
        inner = next((m for m in model.modules() if hasattr(type(m), "main_input_name")), model)
        own = _parameters(model)
        passes_on = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())
        self.parameters = {**_parameters(inner), **own} if passes_on else own
        self.takes_any_keyword = passes_on
        self.config: Any = getattr(inner, "config", None)
        self.main: str = getattr(inner, "main_input_name", "")

    def takes(self, name: str) -> bool:
        return name in self.parameters

    @property
    def required(self) -> list[str]:
        return [name for name, p in self.parameters.items() if p.default is p.empty]

    def configs(self, prefer: str = "") -> list[Any]:
        """Return the configuration and those nested in it. Those whose name has a word of `prefer` come first."""
        found = list(_walk(self.config, "")) if hasattr(self.config, "to_dict") else [("", self.config)]
        found.sort(key=lambda item: not any(word in item[0] for word in prefer.split()))
        return [config for _, config in found]

    def setting(self, names: str, default: Any = None, prefer: str = "") -> Any:
        """Return the first of the space-separated fields that any configuration sets."""
        return next(iter(self.settings(names, prefer)), default)

    def settings(self, names: str, prefer: str = "") -> list[Any]:
        found = []
        for config in self.configs(prefer):
            for name in names.split():
                value = _field(config, name)
                if value is not None and value not in found:
                    found.append(value)
        return found

    @property
    def vocabulary(self) -> int:
        tables = [m.num_embeddings for m in self.model.modules() if isinstance(m, torch.nn.Embedding)]
        return self.setting("vocab_size src_vocab_size", tables[0] if tables else 32, prefer="text")

    @property
    def special_tokens(self) -> dict[str, int]:
        found = {}
        for config in reversed(self.configs()):
            for name, value in getattr(config, "__dict__", {}).items():
                value = value[0] if isinstance(value, list) and value else value
                if name.endswith(("token_id", "token_index")) and isinstance(value, int):
                    found[name] = value
        return found


def _field(config: Any, name: str) -> Any:
    try:
        return getattr(config, name, None)
    except Exception:  # a property that refuses, such as a field that differs from layer to layer
        return None


def _parameters(module: torch.nn.Module) -> dict[str, inspect.Parameter]:
    found = inspect.signature(module.forward).parameters
    return {name: p for name, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _walk(config: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, config
    for name, value in vars(config).items():
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            yield from _walk(value, f"{path}.{name}")
