from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.effects import Effects
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import NONE, UNBOUND, Kind, Value, join_all
from rewriter.engine.code import Change, Moved, Replace, call, chained, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import (
    MAX_LAMBDA_LENGTH,
    Operands,
    Unlowerable,
    assignment,
    only_expression,
    require_traceable,
    variables_at,
)
from rewriter.transforms.branches.conditions import NoPlainForm, is_layer_drop, may_always_run
from rewriter.transforms.branches.copies import require_copies_suffice
from rewriter.transforms.branches.dispatch import dispatch, is_free_to_evaluate
from rewriter.transforms.branches.exits import ends_function, exits_in
from rewriter.transforms.branches.one_sided import hoisted_definition
from rewriter.transforms.branches.plain_branch import plain_if
from rewriter.transforms.branches.predication import changes_shared_memory, needs_predication, predicated
from rewriter.transforms.branches.results import require_same_form
from rewriter.transforms.branches.undefined_values import is_tested_for_nan, read_on_one_side
from rewriter.transforms.traced_forms import if_chain

REASON = "The branch depends on tensor values."
LINEAR = "self.dense = nn.Linear(4, 4)"


@rule(
    Stage.LOWER,
    fixes=[
        Example("if x.sum() > 0:\n    x = self.dense(x)\nelse:\n    x = x.tanh()\nreturn x", LINEAR),
        Example("if x.abs().max() > 2:\n    x = x.clamp(-2, 2)\nreturn x"),
        Example("if x.sum() > 0:\n    x = self.dense(x)\nelse:\n    x = x.tanh()\nreturn x", LINEAR, target="export"),
        Example("if x.abs().max() > 2:\n    x = x.clamp(-2, 2)\nreturn x", target="compile"),
        Example(
            "if x.max() > self.peak:\n    self.peak = x.max().detach()\nreturn x / self.peak",
            "self.peak = torch.ones(())",
        ),
        Example("y = x * 2\nalias = y\nif x.sum() > 0:\n    y += 1\nreturn y + alias"),
        Example("y = x * 2\nrow = y[0]\nif x.sum() > 0:\n    row += 1\n    x = x + y\nreturn x + y"),
        Example("if x.sum() > 0:\n    x = F.dropout(x, 0.5, True)\nreturn x + torch.rand_like(x)"),
    ],
    leaves=[
        Example("if x.shape[0] > 2:\n    x = x + 1\nreturn x"),
        Example("if self.training and x.dim() == 2:\n    x = x + 1\nreturn x"),
    ],
    refuses=[
        Example("if x.sum() > 0:\n    return x.mean(dim=1)\nelse:\n    return x"),
        Example("a, b = x.log().chunk(2)\nif a.isfinite().all():\n    x = x + a.sum()\nreturn x"),
        Example("y = x * 2\nz = y\nif x.sum() > 0:\n    y = y + 1\ny += 1\nreturn y + z"),
        Example("if x.sum() > 0:\n    self.scales['x'] = 2\nreturn x * self.scales['x']", "self.scales = {'x': 1}"),
    ],
)
def tensor_branch(subject: Subject) -> Outcomes:
    """An `if` on tensor values becomes `torch.where` or `torch.cond`, and stays a Python `if` in eager mode.

    Arms that are cheap, cannot fail, and give the same shape and dtype both run, and `torch.where` picks. All others
    go through `torch.cond`, so the arm that is not taken never runs. Where jax or torch.compile is served, a helper
    stands for `torch.cond`. Arms that write attributes or draw random numbers need the emulator: they stay in place,
    and their writes are undone where they were not taken.
    """
    for node in subject.find(ast.If):
        if subject.decides(node.test):
            try:
                yield _plain(subject, node) or Edit(node, REASON, _lowered(subject, node))
            except Unlowerable as error:
                yield error.refusal(node)


def _plain(subject: Subject, node: ast.If) -> Edit | None:
    """Lower to a literal `torch.where` or `torch.cond`. Branches inside the arms are left for the next round."""
    body = [*node.body, *node.orelse]
    effects = subject.effects(body)
    if not subject.is_plain or needs_predication(subject, body, effects) or is_layer_drop(node.test):
        return None
    effects = dataclasses.replace(effects, blockers=[]) if subject.is_torch_only else effects
    results, pairs = _checked_results(subject, node, effects)
    try:
        changes = hoisted_definition(subject, node, results, pairs) or plain_if(subject, node, effects, pairs, results)
    except NoPlainForm:
        changes = _nested(subject, node)
    return Edit(node, REASON, changes, prepares=[node]) if changes else None


def _nested(subject: Subject, node: ast.If) -> list[Change]:
    """Split `if a and b` into two statements where `b` may fail unless `a` holds."""
    match node:
        case ast.If(test=ast.BoolOp(op=ast.And(), values=parts), orelse=[]) if subject.is_torch_only:
            cut = next((index + 1 for index, part in enumerate(parts[:-1]) if subject.decides(part)), 0)
            if cut and not all(may_always_run(subject, part) for part in parts[cut:]):
                inner = if_chain([(chained(" and ", parts[cut:]), Moved(node.body, {}))])
                return [Replace(node, if_chain([(chained(" and ", parts[:cut]), inner)]))]
    return []


def _checked_results(subject: Subject, node: ast.If, effects: Effects) -> tuple[list[str], list[tuple[Value, Value]]]:
    """Raise if the branch cannot be lowered. Else return the variables that it sets for later code.

    With them come their values after each arm, or else what each arm returns.
    """
    body = [*node.body, *node.orelse]
    require_traceable(subject, node, body, effects)
    _require_equal_growth(node)
    for name, _ in read_on_one_side(subject, node):
        if subject.options.tracers & {"compile", "jax"} and is_tested_for_nan(subject, node, name):
            raise Unlowerable(f"would send NaN gradients through `{name}`", f"Compute `{name}` inside the branch.")
    returns, in_place = bool(exits_in(body, ast.Return)), needs_predication(subject, body, effects)
    if exits_in(body, ast.Break, ast.Continue) or (returns and (in_place or not ends_function(subject, node))):
        raise Unlowerable("leaves a loop or the function in a way that cannot be restructured")
    results = [] if returns else [name for name in assigned_names(body) if name in subject.live_after(node)]
    pairs = _returned(subject, node) if returns else _assigned(subject, node, results)
    require_same_form(subject, node, pairs, _final_expressions(node))
    require_copies_suffice(subject, node, results)
    return results, pairs


def _lowered(subject: Subject, node: ast.If) -> list[Change]:
    """Lower to a call of a runtime helper."""
    arms = [node.body, node.orelse]
    body = [*node.body, *node.orelse]
    effects = subject.effects(body)
    results, pairs = _checked_results(subject, node, effects)
    returns, in_place = bool(exits_in(body, ast.Return)), needs_predication(subject, body, effects)
    if in_place or (not returns and changes_shared_memory(subject, node, effects)):
        return predicated(subject, node, results)
    operands = Operands.of(subject, node, arms, results, effects)
    if not subject.is_plain and (picked := _as_select(subject, node)) is not None:
        return [Replace(node, picked)]
    code, functions = [], []
    for arm, name in zip(arms, ("if_true", "if_false"), strict=True):
        value = only_expression(arm, results)
        if value is not None and len(ast.unparse(value)) <= MAX_LAMBDA_LENGTH and not assigned_names([value]):
            functions.append(operands.lambda_of(value))
        elif not all(isinstance(statement, ast.Pass) for statement in arm):
            functions.append(subject.fresh(name))
            code.append(operands.function(functions[-1], arm, results or None))
        else:
            functions.append(operands.lambda_of(results or "None"))
    run = dispatch(subject, node, functions, operands, effects, pairs)
    code.append(statements("return {run}", run=run) if returns else assignment(results, run))
    return [*operands.preamble, Replace(node, code)]


def _lone_assignments(node: ast.If) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    """Return the one target that the branch assigns, and what it holds after each side, if that is all it does."""
    match node.body:
        case [ast.Assign(targets=[target], value=first)]:
            match node.orelse:
                case [ast.Assign(targets=[other], value=second)] if ast.dump(other) == ast.dump(target):
                    return target, first, second
                case [] if isinstance(target, ast.Name):
                    return target, first, target
    return None


def _as_select(subject: Subject, node: ast.If) -> Any:
    """Return an assignment from `rt.select`, if each side only names a value."""
    match _lone_assignments(node):
        case (ast.Name(id=name), first, second) if is_free_to_evaluate(subject, first):
            if node.orelse and is_free_to_evaluate(subject, second):
                return assignment([name], call("{rt}.select", node.test, first, second))
            if not node.orelse and not variables_at(subject, node).get(name, UNBOUND).may_be(Kind.UNBOUND):
                return assignment([name], call("{rt}.select", node.test, first, name))
    return None


def _assigned(subject: Subject, node: ast.If, results: list[str]) -> list[tuple[Value, Value]]:
    start = variables_at(subject, node)
    ends = [subject.facts.after.get(arm[-1], {}) if arm else start for arm in (node.body, node.orelse)]
    return [(ends[0].get(name, UNBOUND), ends[1].get(name, UNBOUND)) for name in results]


def _returned(subject: Subject, node: ast.If) -> list[tuple[Value, Value]]:
    sides = []
    for arm in (node.body, node.orelse):
        jumps = [jump for jump in exits_in(arm, ast.Return) if jump in subject.facts.excluded]
        values = [subject.value(jump.value) if jump.value else NONE for jump in jumps]
        falls_through = not arm or arm[-1] in subject.facts.after
        sides.append(join_all([*values, NONE] if falls_through else values))
    return [(sides[0], sides[1])]


def _final_expressions(node: ast.If) -> list[tuple[ast.expr, ast.expr]]:
    """Return the expressions of both sides if each is one statement, so that both read the same variables."""
    match node.body, node.orelse:
        case [ast.Return(value=ast.expr() as first)], [ast.Return(value=ast.expr() as second)]:
            return [(first, second)]
    lone = _lone_assignments(node)
    return [lone[1:]] if lone else []


def _appended_to(arm: list[ast.stmt]) -> list[str]:
    """Return the lists and tuples from outside `arm` that it grows, once for each item."""
    found, rebound = [], []
    for statement in arm:
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append"))):
                found.append(ast.unparse(owner))
            case ast.AugAssign(target=owner, op=ast.Add(), value=ast.Tuple(elts=items) | ast.List(elts=items)):
                found += [ast.unparse(owner)] * len(items)
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add(), ast.Tuple(items))) if name == old:
                found += [name] * len(items)
            case _:
                rebound += assigned_names([statement])
    return sorted(name for name in found if name not in rebound)


def _require_equal_growth(node: ast.If) -> None:
    grown = [_appended_to(node.body), _appended_to(node.orelse)]
    if grown[0] != grown[1]:
        name = min(set(grown[0]) ^ set(grown[1]) or grown[0])
        raise Unlowerable(f"decides how long `{name}` is", "Append on both sides, and mask what is not wanted.")
