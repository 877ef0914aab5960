"""Turns a test of tensor values into one expression that a graph can compute, with `&`, `|` and `~`."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, Kind, Mark
from rewriter.engine.code import Moved, chained, expression
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import SYMBOLS, conjuncts, negated
from rewriter.transforms.branches.mask_counts import as_mask_sum

_ZERO = ast.Constant(0)
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class NoPlainForm(Exception):
    """The code needs the emulator, or has no exact form at all."""


@dataclasses.dataclass(frozen=True)
class Condition:
    """Code that gives a bool tensor of one element, or a `SymBool`."""

    code: Any
    is_tensor: bool = True
    is_scalar: bool = True
    """Whether the tensor is known to be 0-d."""
    may_be_python: bool = False
    """Whether it is a Python bool for some settings or arguments."""
    may_be_symbolic: bool = False
    """Whether it is a `SymBool` for some settings or arguments."""

    def as_tensor(self) -> Any:
        if not self.is_tensor:
            return expression("torch.full((), {code})", code=self.code)
        if self.may_be_symbolic:  # `torch.as_tensor` would ask for the value of a `SymBool`.
            return expression("torch.tensor(True) & {code}", code=self.code)
        return expression("torch.as_tensor({code})", code=self.code) if self.may_be_python else self.code

    def as_scalar(self) -> Any:
        """Return the code for a 0-d tensor, which `torch.where` cannot broadcast into its result."""
        return self.as_tensor() if self.is_scalar else expression("{code}.squeeze()", code=self.as_tensor())


def reads_values(subject: Subject, node: ast.expr) -> bool:
    """Return whether tensor values decide the truth of `node`. The last operand of `and` or `or` may not be tested."""
    value = subject.value(node)
    if operand := negated(node):
        return reads_values(subject, operand)
    if isinstance(node, ast.BoolOp):
        return any(reads_values(subject, part) for part in node.values)
    return subject.decides(node) or (value.may_be(DATA) and not value.may_be(Kind.NONE | Kind.CONTAINER))


def is_layer_drop(test: ast.expr) -> bool:
    """Return whether the test is `rate > 0 and draw < rate`, which needs no lowering at the usual rate of zero."""
    for logic in (node for node in ast.walk(test) if isinstance(node, ast.BoolOp)):
        comparisons = [part for part in logic.values if isinstance(part, ast.Compare)]
        texts = {ast.unparse(part) for part in comparisons}
        if any(f"{ast.unparse(c.comparators[0])} > 0" in texts and isinstance(c.ops[0], ast.Lt) for c in comparisons):
            return True
    return False


def split_settings(subject: Subject, test: ast.expr) -> tuple[list[ast.expr], list[ast.expr]]:
    """Split the operands of an `and` into those that Python can decide, and those that tensor values do."""
    parts = conjuncts(test)
    settings = [part for part in parts if not reads_values(subject, part)]
    return settings, [part for part in parts if part not in settings]


def condition_of(subject: Subject, parts: list[ast.expr], holds: bool = True) -> Condition:
    """Return the condition that all `parts` are true, or with `holds=False` that one is not."""
    effects = subject.effects(parts)
    if assigned_names(parts) or effects.writes or effects.obstacles or (effects.draws and len(parts) > 1):
        raise NoPlainForm
    return _joined(subject, parts, is_and=True, holds=holds)


def _condition(subject: Subject, node: ast.expr, holds: bool) -> Condition:
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _condition(subject, operand, not holds)
        case ast.BoolOp(op=op, values=parts):
            return _joined(subject, parts, isinstance(op, ast.And), holds)
        case ast.Compare():
            return _comparison(subject, node, holds)
        case ast.Call(args=[argument], keywords=[]) if subject.facts.external(node.func) == "builtins.bool":
            return _condition(subject, argument, holds)
    operation, arguments = subject.traits.operation(node)
    if operation in ("item", "is_nonzero"):
        return _truth(subject, arguments[0], holds)
    if operation == "allclose" and isinstance(node, ast.Call):
        is_method = not subject.facts.external(node.func)
        callee = expression("{tensor}.isclose", tensor=arguments[0]) if is_method else "torch.isclose"
        return Condition(_inverted(expression("{close}.all()", close=Moved(node, {node.func: callee})), holds))
    if operation == "equal":
        same = "{a}.shape == {b}.shape and ({a} == {b}).all()"
        different = "{a}.shape != {b}.shape or ({a} != {b}).any()"
        return Condition(expression(same if holds else different, a=arguments[0], b=arguments[1]), may_be_python=True)
    return _truth(subject, node, holds)


def _joined(subject: Subject, parts: list[ast.expr], is_and: bool, holds: bool) -> Condition:
    """Join the operands of `and` or `or`.

    Python decides what it can first, and keeps its short circuit. All tensor operands are computed.
    """
    settings = [part for part in parts if not reads_values(subject, part)]
    tested = [part for part in parts if part not in settings]
    later = parts[parts.index(tested[0]) + 1 :]
    if not all(may_always_run(subject, part) for part in later):
        raise NoPlainForm
    needs_all = is_and == holds
    found = _combined([_condition(subject, part, holds) for part in tested], needs_all)
    if not settings:
        return found
    code = chained(" and " if needs_all else " or ", [*(_setting(subject, s, holds) for s in settings), found.code])
    return dataclasses.replace(found, code=code, may_be_python=True)


def may_always_run(subject: Subject, node: ast.expr) -> bool:
    """Return whether an operand cannot fail where the short circuit would have skipped it."""
    if isinstance(node, ast.Compare) and all(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
        return True
    operation, arguments = subject.traits.operation(node)
    if operation in ("item", "allclose"):
        return all(may_always_run(subject, argument) for argument in arguments)
    effects = subject.effects([node])
    has_unbacked_size = any(subject.value(inner).may_be(Kind.RAGGED) for inner in ast.walk(node))
    return not (effects.risky or effects.draws or has_unbacked_size)


def _combined(conditions: list[Condition], needs_all: bool) -> Condition:
    if len(conditions) == 1:
        return conditions[0]
    is_tensor = any(condition.is_tensor for condition in conditions)
    codes = [c.as_tensor() if is_tensor and not c.is_tensor else c.code for c in conditions]
    may_be_python = all(c.may_be_python for c in conditions)
    is_scalar = all(c.is_scalar for c in conditions)
    return Condition(chained(" & " if needs_all else " | ", codes), is_tensor, is_scalar, may_be_python)


def _setting(subject: Subject, node: ast.expr, holds: bool) -> Any:
    match node:
        case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[right]) if not holds:
            return expression("{a} is not {b}" if isinstance(op, ast.Is) else "{a} is {b}", a=left, b=right)
        case ast.UnaryOp(op=ast.Not(), operand=operand) if not holds:
            return _setting(subject, operand, True)
    if not holds:
        return expression("not {node}", node=node)
    is_bool = subject.traits.category(node) == "bool" or attribute_of(node) == "training"
    return expression("{node}" if is_bool else "bool({node})", node=node)


def _truth(subject: Subject, node: ast.expr, holds: bool) -> Condition:
    traits = subject.traits
    if traits.category(node) != "bool":
        return _compared(subject, node, "!=" if holds else "==", _ZERO, True)
    if _is_tensor(subject, node) and not subject.value(node).may_be(NUMBERS):
        return Condition(_inverted(node, holds), is_scalar=traits.is_scalar(node))
    if subject.value(node).only(Kind.TENSOR | Kind.STATIC):
        code = node if holds else expression("~torch.as_tensor({node})", node=node)
        return Condition(code, is_scalar=traits.is_scalar(node), may_be_python=holds)
    _require_unbacked(subject, node)
    return Condition(node if holds else expression("torch.sym_not({node})", node=node), is_tensor=False)


def _comparison(subject: Subject, node: ast.Compare, holds: bool) -> Condition:
    operands = [node.left, *node.comparators]
    if len(node.ops) == 1 and isinstance(node.ops[0], (ast.In, ast.NotIn)):
        return _membership(subject, node.left, node.comparators[0], holds == isinstance(node.ops[0], ast.In))
    if not all(type(op) in SYMBOLS for op in node.ops) or subject.effects(operands[1:-1]).draws:
        raise NoPlainForm
    if not all(may_always_run(subject, operand) for operand in operands[2:]):
        raise NoPlainForm
    links = zip(operands, node.ops, operands[1:], strict=False)
    return _combined([_compared(subject, a, SYMBOLS[type(op)], b, holds) for a, op, b in links], holds)


def _compared(subject: Subject, left: ast.expr, symbol: str, right: ast.expr, holds: bool) -> Condition:
    """Return the condition `left <symbol> right`, or with `holds=False` its negation."""
    traits, sides = subject.traits, (left, right)
    sums = [as_mask_sum(subject, side) for side in sides]
    codes = [total or ("0" if side is _ZERO else side) for side, total in zip(sides, sums, strict=True)]
    others = [side for side, total in zip(sides, sums, strict=True) if total is None and side is not _ZERO]
    is_tensor = any(sums) or any(_is_tensor(subject, side) for side in others)
    for side in others:
        if not _is_tensor(subject, side) and subject.value(side).holds(DATA):
            _require_unbacked(subject, side)
    may_be_python = not any(sums) and not any(subject.value(side).only(ARRAYS) for side in others)
    may_be_python &= is_tensor or not any(subject.value(side).only(Kind.HOST) for side in others)
    # `<` is not the opposite of `>=` where there is NaN.
    if not holds and (symbol in ("==", "!=") or all(traits.category(side) in ("int", "bool") for side in others)):
        symbol, holds = _OPPOSITES[symbol], True
    code = expression(f"{{a}} {symbol} {{b}}", a=codes[0], b=codes[1])
    may_be_symbolic = may_be_python and any(subject.value(side).may_be(Kind.SHAPE) for side in others)
    found = Condition(code, is_tensor, all(map(traits.is_scalar, others)), may_be_python, may_be_symbolic)
    if holds:
        return found
    if is_tensor:
        return Condition(_inverted(found.as_tensor(), False), is_scalar=found.is_scalar)
    return dataclasses.replace(found, code=expression("torch.sym_not({code})", code=code))


def _membership(subject: Subject, item: ast.expr, container: ast.expr, holds: bool) -> Condition:
    if isinstance(container, (ast.Tuple, ast.List)) and container.elts and not subject.effects([item]).draws:
        if not any(isinstance(option, ast.Starred) for option in container.elts):
            return _combined([_compared(subject, item, "==", option, holds) for option in container.elts], not holds)
    if subject.value(container).only(ARRAYS) and subject.value(item).only(NUMBERS | ARRAYS):
        template = "({container} == {item}).any()" if holds else "({container} != {item}).all()"
        return Condition(expression(template, container=container, item=item))
    raise NoPlainForm


def _is_tensor(subject: Subject, node: ast.expr) -> bool:
    """Return whether `node` may be a tensor. An unknown input counts, as long as a number would do as well."""
    value = subject.value(node)
    if value.may_be(Kind.CONTAINER) or (value.may_be(Kind.HOST) and value.may_be(ARRAYS)):
        raise NoPlainForm
    if value.may_be(Kind.INPUT) and not value.may_be(ARRAYS) and not _is_compared(subject, node):
        raise NoPlainForm
    return value.may_be(ARRAYS | Kind.INPUT)


def _is_compared(subject: Subject, node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or isinstance(subject.parent(node), ast.Compare)


def _require_unbacked(subject: Subject, node: ast.expr) -> None:
    """Raise unless `node` is a number that a compiler holds as a symbol. A counter on a module is not."""
    is_state = any(
        subject.value(inner).may_be(Kind.HOST) and not subject.value(inner.value).may_be(DATA)
        for inner in ast.walk(node)
        if isinstance(inner, ast.Attribute) and inner in subject.facts.values
    )
    is_many = subject.value(node).marks & (Mark.UNEVEN | Mark.LIST | Mark.NUMPY)
    if not subject.is_torch_only or is_state or is_many or not subject.traits.is_number(node):
        raise NoPlainForm


def _inverted(code: Any, holds: bool) -> Any:
    return code if holds else expression("~{code}", code=code)
