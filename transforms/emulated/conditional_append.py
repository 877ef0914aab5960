"""Lists that grow inside a branch on tensor values."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import in_scope
from rewriter.engine.code import Moved, Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.private_lists import appends_to, is_private_list
from rewriter.transforms.emulated.sites import candidates

_TEMPLATE = """
{added}, {item} = False, {rt}.UNBOUND
{branch}
{items} = {rt}.appended({items}, {added}, {item})
"""


@rule(
    Stage.NORMALISE,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example(
            """
            kept = [x[0]]
            for row in x:
                if row.sum() > 0:
                    kept.append(row * 2)
            return torch.stack(kept).mean(0)
            """
        )
    ],
    leaves=[Example("kept = [x]\nif self.training:\n    kept.append(x * 2)\nreturn torch.stack(kept).mean(0)")],
)
def conditional_append(subject: Subject) -> Outcomes:
    """An `append` moves out of a branch on tensor values, so that the list's length can depend on them.

    While tracing, the list holds each item beside a flag. `torch.cat`, `torch.stack`, `len`, `sum` and loops then use
    the items whose flags are set.
    """
    for node in candidates(subject, ast.Expr)[::-1]:
        name = appends_to(node)
        branch = None if name is None else _deciding_branch(subject, node)
        if name is None or branch is None or not is_private_list(subject, branch, name):
            continue
        appends = [inner for inner in in_scope([branch]) if appends_to(inner) == name]
        if node is not appends[-1] or len(_append_counts([branch], name)) == 1:
            continue
        added, item = subject.fresh("added"), subject.fresh("item")
        inside = statements("{added}, {item} = True, {value}", added=added, item=item, value=node.value.args[0])  # type: ignore[attr-defined]
        code = statements(_TEMPLATE, added=added, item=item, items=name, branch=Moved([branch], {node: inside}))
        yield Edit(branch, f"Tensor values decide whether `{name}` grows.", [Replace(branch, code)], prepares=[branch])


def _deciding_branch(subject: Subject, node: ast.stmt) -> ast.If | None:
    """Return the outermost `if` on tensor values around `node`, within one iteration of a loop."""
    found, is_decided = None, False
    for outer in subject.ancestors(node):
        if not isinstance(outer, (ast.If, ast.With)):
            break
        if isinstance(outer, ast.If) and (
            subject.decides(outer.test) or is_decided and found and subject.draft.is_elif(found)
        ):
            found, is_decided = outer, True
    exits = (ast.Break, ast.Continue, ast.Return)
    return None if found is None or any(isinstance(inner, exits) for inner in in_scope([found])) else found


def _append_counts(body: list[ast.stmt], name: str) -> set[int]:
    """Return how many items each way through `body` adds."""
    counts = {0}
    for statement in body:
        if isinstance(statement, ast.If):
            own = _append_counts(statement.body, name) | _append_counts(statement.orelse, name)
        elif isinstance(statement, ast.With):
            own = _append_counts(statement.body, name)
        else:
            own = {sum(appends_to(inner) == name for inner in in_scope([statement]))}
        counts = {before + more for before in counts for more in own}
    return counts
