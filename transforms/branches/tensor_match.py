from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import Moved, Replace, chained, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.traced_forms import if_else

REASON = "The `match` statement depends on tensor values."


@rule(
    Stage.GUARD,
    fixes=[
        Example(
            "match int(x.sum().sign()):\n    case 1 | 0 if x.max() > 1:\n        x = x / 2\n"
            "    case -1:\n        x = -x\n    case _:\n        x = x + 1\nreturn x"
        )
    ],
    leaves=[Example("match x.dim():\n    case 1:\n        x = x[None]\nreturn x")],
)
def tensor_match(subject: Subject) -> Outcomes:
    """A `match` of a tensor's value against numbers becomes a chain of `if` statements, which is then lowered."""
    for node in subject.find(ast.Match):
        value = subject.value(node.subject)
        numbers = [_numbers(case.pattern) for case in node.cases]
        if None in numbers:
            if value.only(Kind.HOST):
                yield Refusal(node, f"{REASON} Not all of its patterns are numbers.", "Write it with `if` and `elif`.")
        elif value.may_be(DATA | Kind.INPUT):
            name = subject.fresh("matched")
            code = [statements("{name} = {value}", name=name, value=node.subject), *_chain(name, node.cases)]
            yield Edit(node, REASON, [Replace(node, code)], prepares=[node])


def _numbers(pattern: ast.pattern) -> list[Any] | None:
    """Return the numbers that `pattern` accepts: none for `_`, and `None` for a pattern of another kind."""
    match pattern:
        case ast.MatchAs(pattern=None, name=None):
            return []
        case ast.MatchValue(value=ast.Constant(value=int() | float()) | ast.UnaryOp() as number):
            return [ast.literal_eval(number)]
        case ast.MatchOr(patterns=patterns):
            options = [_numbers(option) for option in patterns]
            return [number for option in options for number in option or ()] if all(options) else None
    return None


def _chain(name: str, cases: list[ast.match_case]) -> list[Any]:
    if not cases:
        return []
    case, body = cases[0], Moved(cases[0].body, {})
    numbers = _numbers(case.pattern) or []
    equals = [expression("{name} == {number}", name=name, number=literal(number)) for number in numbers]
    tests = ([chained(" or ", equals)] if equals else []) + ([case.guard] if case.guard else [])
    return [if_else(chained(" and ", tests), body, _chain(name, cases[1:]))] if tests else [body]
