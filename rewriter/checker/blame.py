"""Find the model's own line in a framework's traceback."""

from __future__ import annotations

import linecache
import re
import sysconfig
import traceback
from pathlib import Path

_FRAMEWORKS = {"torch", "jax", "jaxlib", "torchax", "flax", "numpy", "onnx", "onnxscript", "onnxruntime", "sympy"}
_PRODUCT = str(Path(__file__).parents[1])
_STANDARD = sysconfig.get_path("stdlib")
_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def blame(error: BaseException) -> str:
    """Return `path:line: source`, or nothing if the model's code is not involved."""
    for cause in reversed(causes(error)):
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        # Dynamo never runs the model's frames. It quotes them in its message.
        frames += [(path, int(line)) for path, line in _QUOTED_FRAME.findall(str(cause))]
        if own := [frame for frame in frames if _is_model_code(frame[0])]:
            path, line = own[-1]
            return f"{path}:{line}: {linecache.getline(path, line).strip()}".removesuffix(": ")
    return ""


def summary(error: BaseException) -> str:
    """Return the first line of the innermost error: the outer ones say only that tracing failed."""
    cause = causes(error)[-1]
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(cause)).strip().splitlines()
    return f"{type(cause).__name__}: {lines[0][:160]}" if lines else type(cause).__name__


def causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain


def _is_model_code(path: str) -> bool:
    if path.startswith("<"):
        return path.startswith("<rewritten ")
    installed = re.search(r"(?:site|dist)-packages[/\\](\w+)", path)
    if path.startswith(_PRODUCT):
        return False
    return installed[1] not in _FRAMEWORKS if installed else not path.startswith(_STANDARD)
