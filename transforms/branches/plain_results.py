"""How each result of a branch crosses `torch.cond`, which takes new tensors with equal strides, and no numbers."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.definitions import Definitions, definitions_after
from rewriter.analysis.liveness import in_scope
from rewriter.analysis.references import Config
from rewriter.analysis.traits import Category
from rewriter.analysis.values import ARRAYS, NUMBERS, Kind, Mark, Value
from rewriter.engine.code import expression
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm

COPY = "{tensor}.clone(memory_format=torch.contiguous_format)"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)


@dataclasses.dataclass(frozen=True)
class Result:
    is_tensor: bool
    category: Category | None = None
    needs_item: bool = False
    """For a number: whether later code needs a Python number, where a 0-d tensor would not do."""

    def returned(self, subject: Subject, code: Any, source: ast.expr | None) -> Any:
        """Return the code that an arm returns. `source` is the expression for the value, if nothing else holds it."""
        if not self.is_tensor:
            return as_scalar_tensor(code, is_float=self.needs_item and self.category == "float")
        if source is not None and subject.traits.is_contiguous(source):
            return code
        is_new = source is not None and subject.traits.is_new(source)
        return expression("{tensor}.contiguous()" if is_new else COPY, tensor=code)

    def received(self, code: Any) -> Any:
        """Return the code that gives the value outside, from what `torch.cond` returns."""
        return expression("{tensor}.item()", tensor=code) if self.needs_item else code


def as_scalar_tensor(number: Any, is_float: bool) -> Any:
    """Return the code for a 0-d tensor that holds a Python number exactly."""
    return expression("torch.full((), {n}, dtype=torch.float64)" if is_float else "torch.full((), {n})", n=number)


def result_for(subject: Subject, pair: tuple[Value, Value], sources: Definitions, uses: Sequence[ast.expr]) -> Result:
    """Decide how a result crosses, as a tensor or as a number. Raise where it cannot.

    `sources` are the expressions that give the value on either side, and `uses` the places that read it.
    """
    if is_tensor_pair(pair):
        return Result(is_tensor=True)
    if not all(map(is_number, pair)):
        raise NoPlainForm
    categories = {None if source is None else subject.traits.category(source) for source in sources}
    known = categories - {None}
    if uses and len(known) <= 1 and all(_meets_tensor(subject, use) for use in uses) and known != {"bool"}:
        return Result(is_tensor=False)
    if len(categories) != 1 or not known or not subject.is_torch_only:
        raise NoPlainForm
    return Result(is_tensor=False, category=known.pop(), needs_item=True)


def only_source(subject: Subject, name: str, body: Sequence[ast.stmt]) -> ast.expr | None:
    """Return the one expression in `body` whose value `name` holds at its end, if there is just one."""
    sources = definitions_after(name, body, subject.draft.parents)
    return sources[0] if len(sources) == 1 and sources[0] in set(in_scope(body)) else None


def is_tensor_pair(pair: tuple[Value, Value]) -> bool:
    """Return whether both sides give a tensor.

    What an unknown layer returns is taken for a tensor if the other side gives one. `torch.cond` checks that.
    """
    is_sure = any(value.only(ARRAYS | Kind.INPUT) for value in pair)
    return is_sure and all(value.only(ARRAYS | Kind.INPUT | Kind.UNKNOWN) for value in pair)


def is_number(value: Value) -> bool:
    """Return whether it is one Python number or bool."""
    is_many = value.marks & (Mark.NUMPY | Mark.LIST | Mark.UNEVEN | Mark.TEXT)
    is_object = any(not isinstance(target, Config) for target in value.references)
    return value.only(NUMBERS | Kind.HOST) and not (is_many or is_object or value.names())


def _meets_tensor(subject: Subject, use: ast.expr) -> bool:
    """Return whether the number is an operand of a tensor with dimensions, where a 0-d tensor promotes alike."""
    parent = subject.parent(use)
    if not isinstance(parent, ast.BinOp) or not isinstance(parent.op, _ARITHMETIC):
        return False
    other = parent.right if parent.left is use else parent.left
    return subject.value(other).only(ARRAYS | Kind.INPUT) and not subject.traits.is_scalar(other)
