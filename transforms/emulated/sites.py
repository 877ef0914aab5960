"""What the rules of this folder share: which code they may touch, and how they wrap it."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.effects import is_log_call
from rewriter.analysis.host_reads import is_emulator_call
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, Kind, Mark
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit
from rewriter.engine.subject import Subject

PADDED_NOTE = "Traced with static shapes, it is padded to the largest size that it can have, which does more work."


def escapes(subject: Subject) -> list[ast.Call]:
    """Return the calls that carry a tensor's value out of the process, or into its host random generator."""
    return [
        node
        for node in subject.find(ast.Call)
        if (site := subject.facts.calls.get(node)) is not None
        and site.name.startswith(contracts.OUTSIDE_WORLD)
        and site.name != "builtins.next"
        and any(value.holds(Kind.HOST) or Mark.TEXT in value.marks for value in site.inputs)
    ]


def candidates(subject: Subject, *types: type[ast.AST]) -> list[Any]:
    """Return the traced nodes outside log calls, or none in a function whose values must reach the host anyway."""
    if subject.options.target == "fx" or escapes(subject):
        return []
    nodes = subject.find(*types, guarded=True)
    return [node for node in nodes if not any(is_log_call(subject.facts, n) for n in (node, *subject.ancestors(node)))]


def wrap(at: ast.AST, target: Any, reason: str, helper: str = "emulate", note: str = "") -> list[Edit]:
    """Return the edit that puts `rt.helper(...)` around `target`, unless it has a wrapper already."""
    if is_emulator_call(target) or (isinstance(target, ast.Call) and attribute_of(target.func) == helper):
        return []
    return [Edit(at, reason, [Replace(target, call(f"{{rt}}.{helper}", target))], note)]


def operated_on(subject: Subject, node: ast.Call) -> ast.expr:
    """Return what to wrap for a call: the receiver of a method, else the callee."""
    if is_emulator_call(node.func) or not isinstance(node.func, ast.Attribute) or subject.facts.calls[node].name:
        return node.func
    receiver = subject.value(node.func.value)
    return node.func if receiver.references and not receiver.may_be(Kind.CONTAINER | ARRAYS) else node.func.value


def unwrapped(node: ast.expr) -> ast.expr:
    """Return `x` for `rt.emulate(x)` and the other wrappers, and any other expression as it is."""
    return node.args[0] if isinstance(node, ast.Call) and is_emulator_call(node) else node


def excerpt(node: ast.AST) -> str:
    """Return the expression as its author wrote it, for a message."""
    text = ast.unparse(_Unwrapper().visit(ast.parse(ast.unparse(node), mode="eval")))
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


class _Unwrapper(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        return unwrapped(node)
