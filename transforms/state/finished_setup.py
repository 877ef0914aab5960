from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.state import modules_of
from rewriter.engine.code import InsertBefore, Replace, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS

_BUFFERS = 'self.register_buffer("ready", torch.tensor(True))\nself.register_buffer("centre", torch.zeros(4))'
_SETUP = """
if not self.ready:
    self.centre.copy_(x.detach().mean(0))
    torch.save(self.centre, "centre.pt")
    self.ready.fill_(True)
return x - self.centre
"""
NOTE = "A traced model rejects a call once that flag is cleared again. ONNX and jax drop the check."


@rule(
    Stage.LOWER,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[Example(_SETUP, _BUFFERS, unsafe=True)],
    leaves=[Example(_SETUP.replace("return", "self.ready.fill_(False)\nreturn"), _BUFFERS)],
)
def finished_setup(subject: Subject) -> Outcomes:
    """A set-up that runs once, that cannot be traced, and that a buffer marks as done, is left to eager mode.

    No other code may write that buffer, and a traced model checks it. The edit is made at load time, once it is
    set: call the model in eager mode first, or load its weights. For a file, or before that, it is unsafe.
    """
    for node in subject.find(ast.If):
        if not subject.decides(node.test) or (found := _flag_in(node.test)) is None:
            continue
        (flag, when_set), block = found, subject.draft.block_of(node)
        rest = block[block.index(node) + 1 :] if isinstance(node.body[-1], ast.Return) else []
        if _is_written_only_by(subject, flag.attr, [*node.orelse, *rest] if when_set else node.body):
            parts = {"tracing": subject.tracing, "test": node.test, "flag": flag}
            text = literal(f"`{flag.attr}` is not set: call the model once in eager mode")
            check = statements("if {tracing}:\n    {rt}.assert_true({flag}, {text})", text=text, **parts)
            test = expression("{tracing} or {test}" if when_set else "not {tracing} and {test}", **parts)
            assumes = "" if _is_set(subject, flag) else f"`{flag.attr}` is set before the model is traced"
            reason = f"The buffer `{flag.attr}` decides whether a set-up runs."
            yield Edit(node, reason, [InsertBefore(node, check), Replace(node.test, test)], NOTE, assumes=assumes)


def _flag_in(test: ast.expr) -> tuple[ast.Attribute, bool] | None:
    """Return the attribute that the test reads, and its answer where that is set."""
    match test:
        case ast.Attribute(ast.Name()):
            return test, True
        case ast.Call(ast.Attribute(flag, "item"), []):
            return _flag_in(flag)
        case (
            ast.UnaryOp(ast.Not(), flag)
            | ast.Call(ast.Attribute(attr="negate"), [flag])
            | ast.Compare(flag, [ast.Eq()], [ast.Constant(0)])
        ):
            found = _flag_in(flag)
            return found and (found[0], not found[1])
    return None


def _is_set(subject: Subject, flag: ast.Attribute) -> bool:
    resolver: Any = subject.program.resolver
    modules = modules_of(subject.facts, flag.value) if resolver.is_live else set()
    instances = [found for module in modules for found in resolver.instances(module)]
    buffers = [instance._buffers.get(flag.attr) for instance in instances]
    return bool(buffers) and all(b is not None and b.numel() == 1 and not b.is_meta and bool(b) for b in buffers)


def _is_written_only_by(subject: Subject, name: str, setup: list[ast.stmt]) -> bool:
    inside = {node for statement in setup for node in ast.walk(statement)}
    others = [facts.function for unit, facts in subject.program.analysed() if unit is not subject.unit]
    writes = [node for function in (subject.node, *others) for node in ast.walk(function) if _writes(node, name)]
    return bool(writes) and inside.issuperset(writes)


def _writes(node: ast.AST, name: str) -> bool:
    """Whether it assigns to the attribute, or to a part of it, or calls a method of it that works in place."""
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            target: ast.AST = node
        case ast.Call(ast.Attribute(target, method)) if method.endswith("_"):
            pass
        case _:
            return False
    return any(isinstance(part, ast.Attribute) and part.attr == name for part in ast.walk(target))
