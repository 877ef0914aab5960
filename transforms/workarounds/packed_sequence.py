from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.construction import can_set_up
from rewriter.analysis.staging import torch_layers
from rewriter.analysis.values import Kind
from rewriter.engine.code import Change, Replace, call, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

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
_LONGEST = "return nn.utils.rnn.pad_packed_sequence(self.memory(packed, torch.ones(1, 3, 2))[0])[0].sum(0)"


class _Escapes(Exception):
    """A packed sequence reaches code that would notice a padded batch."""


@rule(
    Stage.GUARD,
    contracts.DEFAULT_TRACERS,
    fixes=[
        Example(_PACKED.format("lengths", _BOTH_WAYS), "self.memory = nn.LSTM(1, 2, 2, bidirectional=True)"),
        Example(_PACKED.format("lengths.tolist()", _LONGEST), "self.memory = nn.GRU(1, 2, bias=False)"),
        Example(_PACKED.format("lengths", "return self.memory(packed)[1]"), "self.memory = nn.RNN(1, 2)"),
    ],
    leaves=[Example("return self.memory(x)[0]", "self.memory = nn.GRU(4, 2)")],
    refuses=[Example(_PACKED.format("lengths", "return self.memory(packed)[0].data"), "self.memory = nn.RNN(1, 2)")],
)
def packed_sequence(subject: Subject) -> Outcomes:
    """A recurrent layer that is given a packed sequence runs on the padded batch while tracing.

    Each direction starts at the sequence's own end, and the final states are taken at its length. The packed sequence
    must go from `pack_padded_sequence` through the module's layers to `pad_packed_sequence` within one function.
    """
    for node in subject.find(ast.Call):
        if (name := subject.facts.external(node.func)) not in contracts.PACKERS:
            continue
        layers: dict[ast.AST, str] = {}
        try:
            if name != contracts.PACK_PADDED or not can_set_up(subject.program, subject.unit):
                raise _Escapes
            changes = [*_packing(subject, node), *_followed(subject, node, layers, set())]
        except _Escapes:
            yield Refusal(node, REASON, "Pack, run the layer and pad again in one method.")
            continue
        weights = "self.{name}_weights = {{rt}}.RecurrentWeights(self.{name})"
        yield Edit(node, REASON, changes, NOTE, [statements(weights.format(name=name)) for name in layers.values()])


def _packing(subject: Subject, node: ast.Call) -> list[Change]:
    """The helper takes the lengths as the tensor that they are read from."""
    changes: list[Change] = [Replace(node.func, expression("{rt}.pack_padded_sequence"))]
    lengths = [*node.args[1:2], *(keyword.value for keyword in node.keywords if keyword.arg == "lengths")]
    if len(lengths) != 1:
        raise _Escapes
    tensor = lengths[0]
    while (read := subject.traits.operation(tensor))[0] in ("tolist", "numpy", "cpu"):
        tensor = read[1][0]
    if subject.value(tensor).holds(Kind.HOST):
        raise _Escapes
    code = expression("{tensor} if {tracing} else {given}", tensor=tensor, tracing=subject.tracing, given=lengths[0])
    return changes if tensor is lengths[0] else [*changes, Replace(lengths[0], code)]


def _followed(subject: Subject, packed: Any, layers: dict[ast.AST, str], seen: set[ast.AST]) -> list[Change]:
    """Return the changes for all that `packed`, an expression or an assigned variable, reaches."""
    if packed in seen:
        return []
    seen.add(packed)
    if isinstance(packed, ast.Name) and isinstance(packed.ctx, ast.Store):
        return [change for use in _uses(subject, packed) for change in _followed(subject, use, layers, seen)]
    match user := subject.parent(packed):
        case ast.Assign([ast.Name() as variable]):
            return _followed(subject, variable, layers, seen)
        case ast.Call(function, [first, *_]) if first is packed:
            if subject.facts.external(function) == contracts.PAD_PACKED:
                return [Replace(function, expression("{rt}.pad_packed_sequence"))]
            kinds = torch_layers(subject.value(function))
            if kinds and kinds <= contracts.RECURRENT_LAYERS and isinstance(function, ast.Attribute):
                if ast.unparse(function.value) == "self":
                    layers[user] = function.attr
                    change = Replace(function, call("{rt}.packed_recurrent", function.value, literal(function.attr)))
                    return [change, *_of_result(subject, user, layers, seen)]
    raise _Escapes


def _of_result(subject: Subject, result: Any, layers: dict[ast.AST, str], seen: set[ast.AST]) -> list[Change]:
    """The first of a layer's two results is packed."""
    match user := subject.parent(result):
        case ast.Subscript(_, ast.Constant(0)):
            return _followed(subject, user, layers, seen)
        case ast.Subscript(_, ast.Constant(1)):
            return []
        case ast.Assign([ast.Tuple([ast.Name() as output, _])]):
            return _followed(subject, output, layers, seen)
        case ast.Assign([ast.Name() as both]):
            return [change for use in _uses(subject, both) for change in _of_result(subject, use, layers, seen)]
    raise _Escapes


def _uses(subject: Subject, variable: ast.Name) -> list[ast.Name]:
    """Return the reads of the variable that this assignment reaches. No other may reach them."""
    statement = subject.statement_of(variable)
    block, found = subject.draft.block_of(statement), []
    for later in block[block.index(statement) + 1 :]:
        names = [node for node in ast.walk(later) if isinstance(node, ast.Name) and node.id == variable.id]
        found += [name for name in names if isinstance(name.ctx, ast.Load) and name in subject.facts.excluded]
        if any(not isinstance(name.ctx, ast.Load) for name in names):
            if isinstance(later, ast.Assign):
                return found
            raise _Escapes
    if variable.id in subject.live_after(block[-1]):
        raise _Escapes
    return found
