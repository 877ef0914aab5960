"""Recognises a loop that does nothing but attend within each piece of a sequence, and concatenate the results."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import Kind
from rewriter.engine.code import Change, InsertBefore, Replace, call, expression, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.sizes.origins import integer, is_pure, operation_of, origin
from rewriter.transforms.traced_forms import if_chain


@dataclasses.dataclass
class Piecewise:
    splits: ast.Name
    """The pieces of the query, the key and the value, as in `zip(*splits)`."""
    call: ast.Call
    convention: contracts.Attention
    conditions: list[Any] = dataclasses.field(default_factory=list)
    """What must hold of the arguments, and the text does not show."""
    weights: list[ast.Name] = dataclasses.field(default_factory=list)
    """The attention weights that the loop appends to a list, unless they are known to be `None`."""

    @property
    def mask(self) -> ast.keyword | None:
        return next((keyword for keyword in self.call.keywords if keyword.arg == self.convention.mask), None)

    def with_mask(self, subject: Subject, name: str) -> list[Change]:
        """Return the changes by which the call takes the variable `name` for its mask."""
        changes: list[Change] = []
        for weights in self.weights:
            check = statements('assert {weights} is None, "no weights for each piece"', weights=weights)
            changes.append(InsertBefore(subject.statement_of(weights), if_chain([(subject.tracing, check)])))
        if self.mask is not None:
            return [Replace(self.mask.value, expression(name)), *changes]
        keywords = {keyword.arg or "": keyword.value for keyword in self.call.keywords} | {self.convention.mask: name}
        return [Replace(self.call, call(self.call.func, *self.call.args, **keywords)), *changes]


def piecewise_attention(subject: Subject, loop: ast.For | ast.ListComp) -> Piecewise | None:
    """Describe a loop over `zip(*splits)` that makes the same attention call for each piece. `None` for any other."""
    head = loop if isinstance(loop, ast.For) else loop.generators[0]
    match head.iter, head.target:
        case ast.Call(ast.Name("zip"), [ast.Starred(ast.Name() as splits)]), ast.Tuple([_, _, _] as pieces):
            calls = [node for node in ast.walk(loop) if isinstance(node, ast.Call) and _convention(subject, node)]
        case _:
            return None
    if len(calls) != 1 or (convention := _convention(subject, calls[0])) is None:
        return None
    found = Piecewise(splits, calls[0], convention)
    names, arguments = [ast.unparse(piece) for piece in pieces], found.call.args
    others = [found.call.func, *arguments[: convention.query], *(keyword.value for keyword in found.call.keywords)]
    if set(read_names(others)) & set(assigned_names([loop, head.target])) or not is_pure(subject, others[1:]):
        return None
    if [ast.unparse(argument) for argument in arguments[convention.query :]] != names:
        return None
    results = _of_loop(subject, loop, found) if isinstance(loop, ast.For) else _of_comprehension(loop, found)
    return found if results and _is_joined(subject, results, convention) and _has_no_options(subject, found) else None


def _convention(subject: Subject, node: ast.Call) -> contracts.Attention | None:
    """Return how the call takes its arguments, if it is one of an attention function."""
    if subject.facts.external(node.func) == contracts.ATTENTION[0]:
        return contracts.TORCH_ATTENTION
    sources = subject.traits.definitions(node.func) if isinstance(node.func, ast.Name) else []
    if not any(contracts.ATTENTION_TABLE in read_names([source]) for source in sources if source is not None):
        return None
    # A model's own default may leave the mask unused.
    convention, callees = contracts.TABLE_ATTENTION, callee_units(subject.program, subject.facts, node)
    own = [unit.source.node for _, unit in callees if unit.source.module is subject.unit.source.module]
    return convention if all(convention.mask in read_names(function.body) for function in own) else None


def _of_comprehension(loop: ast.ListComp, found: Piecewise) -> ast.expr | None:
    """Return the comprehension if it holds the output of the call for every piece."""
    is_first = isinstance(loop.elt, ast.Subscript) and loop.elt.value is found.call and integer(loop.elt.slice) == 0
    is_result = is_first if found.convention.gives_weights else loop.elt is found.call
    return loop if is_result and len(loop.generators) == 1 and not loop.generators[0].ifs else None


def _of_loop(subject: Subject, loop: ast.For, found: Piecewise) -> ast.expr | None:
    """Return the empty list to which the loop appends the outputs, and note any weights that it keeps in `found`."""
    first, *rest = loop.body
    if loop.orelse or subject.live_after(loop).intersection(assigned_names([loop.target])):
        return None
    if not isinstance(first, ast.Assign) or first.value is not found.call:
        return None
    names = assigned_names(first.targets)
    if len(names) != (2 if found.convention.gives_weights else 1) or names[0] in subject.live_after(loop):
        return None
    results = []
    for statement in rest:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as items, "append"), [ast.Name() as item])):
                if item.id == names[0]:
                    results.append(origin(subject, items))
                elif item.id not in names:
                    return None
                elif not subject.value(item).only(Kind.NONE):
                    found.weights.append(item)
            case _:
                return None
    is_last_read = bool(subject.live_after(loop).intersection(names[1:]))
    return results[0] if len(results) == 1 and ast.unparse(results[0]) == "[]" and not is_last_read else None


def _is_joined(subject: Subject, results: ast.expr, convention: contracts.Attention) -> bool:
    """Return whether the list is only concatenated along the sequence."""
    names = [name for name in subject.find(ast.Name) if isinstance(name.ctx, ast.Load)]
    holders = [results, *(name for name in names if results in subject.traits.definitions(name))]
    users = [subject.parent(holder) for holder in holders]
    reads = [user for user in users if not isinstance(user, ast.Assign | ast.Tuple | ast.Attribute)]
    appends = [user for user in users if isinstance(user, ast.Attribute)]
    operation, arguments = operation_of(subject, reads[0]) if len(reads) == 1 else ("", [])
    is_along = operation in contracts.JOINERS and len(arguments) == 2 and integer(arguments[1]) == convention.joined
    is_filled_once = len(appends) == 1 if isinstance(results, ast.List) else not appends
    return is_along and is_filled_once and len(users) <= 2 + len(appends)


def _has_no_options(subject: Subject, found: Piecewise) -> bool:
    """Return whether the call can be without a mask, dropout and causality. Note the conditions in `found`."""
    convention, given = found.convention, {keyword.arg: keyword.value for keyword in found.call.keywords}
    causal = given.get("is_causal")
    is_full = is_constant(causal, False) if causal is not None else not convention.gives_weights
    if not is_full or not given.keys() <= convention.keywords or (None in given and found.mask is None):
        return False
    for name, neutral, check in ((convention.mask, None, "{value} is None"), (convention.dropout, 0, "{value} == 0")):
        options = subject.value(given[name]).constants if name in given else frozenset([neutral])
        if options is not None and neutral not in options:
            return False
        # A live model shows only the value for its present mode.
        if options != {neutral} or (name in given and "training" in ast.unparse(given[name])):
            found.conditions.append(expression(check, value=given[name]))
    return True
