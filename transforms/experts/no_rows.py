"""Shows that code changes nothing, and does not fail, when what it selects is empty."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Collection, Sequence

from rewriter.analysis import contracts
from rewriter.analysis.effects import Draws, callee_units
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.libraries import is_given_inplace, is_in_place
from rewriter.analysis.liveness import read_names
from rewriter.analysis.readers import index_parts
from rewriter.analysis.references import Function, Nested
from rewriter.analysis.signatures import argument_nodes
from rewriter.analysis.staging import passes_stand_ins
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind
from rewriter.engine.subject import Subject
from rewriter.transforms.sizes.obstacles import layers_in
from rewriter.transforms.sizes.origins import integer, is_only_joined

MAX_CALL_DEPTH = 6


@dataclasses.dataclass(eq=False)
class Known:
    """What is known of a value when no rows are selected. Any but the constants below is an ordinary value."""

    meaning: str = "an ordinary value"


EMPTY = Known("a tensor with no elements, or a tuple of those")
FALSE = Known("a boolean mask that selects nothing")
ZEROS = Known("a tensor of zeros, of any dtype")
ZERO = Known("a count of 0")
STATISTIC = Known("computed over no rows: it may be NaN, which would reach the gradient of a weight")
SPECIAL = (EMPTY, FALSE, ZEROS, ZERO, STATISTIC)


class MayMatter(Exception):
    """The code at `node` may change something, or fail, on no rows."""

    def __init__(self, node: ast.AST) -> None:
        self.node = node


class NoRows:
    """Runs statements on what is known of their values. `live` holds the variables that are read afterwards."""

    def __init__(self, subject: Subject, facts: Facts, live: Collection[str] = (), depth: int = 0) -> None:
        self.subject, self.facts, self.live, self.depth = subject, facts, live, depth
        self.variables: dict[str, Known] = {}
        self.assumed: list[tuple[ast.expr, Known]] = []
        self.results: list[Known] = []

    def prove(self, body: Sequence[ast.stmt]) -> None:
        """Raises `MayMatter` unless running `body` is as good as skipping it."""
        for statement in body:
            effects = self.subject.effects([statement])
            if effects.stores or effects.called_stores or effects.obstacles or effects.draws is Draws.ALWAYS:
                raise MayMatter(statement)
        self.block(body)

    def block(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if statement in self.facts.excluded:  # Else the settings of a live model rule it out.
                self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case (
                ast.Assign(targets=[ast.Subscript() as target], value=value)
                | ast.AugAssign(target=ast.Subscript() as target, value=value)
            ):
                self.value(value)
                if self.value(target) is not EMPTY:
                    raise MayMatter(node)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                self.bind(target, self.value(value))
            case ast.AugAssign(target=target, op=op, value=value):
                before = self.value(target)
                if self._arithmetic(node, op, target, value) is not before or before in (FALSE, ZEROS, STATISTIC):
                    raise MayMatter(node)
            case ast.Expr(value=value):
                self.value(value)
            case ast.If():
                self._branch(node)
            case ast.With(items=items, body=body) if all(map(self._sets_mode, items)):
                self.block(body)
            case ast.For(target=target, iter=items, body=body, orelse=[]) if self.value(items) not in SPECIAL:
                for _ in range(2):
                    self.bind(target, Known())
                    self._either([body, []], node)
            case ast.Return(value=ast.expr() as value) if self.depth:
                self.results.append(self.value(value))
            case ast.Assert(test=test) if self._is_setting(test):
                pass
            case ast.Pass() | ast.Continue():
                pass
            case _:
                raise MayMatter(node)

    def _sets_mode(self, item: ast.withitem) -> bool:
        site = self.facts.calls.get(item.context_expr) if isinstance(item.context_expr, ast.Call) else None
        return site is not None and site.operation in contracts.STATIC_FUNCTIONS and item.optional_vars is None

    def _is_setting(self, test: ast.expr) -> bool:
        return self.value(test) not in SPECIAL and not self.facts.value(test).may_be(DATA)

    def _branch(self, node: ast.If) -> None:
        arms = [node.body, node.orelse]
        is_pruned = any(arm and arm[0] not in self.facts.excluded for arm in arms)
        if is_pruned and "training" in ast.unparse(node.test):
            raise MayMatter(node)  # The model may be switched to the mode that was not analysed.
        if self._is_setting(node.test):
            arms = [arm for arm in arms if not (arm and isinstance(arm[-1], ast.Raise))]
        self._either(arms, node)

    def _either(self, arms: Sequence[Sequence[ast.stmt]], node: ast.stmt) -> None:
        start, merged = self.variables, dict[str, Known]()
        for arm in arms:
            self.variables = dict(start)
            self.block(arm)
            for name, known in self.variables.items():
                merged[name] = self._joined([known, merged.get(name, known)], node)
        self.variables = merged

    def _joined(self, options: Sequence[Known], node: ast.AST) -> Known:
        if len(set(options)) == 1:
            return options[0]
        if any(option in SPECIAL for option in options):
            raise MayMatter(node)
        return Known()

    def bind(self, target: ast.expr, known: Known) -> None:
        if isinstance(target, ast.Tuple):
            for part in target.elts:
                self.bind(part, known if known in SPECIAL else Known())
        elif not isinstance(target, ast.Name):
            raise MayMatter(target)
        elif target.id in self.live and (known in SPECIAL or self.variables.get(target.id) is not known):
            raise MayMatter(target)
        else:
            self.variables[target.id] = known
            self.assumed = [(node, value) for node, value in self.assumed if target.id not in read_names([node])]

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
                    return Known()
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
                return EMPTY if set(found) == {EMPTY} else STATISTIC if set(found) & set(SPECIAL) else Known()
            case ast.Constant() | ast.JoinedStr():
                return Known()
        raise MayMatter(node)

    def _elementwise(self, node: ast.AST, operands: Sequence[ast.expr], is_steep: bool = False) -> Known:
        found = [self.value(operand) for operand in operands]
        if EMPTY in found:
            return EMPTY
        has_tensor = any(
            known not in SPECIAL and self.facts.value(operand).may_be(ARRAYS | Kind.INPUT)
            for operand, known in zip(operands, found, strict=True)
        )
        is_special = any(known in SPECIAL for known in found)
        if has_tensor and (is_special or is_steep):
            raise MayMatter(node)
        return STATISTIC if is_special else Known()

    def _arithmetic(self, node: ast.AST, op: ast.operator, left: ast.expr, right: ast.expr) -> Known:
        if isinstance(op, ast.MatMult):
            return self._product(node, [left, right])
        divides = isinstance(op, ast.Div | ast.FloorDiv | ast.Mod)
        if isinstance(op, ast.Add | ast.Sub | ast.BitAnd) or divides:
            first, second = self.value(left), self.value(right)
            if isinstance(op, ast.BitAnd) and FALSE in (first, second):
                return FALSE if all(self.subject.traits.category(s) == "bool" for s in (left, right)) else ZEROS
            if second is ZERO and isinstance(op, ast.Add | ast.Sub):
                return first
            is_tensor = self.facts.value(right).only(ARRAYS) or self.facts.value(left).only(ARRAYS)
            if divides and second in SPECIAL and not (is_tensor and isinstance(op, ast.Div)) and first is not EMPTY:
                raise MayMatter(node)
        is_steep = isinstance(op, ast.Pow) or (divides and self.facts.value(right).may_be(DATA))
        return self._elementwise(node, [left, right], is_steep)

    def _product(self, node: ast.AST, operands: Sequence[ast.expr]) -> Known:
        """A product with weights of a static shape keeps the empty dimension."""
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
        return container if container in SPECIAL else Known()

    def _is_tuple(self, node: ast.expr) -> bool:
        is_call = isinstance(node, ast.Call) and node in self.facts.calls
        site = self.facts.calls[node] if is_call else None  # type: ignore[index]
        finds = site is not None and (site.operation == "where" or "as_tuple" in site.keywords)
        return finds or self.facts.value(node).only(Kind.CONTAINER)

    def _slice(self, node: ast.Slice) -> Known:
        lower, upper = (None if end is None else self.value(end) for end in (node.lower, node.upper))
        if upper is ZERO or (upper is not None and upper is lower and upper not in SPECIAL):
            return EMPTY
        return STATISTIC if lower in SPECIAL or upper in SPECIAL else Known()

    def _call(self, site: CallSite) -> Known:
        node, callee = site.node, self.facts.value(site.node.func)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if any(isinstance(target, Nested) for target in callee.references) or site.open_ended:
            raise MayMatter(node)
        layers = layers_in(callee) - {"Sequential"}
        results = self._followed(node)
        if results or layers or self._is_unread_layer(site):
            self.value(node.func)
            if layers or not results:
                found = [self.value(argument) for argument in arguments]
                allowed = contracts.ROW_WISE_LAYERS if found == [EMPTY] else contracts.FLOATING_LAYERS
                is_other = EMPTY not in found[:1] and (not layers or set(found) & set(SPECIAL))
                if is_other or not layers <= allowed:
                    raise MayMatter(node)
                results.append(EMPTY if found[0] is EMPTY else Known())
            return self._joined(results, node)
        if site.name.startswith(contracts.STATIC_PREFIXES) and site.name not in contracts.CHECKS:
            return Known()
        if site.name in contracts.CHECKS and self._is_setting(node.args[contracts.CHECKS[site.name]]):
            return Known()
        if not site.name and isinstance(node.func, ast.Attribute):
            arguments.insert(0, node.func.value)
        if "out" in site.keywords or not arguments:
            raise MayMatter(node)
        return self._operation(site, arguments)

    def _is_unread_layer(self, site: CallSite) -> bool:
        is_method = site.receiver is not None and site.receiver.may_be(DATA | Kind.INPUT)
        return not site.name and not is_method and passes_stand_ins(site, self.facts)

    def _followed(self, node: ast.Call) -> list[Known]:
        """What each function whose source is read returns."""
        results = []
        called = list(callee_units(self.subject.program, self.facts, node))
        for function, unit in called:
            if unit.source is not function.layers[-1].source:
                continue
            if unit.facts is None or self.depth == MAX_CALL_DEPTH:
                raise MayMatter(node)
            inner = NoRows(self.subject, unit.facts, depth=self.depth + 1)
            passed = argument_nodes(unit.source.node.args, node, _is_bound(function))
            if len(passed) != len(node.args) + len(node.keywords):
                raise MayMatter(node)
            inner.variables = {name: self.value(argument) for name, argument in passed.items()}
            try:
                inner.block(unit.source.node.body)
            except MayMatter:
                raise MayMatter(node) from None
            results += inner.results or [Known()]
        return results

    def _operation(self, site: CallSite, arguments: list[ast.expr]) -> Known:
        """A torch function, a built-in, or a method whose receiver is the first of `arguments`."""
        node, operation = site.node, site.operation.rstrip("_")
        first, *others = found = [self.value(argument) for argument in arguments]
        if operation in contracts.INDEXED_WRITES:
            index = found[contracts.INDEXED_WRITES[operation] :][:1]
            if (
                index in ([EMPTY], [FALSE])
                and len(arguments) - len(node.keywords) > contracts.INDEXED_WRITES[operation]
            ):
                return first
        if operation == "append" and others == [EMPTY] and not self.depth:
            if is_only_joined(self.subject, arguments[0]):
                return Known()
        is_container = site.receiver is not None and not site.name and not site.receiver.may_be(DATA | UNSURE)
        writes = is_in_place(site.operation) or is_given_inplace(site) or is_container
        if (writes and first is not EMPTY) or operation in contracts.SAMPLERS:
            raise MayMatter(node)
        if operation in contracts.CASTS - {"view_as", "reshape_as"} and EMPTY not in others[:1] or operation == "to":
            keeps_dtype = operation == "expand_as" or self.subject.traits.category(node) == "bool"
            return ZEROS if first is FALSE and not keeps_dtype else first if first in SPECIAL else Known()
        if first in (FALSE, ZEROS):
            return self._of_mask(site, operation, first, arguments)
        if operation in contracts.PRODUCTS:
            return self._product(node, arguments)
        if operation in ("gather", "index_select", "masked_select") and (EMPTY in others or others == [FALSE]):
            return EMPTY
        if operation == "narrow" and others[-1] is ZERO:
            return EMPTY
        if operation in contracts.ELEMENTWISE:
            return self._elementwise(node, arguments, operation in contracts.UNBOUNDED)
        if first is EMPTY:
            return self._of_empty(node, operation, arguments, others)
        if operation in ("item", "int") and first is ZERO:
            return ZERO
        if operation in contracts.GENTLE | contracts.SHAPE_FUNCTIONS | contracts.HARMLESS:
            return self._elementwise(node, arguments)
        raise MayMatter(node)

    def _of_mask(self, site: CallSite, operation: str, mask: Known, arguments: list[ast.expr]) -> Known:
        if operation in ("nonzero", "argwhere") or (operation == "where" and len(arguments) == 1):
            return EMPTY
        if operation in ("bool", "any"):
            return FALSE
        if operation in ("sum", "count_nonzero"):
            return ZERO if len(arguments) == 1 else ZEROS
        if operation in contracts.VIEWS | {"clone"}:
            return mask if operation in contracts.SAME_DTYPE | {"view"} else ZEROS
        raise MayMatter(site.node)

    def _of_empty(self, node: ast.Call, operation: str, arguments: list[ast.expr], others: list[Known]) -> Known:
        if operation in ("numel", "nelement"):
            return ZERO
        if operation in contracts.STATIC_MEMBERS or (operation == "size" and others and integer(arguments[1])):
            return Known()
        if operation in contracts.DEFINED_WHEN_EMPTY:
            return STATISTIC
        infers_size = any(integer(size) == -1 for argument in arguments[1:] for size in ast.walk(argument))
        is_ambiguous = operation in ("view", "reshape") and infers_size and set(others) & set(SPECIAL)
        splits_rows = operation in ("chunk", "split", "unbind") and not integer(arguments[-1]) == -1
        is_column = operation == "unbind" and integer(arguments[-1]) == 1
        if operation not in contracts.KEEP_EMPTY or is_ambiguous or (splits_rows and not is_column):
            raise MayMatter(node)
        return EMPTY


def _is_bound(function: Function) -> bool:
    return function.receiver is not None
