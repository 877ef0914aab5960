"""Splices edited functions, and what `__init__` gains, into the text of their module."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable

from rewriter.analysis.construction import REGISTRATION, initialisers_for
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.formatting import formatted
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome
from rewriter.sources.module import SourceFunction, SourceModule

CHANGE_NOTICE = "# Modified by trace-rewriter, so that the model can be traced."


def identifiers_in(module: SourceModule) -> set[str]:
    """Return every name of a variable, parameter, keyword, definition or import in the module."""
    words = (getattr(node, field, None) for node in ast.walk(module.tree) for field in ("id", "arg", "name"))
    return {word for word in words if isinstance(word, str)}


def edited_text(module: SourceModule, outcomes: Iterable[Outcome], options: Options) -> str:
    """Return the module's text with its functions edited. It does not import the runtime yet."""
    drafts: dict[SourceFunction, Draft] = {}
    setups: dict[SourceFunction, dict[str, None]] = collections.defaultdict(dict)
    for outcome in (outcome for outcome in outcomes if outcome.unit.source.module is module):
        if outcome.is_edited:
            drafts[outcome.unit.source] = outcome.draft
        if outcome.setup:
            for initialiser in filter(None, initialisers_for(outcome.unit)):
                setups[initialiser] |= dict.fromkeys(outcome.setup)
    for initialiser, added in setups.items():
        drafts[initialiser] = extended(drafts.get(initialiser, Draft.of(initialiser)), list(added), options)
    whole = next((drafts.pop(source) for source in list(drafts) if source.node.body is module.tree.body), None)
    return "\n".join(with_functions(module, {source: draft.own_lines for source, draft in drafts.items()}, whole))


def with_functions(module: SourceModule, new: dict[SourceFunction, list[str]], whole: Draft | None) -> list[str]:
    """Return the lines with `new` functions. `whole` is the file after the JAX rules, which leave those alone."""
    lines, floor = list(whole.lines if whole else module.lines), len(module.lines) + 1
    for source in sorted(new, key=lambda source: -source.first_line):
        if (last := source.node.end_lineno or 0) < floor:
            shift = whole.origins.index(last) - last if whole and whole.origins else 0
            lines[source.first_line - 1 + shift : last + shift], floor = new[source], source.first_line
    return lines


def extended(draft: Draft, added: list[str], options: Options) -> Draft:
    """Return the function with the statements in `added` at its end."""
    body = draft.node.body
    indent = draft.indent_at(draft.node.lineno) + draft.indent_unit
    splices, added = _registered_in_place(draft, added)
    if draft.lines[body[0].lineno - 1][: draft.start_of(body[0])[1]].strip():  # `def __init__(self): ...` on one line
        splices.append(Splice(draft.start_of(body[0]), draft.start_of(body[0]), f"\n{indent}"))
    end = (draft.last, len(draft.lines[draft.last - 1]))
    splices.append(Splice(end, end, "".join(f"\n{indent}{line}" for text in added for line in text.split("\n"))))
    return formatted(draft.spliced(splices), draft, options.line_length)


def _registered_in_place(draft: Draft, added: list[str]) -> tuple[list[Splice], list[str]]:
    """Turn `self.name = value` into `register_buffer` where `added` registers it. Also return the rest of `added`."""
    splices, targets = [], [ast.unparse(node) for node in ast.walk(draft.node) if _is_stored(node)]
    for statement in draft.node.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value) if targets.count(f"self.{name}") == 1:
                text = REGISTRATION.format(name=f'"{name}"')
                if text in added and draft.end_of(value) == draft.end_of(statement):
                    added = [other for other in added if other != text]
                    code = draft.text_between(draft.start_of(value), draft.end_of(value))
                    call = f'self.register_buffer("{name}", {code}, persistent=False)'
                    splices.append(Splice(draft.start_of(statement), draft.end_of(statement), call))
    return splices, added


def _is_stored(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
