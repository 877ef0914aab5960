from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import NUMBERS
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.masks.shortcuts import is_guard

_WEIGHTED = """
def weighted(x, mask, width):
    if mask is None and not torch.compiler.is_compiling():
        mask = {}
    return x if mask is None else x * mask
"""
_CALL = "return weighted(x, x if self.training else None, x.shape[1])"


@rule(
    Stage.GUARD,
    EXPORTERS,
    attempt="plain",
    fixes=[Example(_CALL, outside=_WEIGHTED.format("torch.ones(width)"))],
    leaves=[Example(_CALL, outside=_WEIGHTED.format("torch.ones(int(x.abs().max() > -1))"))],
)
def mask_default(subject: Subject) -> Outcomes:
    """Create the default mask of ones while exporting too, where the code creates it in eager mode only.

    Without it an export takes the path for no mask, which eager mode never runs. That path is kept where the mask's
    size is a tensor, as the length of a static cache is. The rule applies when the target is export or ONNX.
    """
    if "compile" in subject.options.tracers:
        return
    for branch in subject.find(ast.If):
        match branch:
            case ast.If(
                ast.BoolOp(ast.And(), [ast.Compare(ast.Name(mask), [ast.Is()], [ast.Constant(None)]), guard]),
                [*sizes, ast.Assign([ast.Name(name)], ast.Call() as ones)],
                [],
            ) if name == mask and _fills_ones(subject, ones) and _is_off_in_export(subject, guard):
                if all(map(_is_arithmetic, [*sizes, *ones.args])):
                    unsure = _possible_tensors(subject, branch, [*sizes, *ones.args])
                    test = " and ".join([f"{contracts.EXPORTING}()", *(f"not torch.is_tensor({n})" for n in unsure)])
                    wider = expression("{guard} or " + (f"({test})" if unsure else test), guard=guard)
                    reason = "Eager mode makes a mask here, and an export goes on without one."
                    yield Edit(branch, reason, [Replace(guard, wider)])


def _fills_ones(subject: Subject, call: ast.Call) -> bool:
    return contracts.CONSTANT_FILLS.get(subject.facts.external(call.func).removeprefix("torch.")) == 1


def _is_off_in_export(subject: Subject, guard: ast.expr) -> bool:
    return isinstance(guard, ast.UnaryOp) and is_guard(subject, guard, False)


def _is_arithmetic(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Name()], value):
            return _is_arithmetic(value)
        case ast.BinOp(left, _, right):
            return _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Tuple(items):
            return all(map(_is_arithmetic, items))
    return isinstance(node, (ast.Name, ast.Constant))


def _possible_tensors(subject: Subject, branch: ast.If, sizes: list[ast.AST]) -> list[str]:
    """Return the variables behind `sizes` that are not known to be Python numbers."""
    before, own = subject.facts.before[branch], assigned_names(branch.body)
    given = [name for name in read_names(sizes) if name in before and name not in own]
    return [name for name in given if not before[name].only(NUMBERS)]
