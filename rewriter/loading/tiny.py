"""Build a small instance of an architecture, with random weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from rewriter.errors import UsageError
from rewriter.loading import catalog
from rewriter.loading.complete import complete
from rewriter.loading.failures import MissingPackageError, one_line
from rewriter.loading.inputs import infer_inputs
from rewriter.loading.overrides import with_overrides
from rewriter.loading.shrink import Cuts, shrink

MAX_PARAMETERS = 150_000_000
_ATTEMPTS = (
    Cuts(),
    Cuts(extent=False),
    Cuts("ratio"),
    Cuts("ratio", extent=False),
    Cuts(depth=False, extent=False),
    Cuts("keep", extent=False),
    Cuts(extent=False, vocabulary=False),
    Cuts("ratio", depth=False, extent=False),
    Cuts("keep", depth=False, extent=False, vocabulary=False),
)


def build_model_type(model_type: str, overrides: Mapping[str, Any] | None = None) -> torch.nn.Module:
    try:
        with _quiet():
            names = catalog.model_types()[model_type]
            classes = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
            config = (classes[0].config_class or transformers.CONFIG_MAPPING[model_type])()
    except ImportError as error:
        raise MissingPackageError(f"{model_type} needs another package: {one_line(error)}") from error
    except Exception as error:
        raise UsageError(f"{model_type} has no default configuration; name a checkpoint: {one_line(error)}") from error
    return build_tiny(classes, config, overrides or {})


def build_tiny(classes: Sequence[Any], config: Any, overrides: Mapping[str, Any]) -> torch.nn.Module:
    """Return the smallest version of the first class that runs. The weights are the same every time.

    A version that runs on all its kinds of input wins over one that runs on text alone.
    """
    errors: list[Exception] = []
    for cls in classes:
        partial = None
        with _quiet():
            for model in _versions(cls, config, overrides, errors):
                try:
                    if not infer_inputs(model).left_out:
                        return model
                    partial = partial or model
                except UsageError as error:
                    errors.append(error)
        if partial is not None:
            return partial
    name = config.model_type or type(config).__name__
    if missing := next((error for error in errors if isinstance(error, ImportError)), None):
        raise MissingPackageError(f"{name} needs another package: {one_line(missing)}") from missing
    cause = next((error for error in errors if isinstance(error, UsageError)), errors[0])
    raise UsageError(f"cannot build a tiny {name}: {one_line(cause).removeprefix('UsageError: ')}") from cause


def _versions(
    cls: Any, config: Any, overrides: Mapping[str, Any], errors: list[Exception]
) -> Iterator[torch.nn.Module]:
    full = complete(with_overrides(config, config.to_dict(), overrides))
    tried = []
    for cuts in _ATTEMPTS:
        fields = with_overrides(config, shrink(full, cuts), overrides)  # what the user set is never shrunk
        if fields in tried:
            continue
        tried.append(fields)
        try:
            with torch.device("meta"):
                size = sum(p.numel() for p in _construct(cls, config, fields).parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"{size:,} parameters remain")
            model = _construct(cls, config, fields)
        except Exception as error:  # each architecture has its own way to refuse a configuration
            errors.append(error)
        else:
            yield model.float().eval()


def _construct(cls: Any, config: Any, fields: Mapping[str, Any]) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return cls(type(config)(**with_overrides(config, fields, {})))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Attempts that are thrown away would warn about configurations that the user never sees."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
