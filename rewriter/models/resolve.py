"""Decide what a MODEL argument names, and load it."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.errors import UsageError
from rewriter.models.readable import readable
from rewriter.models.spec import ModelSpec

if TYPE_CHECKING:
    import torch


def load_model(spec: ModelSpec) -> torch.nn.Module:
    """Return the model in evaluation mode, not rewritten. A folder with a config.json wins over a model type."""
    path = Path(spec.name).expanduser()
    is_folder = (path / "config.json").is_file()
    if not spec.name or (not is_folder and spec.name.startswith((".", "/", "~"))):
        raise UsageError(f"{spec.name!r} is not a folder with a config.json")

    from rewriter.models import catalog, checkpoint, tiny

    if is_folder:
        with readable(path) as location:
            return checkpoint.load_checkpoint(location, spec)
    types = catalog.model_types()
    if spec.name in types:
        return tiny.build_model_type(spec.name, spec.overrides)
    if path.exists():
        raise UsageError(f"{spec.name!r} is not a folder with a config.json")
    try:
        return checkpoint.load_checkpoint(spec.name, spec)
    except UsageError as error:
        if close := difflib.get_close_matches(spec.name, types, n=1):
            raise UsageError(f"{error} Did you mean the model type {close[0]!r}?") from error
        raise
