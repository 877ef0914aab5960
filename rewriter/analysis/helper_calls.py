"""Evaluates calls of the runtime's helpers, so that a function has the same kinds before and after its rewrite."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import contracts, libraries
from rewriter.analysis.calls import CallEvaluator
from rewriter.analysis.contracts import words
from rewriter.analysis.data_dependence import UNBOUNDED_LENGTH, loop_element, marked, picked_by_values
from rewriter.analysis.facts import CallSite
from rewriter.analysis.references import External
from rewriter.analysis.syntax import keyword_of
from rewriter.analysis.values import (
    DATA,
    HOST,
    NONE,
    SHAPE,
    STATIC,
    Kind,
    Mark,
    Value,
    choose,
    container_of,
    join,
    join_all,
    map_parts,
    reference,
    tuple_of,
)

_FED_TENSOR = Value(Kind.TENSOR, fed=True)
_FIXED_RESULTS = {
    **dict.fromkeys(words("where_rows truth negate_truth draw drop"), _FED_TENSOR),
    **dict.fromkeys(words("negate contains identical is_none is_some is_unset"), HOST),
    **dict.fromkeys(words("size_not same_sizes initial_capacity fx_not"), SHAPE),
    **dict.fromkeys(words("snapshot rollback_unless traced_check undo_caching fold_constant fx_bool"), STATIC),
    **dict.fromkeys(words("assert_true emulated_assert_true"), STATIC.but(true_under=contracts.TRACERS)),
    **dict.fromkeys(words("assert_false emulated_assert_false"), STATIC.but(false_under=contracts.TRACERS)),
    "fx_holds": STATIC.but(true_under=words("fx")),
    "fx_rejects": STATIC.but(false_under=words("fx")),
    "can_stack": STATIC.but(false_under=(contracts.TRACERS | contracts.EAGER) - {"compile"}),
    "stacked": reference(External("torch.nn.Linear", built=True)),
    "strides": container_of(SHAPE),
    "every_index": container_of(_FED_TENSOR),
    "traced_range": marked(container_of(HOST), Mark.UNEVEN),
    "long_list": marked(HOST, Mark.LIST | UNBOUNDED_LENGTH),
}
_RETURN_FIRST_ARGUMENT = words(
    "emulate keep_real_size index_as_view materialize as_output as_slice_bound convert_to counted_along "
    "grouped_product any_length comparable_size torchax_share_views torchax_operation torchax_tensor "
    "torchax_indexable torchax_converting fx_operand fx_lifted fx_function fx_items"
)


class HelperEvaluator(CallEvaluator):
    """Each method for a group of helpers returns `None` for a helper of another group."""

    def _special(self, site: CallSite) -> Value | None:
        if site.name.rpartition(".")[0] != contracts.RUNTIME:
            return super()._special(site)
        if site.operation in _FIXED_RESULTS:
            return _FIXED_RESULTS[site.operation]
        if not site.args:
            return None
        if site.operation in _RETURN_FIRST_ARGUMENT:
            return site.args[0]
        found = self._value_helper(site) or self._sequence_helper(site) or self._fx_helper(site)
        return found or self._core_control_flow(site) or self._emulated_control_flow(site)

    def _value_helper(self, site: CallSite) -> Value | None:
        match site.operation, site.args:
            case "detach_unless" | "unwrapped" | "attention_mask" | "underlying_data", [*_, value]:
                return value.but(optional=frozenset())
            case "select", [_, if_true, if_false]:
                return choose(if_true, if_false, self.place(site.node))
            case "read_cached_property" | "recurrent", [owner, name] if name.names():
                return self.attribute(site.node, site.node.args[0], owner, name.names()[0])
            case "invert", [mask, *_]:
                return marked(mask.but(storage=frozenset()), Mark.MASK)
            case "mask_sum", [mask, *_]:
                return Value(Kind.TENSOR, fed=mask.fed)
            case "matmul", operands:
                return libraries.combined(*operands)
            case "divide_sizes", sizes:
                return HOST if any(size.may_be(DATA) for size in sizes) else SHAPE
        return None

    def _sequence_helper(self, site: CallSite) -> Value | None:
        items, *rest = site.args
        match site.operation, rest:
            case "lazy_list" | "lazy_split", _:
                return container_of(items)
            case "groupby", _:
                return self._groupby(site)
            case "masked_iter", _:
                return container_of(tuple_of([_FED_TENSOR, loop_element(items, self.element(items))]))
            case "appended", [_, item]:
                added = item.but(kind=item.kind & ~Kind.UNBOUND)
                return join(items, marked(container_of(join_all([*items.parts(), added])), Mark.UNEVEN))
            case "extended", [more]:
                return join(items, marked(container_of(self.element(more)), Mark.UNEVEN | more.marks & Mark.LONG))
            case "collect", [_, *_]:
                item = loop_element(items, self.element(items))
                arguments = (item.items or (self.element(item),) * 8) if "spread" in site.keywords else (item,)
                results = [self.call_value(function, site, arguments) for function in rest]
                return marked(container_of(results[0]), Mark.UNEVEN | items.marks & Mark.LONG)
            case "cursor", _:
                return container_of(self.element(items))
            case "advance", _:
                return picked_by_values(self.element(self.element(items) if rest else items))
        return None

    def _fx_helper(self, site: CallSite) -> Value | None:
        match site.operation, site.args:
            case "fx_value" | "fx_known", [value, *_]:
                return _without_proxies(value)
            case "fx_and" | "fx_or", [first, second]:
                return join_all([SHAPE, first, self.call_value(second, site, ())])
            case "fx_choice", [_, _, _, *_]:
                return join(*self._arm_results(site))
            case "fx_operate", [left, symbol, right]:
                is_comparison = not words("== != <= >=").isdisjoint(symbol.names())
                is_update = not is_comparison and any("=" in text for text in symbol.names())
                return join(left, libraries.combined(left, right)) if is_update else SHAPE
            case "fx_tuple", pieces:
                return container_of(join_all([SHAPE, *(part for piece in pieces for part in piece.parts())]))
        return None

    def _core_control_flow(self, site: CallSite) -> Value | None:
        """Evaluate a branch on plain tensors, or one on sizes, which Python decides for every tracer but one."""
        match site.operation, site.args:
            case "tensor_cond" | "tensor_where", [_, _, _, *_]:
                return self._cond(site)
            case "by_size", [_, _, _, *_]:
                return join_all(self._arm_results(site))
            case "size_and" | "size_or" | "capacity_for", [_, function, *_]:
                self.call_value(function, site, ())
                return SHAPE
            case "build_for_longest", [_, _, build, *_]:
                self.call_value(build, site, (SHAPE,))
                return NONE
        return None

    def _emulated_control_flow(self, site: CallSite) -> Value | None:
        """Evaluate a branch or a loop of the emulator. Tensor values decide whether its functions run."""
        place = self.place(site.node)
        with self.along(dataclasses.replace(self.path, decided=True)):
            match site.operation, site.args:
                case "both" | "either", [first, function]:
                    second = self.call_value(function, site, ())
                    return choose(first, second, place) if "value" in site.keywords else HOST
                case "when" | "when_writing", [_, function, *operands]:
                    return self.call_value(function, site, operands[0].parts() if operands else ())
                case "cond" | "where", [_, _, _, *_]:
                    return choose(*self._arm_results(site), place)
                case "for_each", [_, _, _]:
                    return self._for_each(site)
                case "while_loop", [test, body, initial]:
                    start = map_parts(initial, _as_carried)
                    carried = choose(start, self.call_value(body, site, start.parts()), place)
                    self.call_value(test, site, carried.parts())
                    return choose(carried, self.call_value(body, site, carried.parts()), place)
        return None

    def _for_each(self, site: CallSite) -> Value:
        """Run two iterations, and return the carried values. The lists at the positions in `grows` are unbounded."""
        items, body, carried = site.args
        outer, self.is_in_long_loop = self.is_in_long_loop, True
        for _ in range(2):
            stepped = self.call_value(body, site, (self.element(items), *carried.parts()))
            carried = choose(carried, stepped, self.place(site.node))
        self.is_in_long_loop = outer
        if carried.items is None or (grows := keyword_of(site.node, "grows")) is None:
            return carried
        positions = [node.value for node in ast.walk(grows) if isinstance(node, ast.Constant)]
        values = [marked(v, UNBOUNDED_LENGTH) if index in positions else v for index, v in enumerate(carried.items)]
        return carried.but(items=tuple(values))


def _as_carried(value: Value) -> Value:
    """Return `value` as a loop carries it: each number in a tensor, even one that no iteration changes."""
    return value.but(kind=value.kind | Kind.HOST, constants=None, fed=True) if value.is_number() else value


def _without_proxies(value: Value) -> Value:
    """Return `value` with a static Python value for each part that may have been a proxy of torch.fx."""
    kind = value.kind & ~(Kind.SHAPE | Kind.INPUT | Kind.HOST)
    return map_parts(value if kind == value.kind else value.but(kind=kind | Kind.STATIC), _without_proxies)
