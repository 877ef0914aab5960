"""Compares what the two sides of a branch produce."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from rewriter.analysis.optionals import escaping_optionals
from rewriter.analysis.ranks import ranks_differ
from rewriter.analysis.values import ARRAYS, Kind, Value
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import Unlowerable

SAME_FORM = "Return the same structure from both sides, or make this decision in the caller."


def require_same_form(
    subject: Subject, at: ast.AST, pairs: Sequence[tuple[Value, Value]], sources: Sequence = ()
) -> None:
    """Raise unless both sides give results of the same structure and rank.

    `sources` are the pairs of expressions that give the results, where those are known.
    """
    if where := escaping_optionals(subject.program).get(subject.place(at)):
        raise Unlowerable(
            f"decides whether a value is None, which reaches code that cannot ask that ({where})", SAME_FORM
        )
    if any(ranks_differ(subject.facts, first, second) for first, second in sources):
        raise Unlowerable("its two sides give tensors of different rank", SAME_FORM)
    for first, second in pairs:
        _compare(first, second)


def _compare(a: Value, b: Value) -> None:
    if a.items is not None and b.items is not None and a.only(Kind.CONTAINER) and b.only(Kind.CONTAINER):
        if len(a.items) != len(b.items):
            raise Unlowerable("its two sides give tuples of different length", SAME_FORM)
        for first, second in zip(a.items, b.items, strict=True):
            _compare(first, second)
    elif any(x.only(Kind.CONTAINER) and y.only(ARRAYS) for x, y in ((a, b), (b, a))):
        raise Unlowerable("one side gives a tensor where the other gives a tuple or a list", SAME_FORM)
    elif (a.names() or b.names()) and a.constants and b.constants and a.constants != b.constants:
        raise Unlowerable(
            "chooses between strings, which a graph cannot hold", "Use a number or a bool in their place."
        )


def are_plain_tensors(pairs: Sequence[tuple[Value, Value]]) -> bool:
    """Return whether `torch.cond` takes the results as they are."""
    for a, b in pairs:
        if a.items is not None and b.items is not None and a.only(Kind.CONTAINER) and b.only(Kind.CONTAINER):
            if not are_plain_tensors(list(zip(a.items, b.items, strict=False))):
                return False
        elif not any(a.only(kind) and b.only(kind) for kind in (Kind.TENSOR | Kind.INPUT, Kind.NONE)):
            return False
    return True
