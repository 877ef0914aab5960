"""Evaluates calls for an empty selection: into functions whose source is read, and by contract for the rest."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import passes_proxies
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.libraries import is_given_inplace, is_in_place
from rewriter.analysis.references import Nested
from rewriter.analysis.signatures import argument_nodes
from rewriter.analysis.values import DATA, UNSURE, Kind
from rewriter.transforms.experts.expressions import Expressions
from rewriter.transforms.experts.known import EMPTY, FALSE, SPECIAL, STATISTIC, ZERO, ZEROS, Known, MayMatter
from rewriter.transforms.sizes.obstacles import layers_in
from rewriter.transforms.sizes.origins import integer, is_only_joined

MAX_CALL_DEPTH = 6


class Calls(Expressions):
    def run_callee(self, facts: Facts, arguments: dict[str, Known]) -> list[Known]:
        raise NotImplementedError

    def _call(self, site: CallSite) -> Known:
        node, callee = site.node, self.facts.value(site.node.func)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if any(isinstance(target, Nested) for target in callee.references) or site.open_ended:
            raise MayMatter(node)
        layers = layers_in(callee) - {"Sequential"}
        results = self._callee_results(node)
        if results or layers or self._is_unread_layer(site):
            self.value(node.func)
            if layers or not results:
                found = [self.value(argument) for argument in arguments]
                allowed = contracts.ROW_WISE_LAYERS if found == [EMPTY] else contracts.FLOATING_LAYERS
                is_other = EMPTY not in found[:1] and (not layers or set(found) & set(SPECIAL))
                if is_other or not layers <= allowed:
                    raise MayMatter(node)
                self.calls_unread |= not layers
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
        return not site.name and not is_method and passes_proxies(site, self.facts)

    def _callee_results(self, node: ast.Call) -> list[Known]:
        """Return the results of each function that the call may run, and whose source is read."""
        results = []
        for function, unit in callee_units(self.subject.program, self.facts, node):
            if unit.source is not function.layers[-1].source:
                continue
            if unit.facts is None or self.depth == MAX_CALL_DEPTH:
                raise MayMatter(node)
            passed = argument_nodes(unit.source.node.args, node, function.receiver is not None)
            if len(passed) != len(node.args) + len(node.keywords):
                raise MayMatter(node)
            arguments = {name: self.value(argument) for name, argument in passed.items()}
            try:
                results += self.run_callee(unit.facts, arguments)
            except MayMatter:
                raise MayMatter(node) from None
        return results

    def _operation(self, site: CallSite, arguments: list[ast.expr]) -> Known:
        """Evaluate a torch function, a built-in, or a method whose receiver is the first of `arguments`."""
        node, operation = site.node, site.operation.rstrip("_")
        first, *others = found = [self.value(argument) for argument in arguments]
        if self._writes_nothing(site, arguments, found):
            return first
        if operation == "append" and others == [EMPTY] and not self.depth and not self.calls_unread:
            if is_only_joined(self.subject, arguments[0]):
                return Known()
        is_container = site.receiver is not None and not site.name and not site.receiver.may_be(DATA | UNSURE)
        writes = is_in_place(site.operation) or is_given_inplace(site) or is_container
        if (writes and first is not EMPTY) or operation in contracts.SAMPLERS:
            raise MayMatter(node)
        if operation == "to" or (operation in contracts.CASTS - {"view_as", "reshape_as"} and EMPTY not in others[:1]):
            if first is FALSE and operation != "expand_as" and self.subject.traits.category(node) != "bool":
                return ZEROS
            return first if first in SPECIAL else Known(is_item=first.is_item)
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
        if operation in ("item", "int", "sym_int") and first is ZERO:
            return ZERO
        if operation in contracts.CHEAP_AND_SAFE | contracts.SHAPE_FUNCTIONS | contracts.HARMLESS:
            return self._elementwise(node, arguments)
        raise MayMatter(node)

    def _writes_nothing(self, site: CallSite, arguments: list[ast.expr], found: list[Known]) -> bool:
        """Return whether it is a call such as `index_add_` with an empty index, and a source that fits that."""
        operation = site.operation.rstrip("_")
        place = contracts.INDEXED_WRITES.get(operation, len(arguments))
        if place >= len(arguments) - len(site.node.keywords) or found[place] not in (EMPTY, FALSE):
            return False
        takes_any_source = operation in ("scatter", "scatter_add", "scatter_reduce", "masked_scatter")
        return takes_any_source or all(map(self._fits, arguments[place:], found[place:]))

    def _of_mask(self, site: CallSite, operation: str, mask: Known, arguments: list[ast.expr]) -> Known:
        """Evaluate an operation on a mask that selects nothing."""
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
        """Evaluate an operation on a tensor with no elements."""
        if operation in ("numel", "nelement"):
            return ZERO
        if operation in contracts.STATIC_MEMBERS or (operation == "size" and others and integer(arguments[1])):
            return Known()
        if operation in contracts.DEFINED_WHEN_EMPTY | contracts.LOSSES:
            return STATISTIC
        infers_size = any(integer(size) == -1 for argument in arguments[1:] for size in ast.walk(argument))
        is_ambiguous = operation in ("view", "reshape") and infers_size and set(others) & set(SPECIAL)
        splits_rows = operation in ("chunk", "split", "unbind") and integer(arguments[-1]) != -1
        is_column = operation == "unbind" and integer(arguments[-1]) == 1
        if operation not in contracts.KEEP_EMPTY or is_ambiguous or (splits_rows and not is_column):
            raise MayMatter(node)
        return EMPTY
