from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.contracts import HOST_RANDOM
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import DATA, UNSURE
from rewriter.engine.code import Change, InsertBefore, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

LAYERS = "self.rate = 0.5\nself.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))"
_KEEP_DRAW = """
if torch.compiler.is_exporting():  # An unused draw would be removed, which changes all later ones.
    torch._assert_async({number} >= 0)
"""


@rule(
    Stage.GUARD,
    fixes=[
        Example(
            "for layer in self.layers:\n    unlucky = np.random.rand() < self.rate\n"
            "    if not (unlucky and self.training):\n        x = layer(x)\nreturn x",
            LAYERS,
        ),
        Example(
            "for layer in self.layers:\n    if torch.rand(()) < self.rate:\n        continue\n"
            "    x = layer(x)\nreturn x",
            LAYERS,
        ),
    ],
    leaves=[Example("return x + torch.rand(())")],
    refuses=[Example("return x * np.random.rand()")],
)
def layer_drop(subject: Subject) -> Outcomes:
    """LayerDrop becomes traceable where it can drop nothing: in evaluation mode, and at a rate of zero.

    A tracer would freeze a number from Python's or NumPy's generator, so that is refused wherever it has an effect.
    A draw from torch's generator is a tensor like any other.
    """
    yield from _host_draws(subject)
    yield from _zero_rates(subject)


def _host_draws(subject: Subject) -> Outcomes:
    """Skip a draw from Python's or NumPy's generator in a traced model that evaluates, or refuse it."""
    for node in subject.find(ast.Call):
        if not subject.facts.external(node.func).startswith(HOST_RANDOM) or _is_skipped(subject, node):
            continue
        own = subject.receiver_name(node)
        modes = [subject.program.attribute(subject.unit, module, "training") for module in subject.unit.receivers()]
        is_training = any(mode is not None and True in (mode.constants or ()) for mode in modes)
        if own is None or is_training or not _only_in_training(subject, node, set()):
            yield Refusal(node, "A tracer freezes this random number.", "Draw it with `torch.rand`.")
        elif not _under_training(subject, node):
            template = "0.0 if {tracing} and not {own}.training else {draw}"
            code = expression(template, tracing=subject.tracing, own=own, draw=node)
            note = "A traced model in evaluation mode does not advance that generator."
            yield Edit(node, "The random number is drawn even where it has no effect.", [Replace(node, code)], note)


def _zero_rates(subject: Subject) -> Outcomes:
    """Add `rate > 0` to each `torch.rand(()) < rate`, so that Python decides the test at a rate of zero."""
    for test in subject.find(ast.Compare):
        rate = test.comparators[0]
        is_static = not subject.value(rate).may_be(DATA | UNSURE) and isinstance(rate, (ast.Name, ast.Attribute))
        is_less = len(test.ops) == 1 and isinstance(test.ops[0], ast.Lt)
        if not is_less or not is_static or not (draw := _uniform_draw(subject, test.left)):
            continue
        text = f"{ast.unparse(rate)} > 0"
        is_done = any(text in ast.unparse(outer) for outer in subject.ancestors(test) if isinstance(outer, ast.expr))
        if is_done or subject.value(rate).constants not in (None, {0}):
            continue
        template = "{test} and {rate} > 0" if draw is test.left else "{rate} > 0 and {test}"
        changes: list[Change] = [Replace(test, expression(template, rate=rate, test=test))]
        if draw is not test.left and _under_training(subject, test) and "export" in subject.options.tracers:
            changes.append(InsertBefore(subject.statement_of(test), statements(_KEEP_DRAW, number=test.left)))
        # With no emulator to fall back on, the edit stays even if other rates are refused.
        prepares = [] if subject.options.plain else [test]
        yield Edit(test, "At a rate of zero, no layer is dropped.", changes, prepares=prepares)


def _uniform_draw(subject: Subject, node: ast.expr) -> ast.expr | None:
    """Return the call `torch.rand(())` that gives `node`."""
    sources = [node]
    if isinstance(node, ast.Name):
        sources = [s.value for s in subject.find(ast.Assign) if node.id in assigned_names(s.targets)]
    return sources[0] if sources and all(_draws_one_number(subject, source) for source in sources) else None


def _draws_one_number(subject: Subject, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or subject.facts.external(node.func) != "torch.rand":
        return False
    return [ast.unparse(size) for size in node.args] in (["[]"], ["()"], ["1"])


def _asks_training(node: ast.AST) -> bool:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return any(_asks_training(part) for part in node.values)
    return attribute_of(node) == "training"


def _is_skipped(subject: Subject, node: ast.AST) -> bool:
    parent = subject.parent(node)
    return isinstance(parent, ast.IfExp) and any(
        "compile" in subject.value(inner).true_under for inner in ast.walk(parent.test)
    )


def _under_training(subject: Subject, node: ast.AST) -> bool:
    """Return whether `node` is evaluated in training mode only."""
    chain: list[Any] = [node, *subject.ancestors(node)]
    for inner, outer in zip(chain, chain[1:], strict=False):
        if isinstance(outer, ast.BoolOp) and isinstance(outer.op, ast.And):
            if any(_asks_training(part) for part in outer.values[: outer.values.index(inner)]):
                return True
        elif isinstance(outer, (ast.If, ast.IfExp)) and _asks_training(outer.test):
            if inner is outer.body or (isinstance(outer.body, list) and inner in outer.body):
                return True
    return False


def _only_in_training(subject: Subject, node: ast.AST, seen: set[str]) -> bool:
    """Return whether the value of `node` has an effect in training mode only."""
    if _under_training(subject, node) or any(_asks_training(outer) for outer in subject.ancestors(node)):
        return True
    statement = subject.statement_of(node)
    if not isinstance(statement, ast.Assign) or not all(isinstance(target, ast.Name) for target in statement.targets):
        return False
    names = set(assigned_names(statement.targets)) - seen
    uses = [name for name in subject.find(ast.Name) if name.id in names and isinstance(name.ctx, ast.Load)]
    return all(_only_in_training(subject, use, seen | names) for use in uses)
