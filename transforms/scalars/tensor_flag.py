from __future__ import annotations

import ast

from rewriter.engine.code import Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of, reads_values

USE = "\nif flag:\n    x = x + 1\nreturn x"


@rule(
    Stage.GUARD,
    attempt="plain",
    instead_of=("host-value", "tensor-logic"),
    fixes=[
        Example("flag = bool((x > -1).all())" + USE),
        Example("flag = x.min() < 0 and not x.isnan().any()" + USE),
    ],
    leaves=[
        Example("flag = x.min() < 0" + USE),
        Example("flag = bool((x > -1).all())\nreturn x * [1, 2][flag]"),
    ],
)
def tensor_flag(subject: Subject) -> Outcomes:
    """A flag that Python computes from tensors, and only tests, stays a bool tensor.

    `bool()` and `.item()` are dropped, and `and`, `or` and `not` become `&`, `|` and `~`.
    """
    for node in subject.find(ast.Assign):
        match node.targets:
            case [ast.Name(id=name)] if _asks_python(subject, node.value) and _is_only_tested(subject, name):
                try:
                    condition = condition_of(subject, [node.value])
                except NoPlainForm:
                    continue
                reason = "Python asks for the truth of a tensor."
                uses = [subject.statement_of(use) for use in subject.find(ast.Name) if use.id == name]
                yield Edit(node, reason, [Replace(node.value, condition.code)], prepares=uses)


def _asks_python(subject: Subject, node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp):
        return any(map(subject.decides, node.values[:-1])) or _asks_python(subject, node.values[-1])
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return subject.decides(node.operand)
    if isinstance(node, ast.Compare):
        return len(node.ops) > 1 and reads_values(subject, node)
    if isinstance(node, ast.Call) and subject.facts.external(node.func) == "builtins.bool":
        return reads_values(subject, node)
    operation, arguments = subject.traits.operation(node)
    return operation == "item" and subject.traits.category(arguments[0]) == "bool"


def _is_only_tested(subject: Subject, name: str) -> bool:
    uses = [node for node in subject.draft.parents if isinstance(node, ast.Name) and node.id == name]
    reads = [use for use in uses if isinstance(use.ctx, ast.Load) or isinstance(subject.parent(use), ast.AugAssign)]
    is_assigned_once = len(uses) == len(reads) + 1
    return bool(reads) and is_assigned_once and all(_is_test(subject, use) for use in reads)


def _is_test(subject: Subject, node: ast.AST) -> bool:
    parent = subject.parent(node)
    if isinstance(parent, ast.BoolOp) or isinstance(getattr(parent, "op", None), ast.Not):
        return _is_test(subject, parent)
    return getattr(parent, "test", None) is node
