from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import is_emulator_call
from rewriter.analysis.state import modules_of
from rewriter.analysis.syntax import attribute_of
from rewriter.engine.code import InsertBefore, Replace, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.state.attributes import built_instances, other_functions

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
    fixes=[
        Example(_SETUP, _BUFFERS, unsafe=True),
        Example(_SETUP.replace("not self.ready", "0 == self.ready.item()"), _BUFFERS, unsafe=True),
        Example(_SETUP.replace("self.ready.fill_(True)", "nn.init.ones_(self.ready)"), _BUFFERS, unsafe=True),
    ],
    leaves=[
        Example(_SETUP.replace("return", "self.ready.fill_(False)\nreturn"), _BUFFERS),
        Example(_SETUP.replace("return", "nn.init.zeros_(self.ready)\nreturn"), _BUFFERS),
    ],
)
def finished_setup(subject: Subject) -> Outcomes:
    """A set-up that runs once, cannot be traced, and is marked as done in a buffer, is left to eager mode.

    No other code may write that buffer, and a traced model checks it. The edit is made at load time, once it is
    set: call the model in eager mode first, or load its weights. For a file, or before that, it is unsafe.
    """
    for node in subject.find(ast.If):
        if not subject.decides(node.test) or (found := _flag_in(subject, node.test)) is None:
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


def _flag_in(subject: Subject, test: ast.expr) -> tuple[ast.Attribute, bool] | None:
    """Return the attribute whose truth decides the test, and the test's answer where that attribute is true."""
    operation, operands = subject.traits.operation(test)
    match test:
        case ast.Attribute(ast.Name()):
            return test, True
        case ast.UnaryOp(ast.Not(), flag):
            negates = True
        case ast.Compare(flag, [ast.Eq() | ast.NotEq() as op], [ast.Constant(0)]) | ast.Compare(
            ast.Constant(0), [ast.Eq() | ast.NotEq() as op], [flag]
        ):
            negates = isinstance(op, ast.Eq)
        case ast.Call(keywords=[]) if operation in ("item", "bool", "logical_not") and len(operands) == 1:
            flag, negates = operands[0], operation == "logical_not"
        case ast.Call(function, [flag], []) if (
            is_emulator_call(test) or subject.facts.external(function) == "builtins.bool"
        ):
            negates = False
        case ast.Call(_, [flag]) if subject.helper(test) == "negate":
            negates = True
        case _:
            return None
    found = _flag_in(subject, flag)
    return found and (found[0], found[1] != negates)


def _is_set(subject: Subject, flag: ast.Attribute) -> bool:
    instances = built_instances(subject, modules_of(subject.facts, flag.value))
    buffers = [instance._buffers.get(flag.attr) for instance in instances]
    return bool(buffers) and all(b is not None and b.numel() == 1 and not b.is_meta and bool(b) for b in buffers)


def _is_written_only_by(subject: Subject, name: str, setup: list[ast.stmt]) -> bool:
    inside = {node for statement in setup for node in ast.walk(statement)}
    writes = [node for facts in (subject.facts, *other_functions(subject)) for node in _writes(facts, name)]
    return bool(writes) and inside.issuperset(writes)


def _writes(facts: Facts, name: str) -> Iterator[ast.AST]:
    """Yield the nodes that set the attribute or a part of it, or change it in place by a method or a function."""
    yield from (store.node for store in facts.stores.values() if store.name == name)
    for node in ast.walk(facts.function):
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                target: ast.AST = node
            case ast.Call(function, [target, *_]) if facts.external(function).endswith("_"):
                pass
            case ast.Call(ast.Attribute(target, method)) if method.endswith("_"):
                pass
            case _:
                continue
        if name in map(attribute_of, ast.walk(target)):
            yield node
