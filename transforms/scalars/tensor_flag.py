from __future__ import annotations

import ast

from rewriter.engine.code import Replace
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of, reads_values

_USE = "\nif flag:\n    x = x + 1\nreturn x"


@rule(
    Stage.GUARD,
    attempt="plain",
    instead_of=("host-value", "tensor-logic"),
    fixes=[
        Example("flag = bool((x > -1).all())" + _USE),
        Example("flag = x.min() < 0 and not x.isnan().any()" + _USE),
    ],
    leaves=[
        Example("flag = x.min() < 0" + _USE),
        Example("flag = bool((x > -1).all())\nreturn x * [1, 2][flag]"),
    ],
)
def tensor_flag(subject: Subject) -> Outcomes:
    """Keep a flag that is computed from tensors as a bool tensor, if the code only branches on it.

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
    """Return whether evaluating `node` converts a tensor to a Python `bool`."""
    match node:
        case ast.BoolOp(values=[*tested, last]):
            return any(map(subject.decides, tested)) or _asks_python(subject, last)
        case ast.UnaryOp(ast.Not(), operand):
            return subject.decides(operand)
        case ast.Compare(ops=ops):
            return len(ops) > 1 and reads_values(subject, node)
        case ast.Call(func) if subject.facts.external(func) == "builtins.bool":
            return reads_values(subject, node)
    operation, arguments = subject.traits.operation(node)
    return operation == "item" and subject.traits.category(arguments[0]) == "bool"


def _is_only_tested(subject: Subject, name: str) -> bool:
    uses = [node for node in subject.draft.parents if isinstance(node, ast.Name) and node.id == name]
    reads = [use for use in uses if isinstance(use.ctx, ast.Load) or isinstance(subject.parent(use), ast.AugAssign)]
    is_assigned_once = len(uses) == len(reads) + 1
    return bool(reads) and is_assigned_once and all(_is_test(subject, use) for use in reads)


def _is_test(subject: Subject, node: ast.AST) -> bool:
    match parent := subject.parent(node):
        case ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return _is_test(subject, parent)
    return isinstance(parent, ast.If | ast.IfExp | ast.While | ast.Assert) and parent.test is node
