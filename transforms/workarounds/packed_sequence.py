from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.construction import can_set_up
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.operators import argument
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.analysis.values import Kind
from rewriter.engine.code import Change, Replace, call, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.spellings import variables_in

REASON = "The lengths of a packed sequence decide its shape."
NOTE = "A traced model runs the layer over the padding too."
_PACKED = """
lengths = (x > 0).sum(1).clamp(min=1)
packed = nn.utils.rnn.pack_padded_sequence(x[..., None], {}, batch_first=True, enforce_sorted=False)
{}
"""
_BOTH_WAYS = """output, (hidden, cell) = self.memory(packed)
output, _ = nn.utils.rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1.0, total_length=5)
return output, hidden, cell"""
_ON_REQUEST = """
steps, lengths = x.T[..., None], (x > 0).sum(1).clamp(min=1).tolist()
if self.packs:
    steps = nn.utils.rnn.pack_padded_sequence(steps, lengths, enforce_sorted=False)
steps, _ = self.memory(steps)
if self.packs:
    steps, _ = nn.utils.rnn.pad_packed_sequence(steps, total_length=4)
return steps
"""
_LONGEST = "return nn.utils.rnn.pad_packed_sequence(self.memory(packed, torch.ones(1, 3, 2))[0])[0].sum(0)"


class _Escapes(Exception):
    """A packed sequence reaches code that would notice a padded batch."""


@dataclasses.dataclass
class _Flow:
    holding: set[str]
    """The tests that are true wherever there is a packed sequence."""
    layers: dict[ast.AST, str] = dataclasses.field(default_factory=dict)
    """For each call that it reaches, the name of the layer."""
    seen: set[ast.AST] = dataclasses.field(default_factory=set)


@rule(
    Stage.GUARD,
    DEFAULT_TRACERS,
    needs_torch=(2, 12),
    fixes=[
        Example(_PACKED.format("lengths", _BOTH_WAYS), "self.memory = nn.LSTM(1, 2, 2, bidirectional=True)"),
        Example(
            _PACKED.format("lengths.tolist()", _LONGEST), "self.memory = nn.GRU(1, 2, bias=False)", target="export"
        ),
        Example(_PACKED.format("lengths.tolist()", _LONGEST), "self.memory = nn.GRU(1, 2)", target="compile"),
        Example(_PACKED.format("lengths", "return self.memory(packed)[1]"), "self.memory = nn.RNN(1, 2)"),
        Example(_ON_REQUEST, "self.memory, self.packs = nn.GRU(1, 2), True"),
    ],
    leaves=[Example("return self.memory(x)[0]", "self.memory = nn.GRU(4, 2)")],
    refuses=[
        Example(_PACKED.format("lengths", "return self.memory(packed)[0].data"), "self.memory = nn.RNN(1, 2)"),
        Example(_PACKED.format("lengths", _LONGEST), "self.memory = nn.GRU(1, 2)", target="jax"),
    ],
)
def packed_sequence(subject: Subject) -> Outcomes:
    """A recurrent layer that is given a packed sequence runs on the padded batch while tracing.

    Each direction starts at the sequence's own end, and the final states are taken at its length. The packed sequence
    must go from `pack_padded_sequence` through the module's layers to `pad_packed_sequence` within one function.
    For jax, that last call must give `total_length`.
    """
    for node in subject.find(ast.Call):
        if "jax" in subject.options.tracers and _pads_to_the_longest(subject, node):
            reason = "The longest length decides the shape of the padded batch."
            yield Refusal(node, reason, "Pass `total_length`.", ("jax",), is_final=True)
        if (name := subject.facts.external(node.func)) not in contracts.PACKERS:
            continue
        flow = _Flow(_holding(subject, node))
        try:
            if name != contracts.PACK_PADDED or not can_set_up(subject.program, subject.unit):
                raise _Escapes
            changes = [*_packing(subject, node), *_followed(subject, node, flow)]
        except _Escapes:
            yield Refusal(node, REASON, "Pack, run the layer and pad again in one method.")
            continue
        weights = [f"self.{name}_weights = {{rt}}.RecurrentWeights(self.{name})" for name in flow.layers.values()]
        yield Edit(node, REASON, changes, NOTE, [statements(line) for line in weights])


def _pads_to_the_longest(subject: Subject, node: ast.Call) -> bool:
    if subject.helper(node) != "pad_packed_sequence" or node not in subject.facts.calls:
        return False
    length = argument(subject.facts.calls[node], 3, "total_length")
    return length is None or subject.value(length).only(Kind.NONE)


def _packing(subject: Subject, node: ast.Call) -> list[Change]:
    """Return the changes to the call that packs. The helper takes the lengths as the tensor that they come from."""
    changes: list[Change] = [Replace(node.func, expression("{rt}.pack_padded_sequence"))]
    if (lengths := argument(subject.facts.calls[node], 1, "lengths")) is None:
        raise _Escapes
    tensor = lengths
    operation, operands = subject.traits.operation(tensor)
    while operation in ("tolist", "numpy", "cpu"):
        tensor = operands[0]
        operation, operands = subject.traits.operation(tensor)
    traced = call("torch.tensor", tensor) if subject.value(tensor).holds(Kind.HOST) else tensor
    code = expression("{traced} if {tracing} else {given}", traced=traced, tracing=subject.tracing, given=lengths)
    return changes if traced is lengths else [*changes, Replace(lengths, code)]


def _followed(subject: Subject, packed: Any, flow: _Flow) -> list[Change]:
    """Return the changes for all that `packed`, an expression or an assigned variable, reaches."""
    if packed in flow.seen:
        return []
    flow.seen.add(packed)
    if isinstance(packed, ast.Name) and isinstance(packed.ctx, ast.Store):
        return [change for use in _uses(subject, packed, flow.holding) for change in _followed(subject, use, flow)]
    match user := subject.parent(packed):
        case ast.Assign([ast.Name() as variable]):
            return _followed(subject, variable, flow)
        case ast.Call(function, [first, *_]) if first is packed:
            if subject.facts.external(function) == contracts.PAD_PACKED:
                return [Replace(function, expression("{rt}.pad_packed_sequence"))]
            kinds = torch_layers(subject.value(function))
            if kinds and kinds <= contracts.RECURRENT_LAYERS and isinstance(function, ast.Attribute):
                if ast.unparse(function.value) == "self":
                    flow.layers[user] = function.attr
                    change = Replace(function, call("{rt}.packed_recurrent", function.value, literal(function.attr)))
                    return [change, *_of_result(subject, user, flow)]
    raise _Escapes


def _of_result(subject: Subject, result: Any, flow: _Flow) -> list[Change]:
    """Return the changes for all that a layer's result reaches. The first of its two items is packed."""
    match user := subject.parent(result):
        case ast.Subscript(_, ast.Constant(0)):
            return _followed(subject, user, flow)
        case ast.Subscript(_, ast.Constant(1)):
            return []
        case ast.Assign([ast.Tuple([ast.Name() as output, _])]):
            return _followed(subject, output, flow)
        case ast.Assign([ast.Name() as both]):
            return [change for use in _uses(subject, both, flow.holding) for change in _of_result(subject, use, flow)]
    raise _Escapes


def _uses(subject: Subject, variable: ast.Name, holding: set[str]) -> list[ast.Name]:
    """Return the reads of the variable that this assignment reaches, where the tests in `holding` are true."""
    statement: Any = subject.statement_of(variable)
    found: list[ast.Name] = []
    while True:
        block = subject.draft.block_of(statement)
        if _reads_until_assigned(subject, variable.id, block[block.index(statement) + 1 :], holding, found):
            return found
        if variable.id not in subject.live_after(block[-1]):
            return found
        if not isinstance(statement := subject.parent(statement), (ast.If, ast.With)):
            raise _Escapes


def _reads_until_assigned(
    subject: Subject, name: str, block: Sequence[ast.stmt], holding: set[str], found: list[ast.Name]
) -> bool:
    """Add the reads to `found`. Return whether the block is certain to give the variable another value."""
    for statement in block:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in holding:
            if _reads_until_assigned(subject, name, statement.body, holding, found):
                return True
            continue
        names = [node for node in variables_in([statement]) if node.id == name]
        found += [node for node in names if isinstance(node.ctx, ast.Load) and node in subject.facts.excluded]
        if any(not isinstance(node.ctx, ast.Load) for node in names):
            if isinstance(statement, ast.Assign):
                return True
            raise _Escapes
    return False


def _holding(subject: Subject, node: ast.AST) -> set[str]:
    """Return the tests around the node that say the same later in the function, as no one assigns what they read."""
    branches = [outer for outer in subject.ancestors(node) if isinstance(outer, ast.If)]
    later = [part for part in subject.find(ast.Assign, ast.AugAssign) if part.lineno >= node.lineno]  # type: ignore[attr-defined]
    tests = [branch.test for branch in branches if any(node in ast.walk(inner) for inner in branch.body)]
    changed = {*assigned_names(later), *(store.name for store in subject.facts.stores.values())}
    return {
        ast.unparse(test)
        for test in tests
        if not any(isinstance(n, ast.Call) or (name_of(n) or attribute_of(n)) in changed for n in ast.walk(test))
    }
