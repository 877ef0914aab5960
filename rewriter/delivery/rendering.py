"""Fills the templates. Model names and configuration strings reach them only through these filters."""

from __future__ import annotations

import functools
import importlib.resources
import json
import re
from typing import Any

import jinja2


def render(name: str, /, **values: Any) -> str:
    """Fill the template whose path under `templates/` is `name`, without its suffix."""
    template = importlib.resources.files("rewriter.templates").joinpath(f"{name}.j2").read_text("utf-8")
    return _environment().from_string(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= _FILTERS
    return environment


def _python(text: str) -> str:
    return f'"{repr(text)[1:-1]}"' if '"' not in text else repr(text)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Return a Markdown code span."""
    ticks, space = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{space}{_one_line(text)}{space}{ticks}"


def _fenced(text: str, language: str) -> str:
    """Return a Markdown code block."""
    ticks = _ticks(text, 3)
    return "\n".join([f"{ticks}{language}", *map(_one_line, text.strip("\n").expandtabs(4).split("\n")), ticks])


def _prose(text: str) -> str:
    """Escape all Markdown in a sentence but its code spans."""
    parts = re.split(r"`([^`]+)`", _one_line(text))
    return "".join(_code(p) if i % 2 else re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", p) for i, p in enumerate(parts))


_FILTERS = {"python": _python, "json": _json, "code": _code, "fenced": _fenced, "prose": _prose}
