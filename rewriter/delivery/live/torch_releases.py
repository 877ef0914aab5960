"""The release of torch that runs a rewritten model, and whether the helpers were tested on it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch

from rewriter.analysis.contracts import COMPILING
from rewriter.errors import RewriteWarning
from rewriter.findings import Finding

TESTED = ((2, 13), (2, 14))


def torch_release() -> tuple[int, ...]:
    """Return the major and the minor version."""
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def warn_if_untested(findings: Iterable[Finding]) -> None:
    """Warn the caller of the calling function of edits whose helpers use private API of an untested torch."""
    edits = [f for f in findings if f.status == "fixed" and f.tier != "plain" and COMPILING.intersection(f.blocks)]
    if edits and torch_release() not in TESTED:
        tested = " and ".join(f"{major}.{minor}" for major, minor in TESTED)
        message = (
            f"{len(edits)} edit(s) rest on private parts of torch, and are tested on torch {tested}, not on "
            f'{torch.__version__}. Pass verify="trace" to try them, or plain=True to leave out the emulator.'
        )
        warnings.warn(message, RewriteWarning, stacklevel=3)
