"""Apply `--config KEY=VALUE` to the fields of a configuration."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Mapping
from typing import Any

from rewriter.errors import UsageError

# transformers 5 renamed this field. Either spelling works on every release.
_ROPE_FIELDS = ("rope_parameters", "rope_scaling")
_UNSAVED_FIELDS = ("attn_implementation", "experts_implementation")


def with_overrides(config: Any, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `fields`, which describe `config`, with the overrides set."""
    changed = copy.deepcopy(dict(fields))
    for key, value in overrides.items():
        _set(config, changed, key, copy.deepcopy(value))
    return changed


def _set(config: Any, fields: dict[str, Any], key: str, value: Any) -> None:
    name, _, rest = key.partition(".")
    name = _field_name(config, fields, name)
    if rest:
        if fields.get(name) is None:
            fields[name] = {}
        if not isinstance(fields[name], dict):
            raise UsageError(f"--config {key}: {name} has no fields of its own")
        _set(getattr(config, name, None), fields[name], rest, value)
    elif isinstance(value, dict) and isinstance(fields.get(name), dict):
        fields[name].update(value)
        if "type" in value and "rope_type" in fields[name]:
            fields[name]["rope_type"] = value.get("rope_type", value["type"])
    else:
        fields[name] = value


def _field_name(config: Any, fields: Mapping[str, Any], name: str) -> str:
    if not hasattr(config, "to_dict"):  # a plain dictionary takes any key
        return name
    if name in _ROPE_FIELDS:
        name = next((field for field in _ROPE_FIELDS if field in fields), name)
    if name.lstrip("_") in _UNSAVED_FIELDS:
        return name.lstrip("_")
    name = config.attribute_map.get(name, name)
    if name in fields or hasattr(config, name) or name in inspect.signature(type(config)).parameters:
        return name
    close = difflib.get_close_matches(name, list(fields), n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(f"--config {name}: {type(config).__name__} has no such field.{hint}")
