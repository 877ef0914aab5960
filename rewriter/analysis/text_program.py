"""A program read from text, in which code that cannot be edited is analysed once and shared between programs.

Hundreds of models call the same mask and RoPE functions. What such a function returns is worked out for each kind of
call, and not for each model. That is faster, and keeps what one caller passes from showing up in another's results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from rewriter.analysis import libraries
from rewriter.analysis.facts import CallSite
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Function, Instance, Layer, Nested
from rewriter.analysis.signatures import bind_arguments, parameters_of
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, UNKNOWN, UNSURE, Kind, Mark, Value, map_parts
from rewriter.sources.module import SourceFunction, SourceModule

MAX_SUMMARIES = 4096
_SUMMARIES: dict[Any, TextProgram] = {}


class TextProgram(Program):
    """A program that shares summaries. `resolver_for` makes the resolver for the file of a summarised function."""

    def __init__(
        self, resolver: Any, editable: Callable[[SourceFunction], bool], resolver_for: Callable[[SourceModule], Any]
    ) -> None:
        super().__init__(resolver, editable=editable)
        self.borrowed: dict[TextProgram, None] = {}
        """The summaries of the functions that this program calls."""
        self.entry: Unit | None = None
        self._resolver_for = resolver_for
        self._borrowed_units: dict[SourceFunction, Unit] = {}

    def with_summaries(self) -> Iterator[TextProgram]:
        """Yield this program, and all the summaries that it reaches."""
        found, pending = {self: None}, [self]
        while pending:
            yield (program := pending.pop())
            pending += [other for other in program.borrowed if other not in found]
            found |= program.borrowed

    def unit_of(self, source: SourceFunction) -> Unit | None:
        return self.units.get(source) or self._borrowed_units.get(source)

    def add_root(self, function: Function, takes_inputs: bool) -> None:
        super().add_root(self._without_idle_decorators(function), takes_inputs)

    def call(self, caller: Unit, function: Function, site: CallSite | None, excluded: frozenset[str]) -> Value:
        function = self._without_idle_decorators(function)
        source = function.layers[-1].source if len(function.layers) == 1 else None
        if source is None or site is None or function.receiver is not None or self.editable(source):
            return super().call(caller, function, site, excluded)
        arguments = bind_arguments(source.node.args, site, None)
        if not all(value.kind for value in arguments.values()):
            return Value()
        if any(self._is_own_function(target) for value in arguments.values() for target in value.references):
            return super().call(caller, function, site, excluded)
        summary = self._summary(source, {name: _coarse(value) for name, value in arguments.items()}, excluded)
        if summary.entry is None:  # A recursive call.
            return UNKNOWN
        is_fed = any(value.is_fed() for value in site.inputs)
        names = frozenset() if summary.entry.facts is None else summary.entry.facts.result.storage
        shared = frozenset().union(*(arguments[name].storage for name in names if name in arguments))
        return _without_proxies(summary.entry.result, is_fed).but(storage=shared)

    def _enter(self, layer: Layer, function: Function, arguments: dict[str, Value], excluded: frozenset[str]) -> Unit:
        # An item of a tuple whose length is not known may be any of its items. `tuple[int, int]` says which it is.
        for parameter in parameters_of(layer.source.node.args):
            value = arguments.get(parameter.arg, UNKNOWN)
            if value.may_be(Kind.CONTAINER) and value.holds(ARRAYS) and value.holds(NUMBERS):
                declared = libraries.declared(parameter.annotation)
                if declared.element is not None and declared.element.only(NUMBERS):
                    arguments = arguments | {parameter.arg: declared}
        return super()._enter(layer, function, arguments, excluded)

    def _is_own_function(self, target: Any) -> bool:
        return isinstance(target, Function) and any(self.editable(layer.source) for layer in target.layers)

    def _without_idle_decorators(self, function: Function) -> Function:
        """Drop the decorators from other files that write nothing on the instance. No class needs them analysed."""
        if len(function.layers) < 2:
            return function
        kept = [layer for layer in function.layers[:-1] if self.editable(layer.source) or self._writes(layer.source)]
        return dataclasses.replace(function, layers=(*kept, function.layers[-1]))

    def _writes(self, decorator: SourceFunction) -> bool:
        summary = self._summary(decorator, bind_arguments(decorator.node.args, None, None), frozenset())
        return any(summary.stored.get(Instance(decorator, is_module=True), ()))

    def _summary(self, source: SourceFunction, arguments: dict[str, Value], excluded: frozenset[str]) -> TextProgram:
        """Return the program of one function for one kind of call, analysing it on first use."""
        key = (source, tuple(arguments.items()), excluded)
        if (summary := _SUMMARIES.get(key)) is None:
            if len(_SUMMARIES) >= MAX_SUMMARIES:
                _SUMMARIES.clear()
            resolver, layer = self._resolver_for(source.module), Layer(source)
            summary = _SUMMARIES[key] = TextProgram(resolver, lambda other: other is source, self._resolver_for)
            try:
                entry = summary._enter(layer, Function((layer,)), arguments, excluded)
                summary.settle()
            except BaseException:
                _SUMMARIES.pop(key, None)
                raise
            summary.entry = entry
        if summary not in self.borrowed and summary is not self:
            self.borrowed[summary] = None
            self._borrowed_units = summary._borrowed_units | summary.units | self._borrowed_units
        return summary


def _coarse(value: Value) -> Value:
    """Return what a summary is told of an argument. The less, the more calls share one analysis."""
    if not value.kind:
        return value
    kept = frozenset(target for target in value.references if _is_shared(target))
    kind = value.kind & ~(Kind.UNBOUND | Kind.RAGGED | Kind.SHAPE)
    if value.may_be(ARRAYS):
        kind |= Kind.TENSOR
    elif value.may_be(Kind.SHAPE):
        kind |= Kind.STATIC
    kind = kind & ~Kind.STATIC | Kind.UNKNOWN if kept != value.references or not kind else kind
    kind = kind & ~UNSURE if Kind.TENSOR in kind else kind
    coarse = Value(kind, kept, None, value.items, value.element, bool(kind & (DATA | UNSURE)))
    return map_parts(coarse.but(marks=value.marks & Mark.MASK), _coarse)


def _is_shared(target: Any) -> bool:
    if isinstance(target, Function):
        return target.receiver is None
    return not isinstance(target, (Instance, Nested)) and not hasattr(target, "node")


def _without_proxies(value: Value, is_fed: bool) -> Value:
    """Return `value` as code that is not rewritten gives it: real tensors and a real `None`, never proxies."""
    kind = value.kind & ~Kind.RAGGED | Kind.TENSOR if value.may_be(Kind.RAGGED) else value.kind
    plain = value.but(kind=kind, optional=frozenset(), fed=value.fed and is_fed, marks=value.marks & Mark.MASK)
    return map_parts(plain, lambda part: _without_proxies(part, is_fed))
