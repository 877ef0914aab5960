from __future__ import annotations

import ast
import itertools
from typing import Any

from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import callee_of
from rewriter.engine.code import Moved, Replace, statements
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.exits import (
    deciding_branch,
    ends_function,
    exits_in,
    is_while_true,
    statements_after,
    with_rest_folded_in,
    without_break,
    without_continue,
)
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule

_LOOPS = (ast.For, ast.While)


@jax_rule(
    Stage.NORMALISE,
    fixes=[
        JaxExample("if x.min() <= 0:\n    return jnp.zeros_like(x)\ny = jnp.log(x)\nreturn y * y"),
        JaxExample("for _ in range(3):\n    x = x * 2\n    if x.max() > 4:\n        break\nreturn x"),
        JaxExample("for _ in range(3):\n    x = x * 2\n    if x.max() > 4:\n        return x\nreturn -x"),
    ],
    leaves=[JaxExample("if x.ndim == 1:\n    return x\nreturn x + 1")],
)
def jax_early_exit(subject: JaxSubject) -> Outcomes:
    """A `return`, `break` or `continue` that depends on array values is restructured into plain branches.

    What follows a `return` becomes the other side. A `break` becomes a flag; a `for` loop is then traced to its full
    length, and each later iteration is skipped.
    """
    for jump in subject.find(ast.Return):
        if branch := deciding_branch(subject, jump, subject.scope_of(jump)):
            if (change := _without_return(subject, jump, branch)) is not None:
                yield Edit(branch, "Array values decide whether it returns here.", [change], prepares=[branch.test])
    for loop in subject.find(*_LOOPS):
        jumps = exits_in(loop.body, ast.Break, ast.Continue)
        branches = [found for jump in jumps if (found := deciding_branch(subject, jump, loop))]
        if jumps and isinstance(loop, ast.While) and subject.decides(loop.test):
            branches.append(loop)
        is_endless = isinstance(loop, ast.For) and subject.facts.external(callee_of(loop.iter)).startswith("itertools")
        if branches and not is_endless and not exits_in(loop.body, ast.Return):
            if exits_in(loop.body, ast.Continue):
                change = without_continue(subject, loop)
            else:
                flagged = without_break(subject, loop, leaves_when_eager=False)
                change = Replace(loop, [*_placeholders(subject, loop), *flagged])
            yield Edit(branches[0], "Array values decide how this loop goes on.", [change], prepares=[loop])


def _without_return(subject: JaxSubject, jump: ast.Return, branch: ast.stmt) -> Replace | None:
    """Take one step towards a function in which nothing follows the branches that hold `jump`."""
    outer = list(subject.ancestors(jump))
    outer = outer[: outer.index(subject.scope_of(jump))]
    if not all(isinstance(node, (ast.If, *_LOOPS)) for node in outer):
        return None
    if loop := next((node for node in outer if isinstance(node, _LOOPS)), None):
        return None if loop.orelse else _as_break(subject, jump, loop)
    node = next((node for node in outer[::-1] if not ends_function(subject, node)), None)
    if node is None or node not in (branch, *subject.ancestors(branch)):
        return None
    return with_rest_folded_in(node, statements_after(subject, node))


def _as_break(subject: JaxSubject, jump: ast.Return, loop: ast.For | ast.While) -> Replace:
    """Leave the loop, and return after it: the variables are then as the `return` found them."""
    following = statements_after(subject, loop)
    if following and ast.dump(following[0]) == ast.dump(jump):
        return Replace(jump, statements("break"))
    if is_while_true(loop) and exits_in(loop.body, ast.Return, ast.Break) == [jump]:
        moved = Moved([loop], {jump: statements("break")})
        return Replace(loop, [moved, statements("return {value}", value=jump.value or "None")])
    flag = subject.fresh_at(loop, "returning")
    moved = Moved([loop], {jump: statements("{flag} = True\nbreak", flag=flag)})
    template = "{flag} = False\n{loop}\nif {flag}:\n    return {value}"
    return Replace(loop, statements(template, flag=flag, loop=moved, value=jump.value or "None"))


def _placeholders(subject: JaxSubject, loop: ast.For | ast.While) -> list[Any]:
    """Bind the variables that the first iteration always sets. That iteration is not traced as a branch."""
    if isinstance(loop, ast.While) and not is_while_true(loop):
        return []
    opening = itertools.takewhile(lambda statement: not exits_in([statement], ast.Break), loop.body)
    bindings: list[ast.AST] = [statement for statement in opening if isinstance(statement, ast.Assign)]
    if isinstance(loop, ast.For):
        bindings.append(loop.target)
    unset = (set(assigned_names(bindings)) & subject.live_after(loop)).difference(subject.facts.before[loop])
    return [statements("{name} = None", name=name) for name in assigned_names([loop]) if name in unset]
