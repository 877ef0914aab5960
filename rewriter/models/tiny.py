"""Build a small instance of an architecture, with random weights."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from rewriter.errors import UsageError
from rewriter.models import catalog
from rewriter.models.complete import complete
from rewriter.models.failures import MissingPackageError, one_line
from rewriter.models.inputs import infer_inputs
from rewriter.models.overrides import with_overrides
from rewriter.models.shrink import Cuts, shrink
from rewriter.models.shrink.fields import Fields

MAX_PARAMETERS = 150_000_000
_MAX_PARAMETERS_FOR_MEDIA = 30_000_000  # the most that is worth trying once a version runs on text
_ATTEMPTS = (
    # What to cut, and whether to guess at fields that are unset.
    (Cuts(head_size=32), False),
    (Cuts(), False),
    (Cuts(), True),
    (Cuts(head_size=64), False),
    (Cuts(extent=False), False),
    (Cuts("ratio"), False),
    (Cuts("ratio", extent=False), False),
    (Cuts(depth=False, extent=False), False),
    (Cuts("keep", extent=False), False),
    (Cuts(extent=False, vocabulary=False), False),
    (Cuts("ratio", depth=False, extent=False), False),
    (Cuts("keep", depth=False, extent=False, vocabulary=False), False),
)


def build_model_type(model_type: str, overrides: Mapping[str, Any] | None = None) -> torch.nn.Module:
    try:
        with _quiet():
            names = catalog.model_types()[model_type]
            classes = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
            config = (classes and classes[0].config_class or transformers.CONFIG_MAPPING[model_type])()
    except ImportError as error:
        raise MissingPackageError(f"{model_type} needs another package: {one_line(error)}") from error
    except Exception as error:
        raise UsageError(f"{model_type} has no default configuration; name a checkpoint: {one_line(error)}") from error
    if not classes:
        raise UsageError(f"transformers does not export {names[0]}, the class of {model_type}")
    return build_tiny(classes, config, overrides or {})


def build_tiny(classes: Sequence[Any], config: Any, overrides: Mapping[str, Any]) -> torch.nn.Module:
    """Return the smallest version of the first class that runs. The weights are the same every time.

    A version that runs on all its kinds of input wins over one that runs on text alone.
    """
    errors: list[Exception] = []
    for cls in classes:
        partial = None
        with _quiet():
            for fields in _versions(config, overrides):
                most = MAX_PARAMETERS if partial is None else _MAX_PARAMETERS_FOR_MEDIA
                try:
                    model = _build(cls, config, fields, most)
                    if not infer_inputs(model).left_out:
                        return model
                    partial = model if partial is None else partial
                except Exception as error:  # each architecture has its own way to refuse a configuration
                    errors.append(error)
        if partial is not None:
            return partial
    name = config.model_type or type(config).__name__
    if missing := next((error for error in errors if isinstance(error, ImportError)), None):
        raise MissingPackageError(f"{name} needs another package: {one_line(missing)}") from missing
    cause = next((error for error in errors if isinstance(error, UsageError)), errors[0])
    raise UsageError(f"cannot build a tiny {name}: {one_line(cause).removeprefix('UsageError: ')}") from cause


def _versions(config: Any, overrides: Mapping[str, Any]) -> list[Fields]:
    full = with_overrides(config, config.to_dict(), overrides)
    versions: list[Fields] = []
    for cuts, guess in _ATTEMPTS:
        fields = with_overrides(config, shrink(complete(full, guess), cuts), overrides)  # the user's values stay
        if fields not in versions:
            versions.append(fields)
    return versions


def _build(cls: Any, config: Any, fields: Fields, most: int) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            size = sum(p.numel() for p in cls(type(config)(**copy.deepcopy(fields))).parameters())
        if size > most:
            raise ValueError(f"{size:,} parameters remain")
        torch.default_generator.manual_seed(0)
        return cls(type(config)(**copy.deepcopy(fields))).float().eval()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers, which would warn about discarded configurations that the user never sees."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
