"""Writes terms as statements. A term gets a variable if the source named it, or if it is used twice."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rewriter.transforms.segments.graph import EITHER, INDEX, SAME, Condition, Term

_SHORT = ("~{0}", "{0}.long()", "torch.full_like({0}, {1})", INDEX)
_MAX_REPEATED = 48


class _Line(NamedTuple):
    needs: tuple[Condition, ...]
    text: str


class Printer:
    def __init__(self, roots: Iterable[Term], fresh: Callable[[str], str]) -> None:
        self._fresh = fresh
        self._names: dict[Term, str] = {}
        self._lines: list[_Line] = []
        self._uses = collections.Counter[Term]()
        for term in {part for root in roots for part in root.parts()}:
            for index, arg in enumerate(term.args):
                self._uses[arg] += term.form.count(f"{{{index}}}")

    def statement(self, term: Term) -> None:
        """Add the statement that is the form of `term`, after those that it needs."""
        text = _filled(term.form, [self._text(arg) for arg in term.args])
        self._lines.append(_Line(term.needs, text))

    def source(self) -> str:
        return "\n".join(_blocks(self._lines))

    def _text(self, term: Term) -> str:
        if term not in self._names:
            text = _filled(term.form, [self._text(arg) for arg in term.args])
            is_short = term.form in _SHORT and not term.name and len(text) <= _MAX_REPEATED
            is_simple = is_short or text.isidentifier() or term.level is None
            if is_simple or not (term.name or self._uses[term] > 1):
                return text
            self._names[term] = self._fresh(term.name or _name_for(term))
            self._lines.append(_Line(term.needs, f"{self._names[term]} = {text}"))
        return self._names[term]


def inline(term: Term) -> str:
    """Return `term` as one expression."""
    return _filled(term.form, [inline(arg) for arg in term.args])


def as_test(term: Term) -> str:
    """Return an expression that is true if `term` is, or if it does not apply."""
    exceptions = [_condition((test, not truth)) for test, truth in term.needs]
    return f"({' or '.join([*exceptions, inline(term)])})" if exceptions else inline(term)


def _name_for(term: Term) -> str:
    if term.form.startswith("{0}[") and term.args[0].name:
        return term.args[0].name
    if term.category == "bool":
        return "mask"
    return "lengths" if term.form == EITHER else "index"


def _filled(form: str, args: list[str]) -> str:
    return args[0] if form == SAME else ast.unparse(ast.parse(form.format(*(f"({arg})" for arg in args))))


def _condition(condition: Condition) -> str:
    test, truth = condition
    text = inline(test)
    if not truth and test.form == "{0} is not {1}":
        return text.replace(" is not ", " is ")
    return text if truth else _filled("not {0}", [text])


def _blocks(lines: list[_Line]) -> Iterable[str]:
    """Yield the lines, each nested in the `if` and `else` blocks of its conditions."""
    open_if = None
    for condition, group in itertools.groupby(lines, lambda line: line.needs[0] if line.needs else None):
        if condition is None:
            yield from (line.text for line in group)
            open_if = None
            continue
        test, truth = condition
        is_else = open_if == (test, not truth)
        yield "else:" if is_else else f"if {_condition(condition)}:"
        yield from (f"    {text}" for text in _blocks([_Line(line.needs[1:], line.text) for line in group]))
        open_if = None if is_else else condition
