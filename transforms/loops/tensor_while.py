from __future__ import annotations

import ast
import contextlib

from rewriter.analysis.liveness import Liveness, assigned_names, read_names
from rewriter.analysis.syntax import attribute_of
from rewriter.engine.code import Change, Moved, Replace, call, tuple_of
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import (
    Operands,
    Unlowerable,
    assignment,
    attribute_writes,
    draws_keyword,
    require_traceable,
)
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.loops.plain_loops import plain_while

JAX_NOTE = "jax cannot take reverse-mode gradients through the loop."
EXPORT_NOTE = "In an exported program, `torch.while_loop` gives wrong gradients on a call where it takes no step."


@rule(
    Stage.LOWER,
    fixes=[
        Example("while x.abs().max() > 1:\n    x = x / 2\nreturn x"),
        Example("n = 0\nwhile n < 5 and x.abs().max() > 1:\n    x = x / 2\n    n += 1\nreturn x * n", target="export"),
        Example("while True:\n    x = x * 0.5\n    if x.norm() < 1:\n        break\nreturn x", target="export"),
        Example("while True:\n    x = x * 0.5\n    if x.norm() < 1:\n        break\nreturn x"),
    ],
    leaves=[Example("while x.dim() < 4:\n    x = x[None]\nreturn x")],
    refuses=[Example("steps = []\nwhile x.abs().max() > 1:\n    x = x / 2\n    steps.append(x)\nreturn x, steps")],
)
def tensor_while(subject: Subject) -> Outcomes:
    """A `while` on tensor values becomes `torch.while_loop`, or `jax.lax.while_loop`, and stays a loop in eager mode.

    Each variable must keep its shape and dtype from the first step on.
    """
    for loop in subject.find(ast.While):
        if subject.decides(loop.test):
            try:
                note = EXPORT_NOTE if subject.is_torch_only else JAX_NOTE
                changes, prepares = _lowered(subject, loop), [loop] if subject.is_plain else []
                yield Edit(loop, "The loop depends on tensor values.", changes, note, prepares=prepares)
            except Unlowerable as error:
                yield error.refusal(loop, "loop")


def _lowered(subject: Subject, loop: ast.While) -> list[Change]:
    effects = subject.effects([*loop.body, loop.test])
    effects.blockers = [node for node in effects.blockers if not _gives_result(loop.test, node)]
    if subject.is_torch_only:
        effects.blockers = []  # They are lowered in later rounds, inside the loop's function.
    require_traceable(subject, loop, loop.body, effects)
    if exits_in(loop.body, ast.Return, ast.Break, ast.Continue) or assigned_names([loop.test]):
        raise Unlowerable("has an exit or an assignment that cannot be restructured")
    if attribute_writes(subject, effects) or effects.called_stores:
        raise Unlowerable("writes attributes", "Keep the value in a variable, and store it after the loop.")
    for target in effects.mutated:
        name = ast.unparse(target)
        if attribute_of(subject.parent(target)) in ("append", "extend") and name not in assigned_names(loop.body):
            raise Unlowerable(f"decides how long `{name}` is", "Write into a tensor of the largest size.")
    later = Liveness(loop.orelse, subject.live_after(loop)).at_start
    live = Liveness(loop.body).at_start | later | set(read_names([loop.test]))
    results = [name for name in assigned_names(loop.body) if name in live]
    if subject.is_plain:
        with contextlib.suppress(NoPlainForm):
            return plain_while(subject, loop, effects, results)
    operands = Operands.of(subject, loop, [loop.body, [], [loop.test]], results, effects)
    step = subject.fresh("step")
    keywords = {"mutates": operands.mutates_keyword(), "draws": draws_keyword(subject, loop, effects)}
    run = call("{rt}.while_loop", operands.lambda_of(loop.test), step, tuple_of(operands.arguments), **keywords)
    # A tensor that the loop only reads comes back as a copy, which must not take the original's place.
    targets = [name if name in results else "_" for name in operands.names]
    if "_" in targets and "_" in subject.live_after(loop):
        targets = [subject.fresh("unused") if name == "_" else name for name in targets]
    finish = assignment([tuple_of(targets)] if len(targets) == 1 else targets, run)
    code = [operands.function(step, loop.body, tuple_of(operands.names)), finish, Moved(loop.orelse, {})]
    return [*operands.preamble, Replace(loop, code)]


def _gives_result(test: ast.expr, node: ast.AST) -> bool:
    """Return whether `node` is the whole test, or the last operand of its `and` or `or`."""
    return node is test or (isinstance(test, ast.BoolOp) and _gives_result(test.values[-1], node))
