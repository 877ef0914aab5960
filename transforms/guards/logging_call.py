from __future__ import annotations

import ast

from rewriter.analysis.effects import is_log_call
from rewriter.analysis.liveness import assigned_names, local_names
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.masks.shortcuts import eager_only, only_logs

NOTE = "Only eager mode logs."
LOGGER = "import logging\nimport warnings\n\nlogger = logging.getLogger(__name__)"


@rule(
    Stage.GUARD,
    fixes=[
        Example('logger.debug("shape %s", x.shape)\nreturn x + 1', outside=LOGGER),
        Example(
            'if x.max() > 100:\n    warnings.warn(f"large input: {x.max().item()}")\nreturn x + 1', outside=LOGGER
        ),
    ],
    leaves=[Example('if not torch.compiler.is_compiling():\n    print("eager")\nreturn x + 1')],
)
def logging_call(subject: Subject) -> Outcomes:
    """Logging, `warnings.warn` and `print` run in eager mode only, as does a test that only decides on logging."""
    covered: set[ast.AST] = set()
    for node in subject.find(ast.If, ast.Expr):
        if node in covered:
            continue
        if isinstance(node, ast.If):
            if node.orelse or not any(is_log_call(subject.facts, part) for part in ast.walk(node)):
                continue
            effects = subject.effects([node.test])
            reads = subject.decides(node.test) or effects.blockers
            is_idle = not set(assigned_names([node.test])) & subject.live_after(node)
            if reads and is_idle and not effects.draws and only_logs(subject, node, node.body):
                covered.update(ast.walk(node))
                change = Replace(node.test, eager_only(subject, node.test))
                yield Edit(node, "Tensor values decide whether to log.", [change], NOTE)
        elif is_log_call(subject.facts, node.value):
            effects = subject.effects([node])
            blocks = None if effects.blockers or _may_be_in_cond(subject, node) else ("compile",)
            if effects.writes or effects.draws or assigned_names([node]):
                yield Refusal(
                    node, "The message is computed with side effects.", "Compute it first, then log it.", blocks
                )
            elif (blocks is None and not _awaits_lowering(subject, node)) or "compile" in subject.options.tracers:
                yield Edit(node, "Logging breaks the graph.", [_guarded(subject, node)], NOTE, blocks=blocks)


def _may_be_in_cond(subject: Subject, node: ast.Expr) -> bool:
    """Return whether the emulator may put it inside `torch.cond`, whose functions export compiles too."""
    branches = [outer for outer in subject.ancestors(node) if isinstance(outer, (ast.If, ast.While))]
    return not subject.is_plain and any(subject.decides(branch.test) for branch in branches)


def _awaits_lowering(subject: Subject, node: ast.Expr) -> bool:
    """Return whether it stands in a branch on tensor values, whose traced form leaves logging out."""
    parent = subject.parent(node)
    return subject.is_torch_only and isinstance(parent, ast.If) and subject.decides(parent.test)


def _guarded(subject: Subject, node: ast.Expr) -> Replace:
    parent = subject.parent(node)
    # Dynamo alone stops at a message that holds no tensor.
    reads = [part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute))]
    is_text = not any(subject.facts.value(part).may_be(Kind.TENSOR | Kind.INPUT) for part in reads)
    is_harmless = is_text and not subject.effects([node]).blockers
    is_harmless = is_harmless and "torch" not in local_names(subject.node)
    tracing = expression("torch.compiler.is_compiling()") if is_harmless else subject.tracing
    if isinstance(parent, ast.If) and parent.body == [node] and not parent.orelse and not subject.decides(parent.test):
        return Replace(parent.test, expression("{test} and not {tracing}", test=parent.test, tracing=tracing))
    return Replace(node, statements("if not {tracing}:\n    {log}", log=node, tracing=tracing))
