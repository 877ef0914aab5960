"""Runs in a process of its own: watches a reproduction's calls in eager mode, and saves what they showed."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from rewriter.analysis.example_run import observe
from rewriter.analysis.program import Evidence


def watch(code: str) -> Evidence:
    scope: dict[str, Any] = {}
    exec(compile(code, "<reproduction>", "exec"), scope)
    model = scope["build"]()
    names = inspect.signature(model.forward).parameters
    examples = [dict(zip(names, args, strict=False)) | kwargs if kwargs else args for args, kwargs in scope["calls"]()]
    return functools.reduce(Evidence.joined, (observe(model, example) for example in examples), Evidence())
