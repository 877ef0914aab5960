"""Evaluates expressions for an empty selection."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from rewriter.analysis import contracts
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.subject import Subject
from rewriter.transforms.experts.known import EMPTY, FALSE, ID, SPECIAL, STATISTIC, ZERO, ZEROS, Known, MayMatter
from rewriter.transforms.sizes.origins import integer


class Expressions:
    """The base of `no_rows.NoRows`. `live` holds the variables that are read afterwards."""

    def __init__(self, subject: Subject, facts: Facts, live: Collection[str] = (), depth: int = 0) -> None:
        self.subject, self.facts, self.live, self.depth = subject, facts, live, depth
        self.variables: dict[str, Known] = {}
        self.assumed: list[tuple[ast.expr, Known]] = []
        self.results: list[Known] = []
        self.adds_zero = self.slices_nothing = self.calls_unread = False
        """What the code has done so far: added a `ZERO`, taken an empty slice, called a layer with no source."""

    def _call(self, site: CallSite) -> Known:
        raise NotImplementedError

    def _is_setting(self, test: ast.expr) -> bool:
        """Return whether neither tensor values nor the selection decide `test`."""
        return self.value(test) not in SPECIAL and not self.facts.value(test).may_be(DATA)

    def _joined(self, options: Sequence[Known], node: ast.AST) -> Known:
        if len(set(options)) == 1:
            return options[0]
        if any(option in SPECIAL for option in options):
            raise MayMatter(node)
        return Known()

    def value(self, node: ast.expr) -> Known:
        for assumed, known in self.assumed:
            if ast.unparse(assumed) == ast.unparse(node):
                return known
        match node:
            case ast.Name(id=name):
                return self.variables.setdefault(name, Known())
            case ast.Attribute(value=owner, attr=name):
                known = self.value(owner)
                if known not in SPECIAL or name in contracts.STATIC_MEMBERS:
                    return Known(is_item=True)
                return known if name == "T" and known in (FALSE, ZEROS) else STATISTIC
            case ast.Subscript():
                return self._subscript(node)
            case ast.BinOp(left=left, op=op, right=right):
                return self._arithmetic(node, op, left, right)
            case ast.Call() if node in self.facts.calls:
                return self._call(self.facts.calls[node])
            case ast.Compare(left=left, ops=[ast.Gt() | ast.NotEq()], comparators=[ast.Constant(value=0)]):
                return FALSE if self.value(left) in (FALSE, ZEROS) else self._elementwise(node, [left])
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return Known()
            case ast.Compare(left=left, comparators=others):
                return self._elementwise(node, [left, *others])
            case ast.UnaryOp(operand=operand):
                return self._elementwise(node, [operand])
            case ast.IfExp(test=test, body=body, orelse=orelse) if self._is_setting(test):
                return self._joined([self.value(arm) for arm in (body, orelse) if arm in self.facts.values], node)
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.BoolOp(values=parts):
                found = [self.value(part) for part in parts if part in self.facts.values]
                if set(found) == {EMPTY}:
                    return EMPTY
                return STATISTIC if set(found) & set(SPECIAL) else Known()
            case ast.Constant() | ast.JoinedStr():
                return Known()
        raise MayMatter(node)

    def _elementwise(self, node: ast.AST, operands: Sequence[ast.expr], is_steep: bool = False) -> Known:
        found = [self.value(operand) for operand in operands]
        if EMPTY in found:
            if not all(map(self._fits, operands, found)):
                raise MayMatter(node)
            return EMPTY
        has_tensor = any(
            known not in SPECIAL and self.facts.value(operand).may_be(ARRAYS | Kind.INPUT)
            for operand, known in zip(operands, found, strict=True)
        )
        is_special = any(known in SPECIAL for known in found)
        if has_tensor and (is_special or is_steep):
            raise MayMatter(node)
        return STATISTIC if is_special else Known(is_item=all(map(self._fits, operands, found)))

    def _fits(self, node: ast.expr, known: Known) -> bool:
        """Return whether `node` broadcasts to no rows.

        An input need not: it may hold a row for each selected one, and a dummy for none.
        """
        value = self.facts.value(node)
        is_input = value.fed and value.may_be(ARRAYS | Kind.INPUT)
        is_scalar = self.facts is self.subject.facts and self.subject.traits.is_scalar(node)
        return known in SPECIAL or known.is_item or not is_input or is_scalar

    def _arithmetic(self, node: ast.AST, op: ast.operator, left: ast.expr, right: ast.expr) -> Known:
        if isinstance(op, ast.MatMult):
            return self._product(node, [left, right])
        divides = isinstance(op, ast.Div | ast.FloorDiv | ast.Mod)
        if isinstance(op, ast.Add | ast.Sub | ast.BitAnd) or divides:
            first, second = self.value(left), self.value(right)
            if isinstance(op, ast.BitAnd) and FALSE in (first, second):
                return FALSE if all(self.subject.traits.category(s) == "bool" for s in (left, right)) else ZEROS
            if second is ZERO and isinstance(op, ast.Add | ast.Sub):
                self.adds_zero = True
                return first
            is_tensor = self.facts.value(right).only(ARRAYS) or self.facts.value(left).only(ARRAYS)
            if divides and second in SPECIAL and not (is_tensor and isinstance(op, ast.Div)) and first is not EMPTY:
                raise MayMatter(node)
        is_steep = isinstance(op, ast.Pow) or (divides and self.facts.value(right).may_be(DATA))
        return self._elementwise(node, [left, right], is_steep)

    def _product(self, node: ast.AST, operands: Sequence[ast.expr]) -> Known:
        """Evaluate a matrix product. With weights of a static shape it keeps the empty dimension."""
        first, *weights = map(self.value, operands)
        is_static = not any(self.facts.value(operand).may_be(Kind.RAGGED) for operand in operands[1:])
        if (first in SPECIAL and first is not EMPTY) or set(weights) & set(SPECIAL) or not is_static:
            raise MayMatter(node)
        return first if first is EMPTY else Known()

    def _subscript(self, node: ast.Subscript) -> Known:
        parts, container = index_parts(node), self.value(node.value)
        indices = [self._slice(part) if isinstance(part, ast.Slice) else self.value(part) for part in parts]
        if container is STATISTIC and self.facts.value(node.value).only(Kind.CONTAINER):
            return Known() if integer(node.slice) not in (0, None) else STATISTIC  # One of the sizes.
        if EMPTY in indices or FALSE in indices:
            return EMPTY
        takes_row = not isinstance(parts[0], ast.Slice | ast.Constant) or integer(parts[0]) is not None
        if set(indices) & set(SPECIAL) or (container is EMPTY and takes_row and not self._is_tuple(node.value)):
            raise MayMatter(node)
        pairs = zip(parts, indices, strict=True)
        if any(known is not ID and self.facts.value(part).holds(DATA) for part, known in pairs):
            raise MayMatter(node)  # The guard may be what keeps this index in range.
        return container if container in SPECIAL else Known(is_item=takes_row or container.is_item)

    def _is_tuple(self, node: ast.expr) -> bool:
        site = self.facts.calls.get(node) if isinstance(node, ast.Call) else None
        finds = site is not None and (site.operation == "where" or "as_tuple" in site.keywords)
        return finds or self.facts.value(node).only(Kind.CONTAINER)

    def _bound(self, node: ast.expr) -> Known:
        match node:
            case ast.Call(ast.Attribute(number, "item"), []) | ast.Call(ast.Name("int"), [number]):
                return self.value(number)
        return self.value(node)

    def _slice(self, node: ast.Slice) -> Known:
        lower, upper = (None if end is None else self._bound(end) for end in (node.lower, node.upper))
        if upper is ZERO or (upper is not None and upper is lower and upper not in SPECIAL):
            self.slices_nothing = True
            return EMPTY
        return STATISTIC if lower in SPECIAL or upper in SPECIAL else Known()
