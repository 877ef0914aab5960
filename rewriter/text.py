"""The library's entry point for source text. It imports neither torch nor transformers."""

from __future__ import annotations

import os

from rewriter.delivery.files import Rewritten, rewrite_module
from rewriter.engine.options import Names, Options
from rewriter.errors import UsageError
from rewriter.sources.files import plain_newlines, with_newlines_of
from rewriter.sources.library import package_root
from rewriter.sources.module import SourceModule


def rewrite_source(
    text: str,
    path: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    only: Names = None,
    skip: Names = None,
    unsafe: bool = False,
    line_length: int = 119,
    plain: bool = False,
    state: str = "keep",
) -> Rewritten:
    """Rewrite the text of a module, without running it. Return the new `text` and the `findings`.

    `path` is where the text lives. It names the findings, and lets relative imports be followed.
    The other options are those of `rewrite`.
    """
    if not isinstance(text, str):
        raise UsageError(f"expected source text, not {type(text).__name__}")
    options = Options.checked(target, only, skip, unsafe, line_length=line_length, plain=plain, state=state)
    name = "" if path is None else package_root(os.fspath(path))[1]
    module = SourceModule(plain_newlines(text), "<source>" if path is None else os.fspath(path), name)
    result = rewrite_module(module, options)
    return result._replace(text=text if result.text == module.text else with_newlines_of(text, result.text))
