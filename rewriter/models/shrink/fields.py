"""A configuration as a dictionary."""

from __future__ import annotations

from typing import Any, TypeGuard

Fields = dict[str, Any]
VOCABULARY = 512
PER_LAYER = "per_layer_config"


def is_int(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def nested(fields: Fields) -> dict[str, Fields]:
    return {
        key: value
        for key, value in fields.items()
        if isinstance(value, dict) and key != PER_LAYER and (key.endswith("config") or "model_type" in value)
    }


def map_ints(value: Any, change: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map_ints(item, change) for item in value)
    return change(value) if is_int(value) else value
