from __future__ import annotations

import ast
from typing import Any

from rewriter.engine.code import Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.exits import GROUP, MAX_NESTED, exits_in
from rewriter.transforms.traced_forms import arms_of, if_chain


def _chain(arms: int) -> str:
    tests = [f"if x.sum() > {4 - limit}:\n    x = x + {limit}\n" for limit in range(arms)]
    return "el".join(tests) + "else:\n    x = -x\nreturn x"


@rule(Stage.NORMALISE, fixes=[Example(_chain(MAX_NESTED + 1))], leaves=[Example(_chain(2))])
def long_chain(subject: Subject) -> Outcomes:
    """A long chain of `elif` on tensor values becomes a sequence of branches, with a flag for whether one was taken.

    Lowered as it is, each arm would be nested in the one before. `--plain` keeps the chain, since the flag may need
    the emulator.
    """
    if subject.options.plain:
        return
    for node in subject.find(ast.If):
        arms = [] if subject.draft.is_elif(node) else arms_of(subject, node)
        tests = [test for test, _ in arms if test is not None and subject.decides(test)]
        if len(tests) <= MAX_NESTED or exits_in([node], ast.Return, ast.Break, ast.Continue):
            continue
        flag = subject.fresh("pending")
        done = statements("{flag} = False", flag=flag)
        arms = [(test, [body, done]) for test, body in arms]
        groups = [arms[start : start + GROUP] for start in range(0, len(arms), GROUP)]
        first, *others = map(_as_statement, groups)
        code = [statements("{flag} = True", flag=flag), first, *(if_chain([(flag, a)]) for a in others)]
        # Taken back in the plain attempt, it would leave the nested form to be lowered there.
        prepares = [] if subject.is_plain else [node]
        yield Edit(node, "Tensor values decide among many arms.", [Replace(node, code)], prepares=prepares)


def _as_statement(arms: list[tuple[Any, Any]]) -> Any:
    test, body = arms[0]
    return body if test is None else if_chain(arms)
