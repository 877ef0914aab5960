from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import always_leaves, assigned_names
from rewriter.engine.code import Moved, Replace, expression, statements
from rewriter.engine.jax_subject import JaxSubject
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.transforms.branches.exits import Flattening, deciding_branch, ends_function, exits_in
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
    """A `return`, `break` or `continue` that array values decide is restructured into plain branches.

    What follows a `return` becomes the other side. A `break` becomes a flag; a `for` loop is then traced to its full
    length, and each later step is skipped.
    """
    for jump in subject.find(ast.Return):
        if branch := deciding_branch(subject, jump, subject.scope_of(jump)):
            if (change := _without_return(subject, jump, branch)) is not None:
                yield Edit(branch, "Array values decide whether it returns here.", [change], prepares=[branch.test])
    for loop in subject.find(*_LOOPS):
        jumps = exits_in(loop.body, ast.Break, ast.Continue)
        branches = [found for jump in jumps if (found := deciding_branch(subject, jump, loop))]
        branches += [loop] if jumps and isinstance(loop, ast.While) and subject.decides(loop.test) else []
        is_endless = subject.facts.external(getattr(getattr(loop, "iter", loop), "func", loop)).startswith("itertools")
        if branches and not is_endless and not exits_in(loop.body, ast.Return):
            change = _without_continue(subject, loop) or Replace(loop, _without_break(subject, loop))
            yield Edit(branches[0], "Array values decide how this loop goes on.", [change], prepares=[loop])


def _without_return(subject: JaxSubject, jump: ast.Return, branch: ast.stmt) -> Replace | None:
    """One step towards a function in which nothing follows the branches that hold `jump`."""
    outer = list(subject.ancestors(jump))
    outer = outer[: outer.index(subject.scope_of(jump))]
    if not all(isinstance(node, (ast.If, *_LOOPS)) for node in outer):
        return None
    if loop := next((node for node in outer if isinstance(node, _LOOPS)), None):
        return None if loop.orelse else _as_break(subject, jump, loop)
    node = next((node for node in outer[::-1] if not ends_function(subject, node)), None)
    if node is None or node not in (branch, *subject.ancestors(branch)):
        return None
    block = subject.draft.block_of(node)
    rest = block[block.index(node) + 1 :]
    body, orelse = (
        [Moved(arm, {}), Moved([] if always_leaves(arm, (ast.Return, ast.Raise)) else rest, {})]
        for arm in (node.body, node.orelse)
    )
    folded = statements("if {test}:\n    {body}\nelse:\n    {orelse}", test=node.test, body=body, orelse=orelse)
    return Replace([node, *rest], folded)


def _as_break(subject: JaxSubject, jump: ast.Return, loop: ast.For | ast.While) -> Replace:
    """Leave the loop, and return after it: the variables are then as the `return` found them."""
    block = subject.draft.block_of(loop)
    following = block[block.index(loop) + 1 :][:1]
    if following and ast.dump(following[0]) == ast.dump(jump):
        return Replace(jump, statements("break"))
    is_only_exit = isinstance(loop, ast.While) and getattr(loop.test, "value", None) is True
    if is_only_exit and exits_in(loop.body, ast.Return, ast.Break) == [jump]:
        return Replace(
            loop,
            [Moved([loop], {jump: statements("break")}), statements("return {value}", value=jump.value or "None")],
        )
    flag = subject.fresh_at(loop, "returning")
    moved = Moved([loop], {jump: statements("{flag} = True\nbreak", flag=flag)})
    template = "{flag} = False\n{loop}\nif {flag}:\n    return {value}"
    return Replace(loop, statements(template, flag=flag, loop=moved, value=jump.value or "None"))


def _without_continue(subject: JaxSubject, loop: ast.For | ast.While) -> Replace | None:
    if not exits_in(loop.body, ast.Continue):
        return None
    flag = subject.fresh_at(loop, "in_step")
    flattening = Flattening(ast.Continue, lambda jump: [], statements("{flag} = False", flag=flag), flag)
    body = flattening.block(loop.body, flagged=False)
    return Replace(loop.body, [statements("{flag} = True", flag=flag)] * flattening.needs_flag + body)


def _without_break(subject: JaxSubject, loop: ast.For | ast.While) -> list[Any]:
    flag = subject.fresh_at(loop, "running")
    body = Flattening(ast.Break, lambda jump: [], statements("{flag} = False", flag=flag), flag).block(loop.body, True)
    kept = [name for name in assigned_names([loop]) if name in subject.live_after(loop)]
    if isinstance(loop, ast.While):
        starts_static = getattr(loop.test, "value", None) is True
        test = flag if starts_static else expression("{flag} and {test}", flag=flag, test=loop.test)
        new = statements("while {test}:\n    {body}", test=test, body=body)
    else:
        target: Any = loop.target
        if set(assigned_names([loop.target])).intersection(kept):  # It must keep the item of the last step.
            target = subject.fresh_at(loop, "item")
            body.insert(0, statements("{own} = {item}", own=loop.target, item=target))
        template = "for {target} in {items}:\n    if {flag}:\n        {body}"
        starts_static, new = True, statements(template, target=target, items=loop.iter, flag=flag, body=body)
    # The first step is not traced as a branch, so a variable that it always sets needs only a placeholder.
    opening = loop.body[: next(i for i, statement in enumerate(loop.body) if exits_in([statement], ast.Break))]
    certain = assigned_names(
        [*(s for s in opening if isinstance(s, ast.Assign)), *filter(None, [getattr(loop, "target", None)])]
    )
    unset = [name for name in kept if starts_static and name in certain and name not in subject.facts.before[loop]]
    otherwise = [statements("if {flag}:\n    {body}", flag=flag, body=Moved(loop.orelse, {}))] if loop.orelse else []
    start = [statements("{name} = None", name=name) for name in unset]
    return [*start, statements("{flag} = True", flag=flag), new, *otherwise]
