"""Handles a variable that only one arm sets, for which `torch.cond` has no value to return from the other."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from rewriter.analysis.liveness import Liveness, read_names
from rewriter.analysis.values import Kind, Value
from rewriter.engine.code import Change, Moved, Replace, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import split_settings
from rewriter.transforms.branches.plain_operators import may_run_anyway


def hoisted_definition(
    subject: Subject, node: ast.If, names: Sequence[str], pairs: Sequence[tuple[Value, Value]]
) -> list[Change]:
    """Move a cheap first assignment of such a variable in front of the branch, if there is one."""
    one_sided = [name for name, (_, other) in zip(names, pairs, strict=False) if other.only(Kind.UNBOUND)]
    match node.body:
        case [ast.Assign(targets=[ast.Name(id=name)], value=value) as first, *rest] if name in one_sided:
            is_unconditional = not split_settings(subject, node.test)[0] and not subject.draft.is_elif(node)
            is_read = name in read_names([node.test]) or name in Liveness(node.orelse).at_start
            if is_unconditional and not is_read and may_run_anyway(subject, value):
                body = Moved(rest, {}) if rest else statements("pass")
                remainder = Moved([node], {tuple(node.body): body}, with_comments=False)
                return [Replace(node, [Moved([first], {}), remainder])]
    return []
