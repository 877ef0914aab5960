"""New code, described by templates. `{name}` in a template is filled by the part of that name.

A part is an `ast` node of the function (its source is used, comments included), another piece of code, a list of
those, or a string that holds a name or a dotted path. A list fills a line with statements, a call with arguments,
a signature with parameters, and any other place with a tuple.
"""

from __future__ import annotations

import ast
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Template:
    text: str
    parts: Mapping[str, Any]
    is_expression: bool


@dataclasses.dataclass(frozen=True)
class Moved:
    """Source of the function, with some of the nodes inside it replaced."""

    nodes: ast.expr | Sequence[ast.stmt]
    replacing: Mapping[Any, Any]
    with_comments: bool = True
    """Whether the comments above the first statement come along."""


def expression(text: str, /, **parts: Any) -> Template:
    """Describe an expression. `{rt}` needs no part: it is the name of the runtime."""
    return Template(text, parts, is_expression=True)


def statements(text: str, /, **parts: Any) -> Template:
    return Template(text, parts, is_expression=False)


def literal(value: Any) -> Template:
    """Describe a string, a number, or a tuple of numbers."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
    return expression(escaped(text))


def escaped(source: str) -> str:
    """Return the text of a template that has no parts, and gives `source` as it is."""
    return source.replace("{", "{{").replace("}", "}}")


def tuple_of(items: Sequence[Any]) -> Template:
    slots = {f"item{index}": item for index, item in enumerate(items)}
    text = ", ".join(f"{{{slot}}}" for slot in slots)
    return expression(f"({text},)" if len(items) == 1 else f"({text})", **slots)


def call(function: Any, *args: Any, **keywords: Any) -> Template:
    """Describe a call. `function` may be a template's text, such as `"{rt}.cond"`. `None` leaves a keyword out."""
    given = {name: value for name, value in keywords.items() if value is not None}
    head = function if isinstance(function, str) else "{function}"
    slots = ["{args}"] if args else []
    slots += [f"{name}={{keyword_{name}}}" for name in given]
    parts = {f"keyword_{name}": value for name, value in given.items()}
    return expression(f"{head}({', '.join(slots)})", function=function, args=list(args), **parts)


@dataclasses.dataclass(frozen=True)
class Replace:
    """Put `code` in the place of an expression, a statement, or consecutive statements."""

    target: ast.AST | Sequence[ast.stmt]
    code: Any


@dataclasses.dataclass(frozen=True)
class InsertBefore:
    target: ast.stmt
    code: Any


@dataclasses.dataclass(frozen=True)
class Decorate:
    """Add an innermost decorator."""

    target: ast.FunctionDef
    code: Any


Change = Replace | InsertBefore | Decorate


def chained(word: str, parts: list[Any]) -> Any:
    """Describe the parts joined by an operator, such as `" and "`."""
    slots = {f"part{index}": part for index, part in enumerate(parts)}
    return expression(word.join(f"{{{slot}}}" for slot in slots), **slots)
