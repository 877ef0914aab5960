"""Which model a command means: the MODEL argument and its options."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from rewriter.errors import UsageError


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    name: str
    """A Hub id, a local folder or a model type."""
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Configuration fields to set. A dot reaches into a nested one, as in `text_config.sliding_window`."""
    tiny: bool = False
    """Shrink a checkpoint's configuration and use random weights. A model type is always built that way."""
    trust_remote_code: bool = False

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> ModelSpec:
        return cls(args.model, dict(map(parse_override, args.config)), args.tiny, args.trust_remote_code)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a local folder, or a model type such as llama")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a configuration field; VALUE is JSON or text, and KEY may be dotted (repeatable)",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink a checkpoint's architecture; random weights")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the checkpoint")


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"--config takes KEY=VALUE, not {text!r}")
    for parse in (json.loads, ast.literal_eval):
        try:
            return key.strip(), parse(value)
        except (ValueError, SyntaxError):
            continue
    if value.lstrip().startswith(("{", "[")):
        raise UsageError(f"--config {key}: {value!r} is not valid JSON")
    return key.strip(), value
