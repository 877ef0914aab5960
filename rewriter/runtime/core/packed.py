"""Packed sequences for torch's recurrent layers. A tracer gets the padded batch and its lengths in their place."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

from rewriter.runtime.core.checks import assert_true
from rewriter.runtime.core.lengths import is_dynamic
from rewriter.runtime.core.recurrent import recurrent, recurrent_settings
from rewriter.runtime.core.tracers import is_tracing, under_jax
from rewriter.runtime.core.untraceable import Untraceable


class PaddedBatch(NamedTuple):
    """Replaces a `PackedSequence` while tracing. `data` has the time first, and zeros after each sequence."""

    data: torch.Tensor
    lengths: torch.Tensor


def pack_padded_sequence(input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    """Call torch's `pack_padded_sequence`. While tracing, return a padded batch for `packed_recurrent` instead."""
    if not is_tracing():
        return rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted)
    data = input.transpose(0, 1) if batch_first else input
    counts = lengths if isinstance(lengths, torch.Tensor) else torch.tensor(lengths)
    counts = counts.to(data.device, torch.long)
    assert_true(((counts > 0) & (counts <= data.shape[0])).all(), "a length is not between 1 and that of the batch")
    if enforce_sorted:
        following = counts[torch.arange(1, counts.shape[0] + 1, device=counts.device).clamp(max=counts.shape[0] - 1)]
        assert_true((counts >= following).all(), "the lengths are not sorted in decreasing order")
    return PaddedBatch(_masked(data, counts, 0.0), counts)


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    """Call torch's `pad_packed_sequence`. While tracing, do the same for the padded batch from `packed_recurrent`."""
    if not isinstance(sequence, PaddedBatch):
        return rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    data, counts = sequence
    if total_length is None:
        total_length = counts.max().item()
        torch._check(total_length >= 1)
    else:
        assert_true((counts <= total_length).all(), "`total_length` is less than the longest length")
    steps = torch.arange(total_length, device=data.device).clamp(max=data.shape[0] - 1)
    data = _masked(data.index_select(0, steps), counts, padding_value)
    return data.transpose(0, 1) if batch_first else data, counts if under_jax() else counts.cpu()


def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> torch.Tensor:
    """Compute torch's `pad_sequence` without comparing lengths that depend on data."""
    longest, padded = 0, []
    for sequence in sequences:
        longest = torch.sym_max(longest, sequence.shape[0])
    for sequence in sequences:
        places = torch.arange(sequence.shape[0], device=sequence.device)
        places = places + (longest - sequence.shape[0] if padding_side == "left" else 0)
        padded.append(sequence.new_full((longest, *sequence.shape[1:]), padding_value).index_copy(0, places, sequence))
    return torch.stack(padded, 0 if batch_first else 1)


def packed_recurrent(owner: Any, name: str) -> Any:
    """Return the recurrent layer `owner.name`, or while tracing a function that does the same on a padded batch."""
    if not is_tracing():
        return getattr(owner, name)
    settings = recurrent_settings(owner, name, owner.training)
    if not settings:
        raise Untraceable("a recurrent layer with hooks or parametrizations cannot be traced on a packed sequence")
    mode, names, (_, layers, dropout, training, bidirectional, _), widths = settings
    directions = 2 if bidirectional else 1
    share = len(names) // (layers * directions)

    def run(input: Any, hx: Any = None) -> Any:
        if not isinstance(input, PaddedBatch):
            return recurrent(owner, name)(input, hx)
        if training and dropout and layers > 1:
            raise Untraceable("dropout between recurrent layers would draw other numbers for a padded batch")
        (data, counts), parameters = input, getattr(owner, f"{name}_weights").parameters
        zeros = [data.new_zeros(layers * directions, data.shape[1], width) for width in widths]
        starts, ends = zeros if hx is None else hx if mode == "lstm" else [hx], []
        for layer in range(layers):
            outputs = []
            for row in range(layer * directions, (layer + 1) * directions):
                weights = {key.partition("_l")[0]: parameters[key] for key in names[row * share : (row + 1) * share]}
                is_reversed, start = row % directions == 1, [state[row : row + 1] for state in starts]
                output, end = _run_layer(
                    mode, _reversed(data, counts) if is_reversed else data, counts, start, weights
                )
                outputs.append(_reversed(output, counts) if is_reversed else output)
                ends.append(end)
            data = _masked(torch.cat(outputs, -1), counts, 0.0)
        states = [torch.cat(rows) for rows in zip(*ends, strict=True)]
        return PaddedBatch(data, counts), tuple(states) if mode == "lstm" else states[0]

    return run


def _run_layer(mode: str, data: torch.Tensor, counts: torch.Tensor, start: list[Any], weights: dict[str, Any]) -> Any:
    """Run one direction of one layer. Return its outputs, and its states after the last step of each sequence."""
    if is_dynamic(data.shape[0]):
        return _step_by_step(mode, data, counts, start if mode == "lstm" else start[:1], weights)
    options = ("bias_ih" in weights, 1, 0.0, False, False, False)
    output = getattr(torch, mode)(data, start if mode == "lstm" else start[0], list(weights.values()), *options)[0]
    last = output.gather(0, (counts - 1)[None, :, None].expand(1, -1, output.shape[2]))
    return output, [last, _last_cell_state(data, output, counts, start, weights)] if mode == "lstm" else [last]


def _step_by_step(
    mode: str, data: torch.Tensor, counts: torch.Tensor, start: list[Any], weights: dict[str, Any]
) -> Any:
    """Run one direction in a `torch.while_loop`: torch's recurrent operations specialize the exported length."""
    inputs = F.linear(data, weights["weight_ih"], weights.get("bias_ih"))

    def step(time: torch.Tensor, outputs: torch.Tensor, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        following = _step_cell(mode, inputs.index_select(0, time[None])[0], states, weights)
        kept = [torch.where((time < counts)[:, None], new, old) for new, old in zip(following, states)]  # noqa: B905
        return time + 1, outputs.index_copy(0, time[None], kept[0][None]), *kept

    longest, outputs = counts.max(), data.new_zeros(*data.shape[:2], start[0].shape[2])
    carried = (torch.zeros_like(longest), outputs, *[state[0].clone() for state in start])
    _, outputs, *ends = torch.while_loop(lambda time, *_: time < longest, step, carried)
    return outputs, [end[None] for end in ends]


def _step_cell(mode: str, input: torch.Tensor, states: tuple[torch.Tensor, ...], weights: dict[str, Any]) -> list[Any]:
    """Compute one step, from an input that has been through its linear layer."""
    hidden = F.linear(states[0], weights["weight_hh"], weights.get("bias_hh"))
    if mode == "gru":
        (reset, update, new), (old_reset, old_update, old_new) = input.chunk(3, 1), hidden.chunk(3, 1)
        candidate = (new + (reset + old_reset).sigmoid() * old_new).tanh()
        return [candidate + (update + old_update).sigmoid() * (states[0] - candidate)]
    if mode != "lstm":
        return [(input + hidden).relu() if mode == "rnn_relu" else (input + hidden).tanh()]
    input_gate, forget_gate, candidate, output_gate = (input + hidden).chunk(4, 1)
    cell = forget_gate.sigmoid() * states[1] + input_gate.sigmoid() * candidate.tanh()
    output = output_gate.sigmoid() * cell.tanh()
    return [F.linear(output, weights["weight_hr"]) if "weight_hr" in weights else output, cell]


def _last_cell_state(
    data: torch.Tensor, output: torch.Tensor, counts: torch.Tensor, start: list[Any], weights: dict[str, Any]
) -> torch.Tensor:
    """Recompute an LSTM's last cell states from its outputs: torch gives only those after the padding."""
    before = torch.cat([start[0], output])[:-1]
    gates = F.linear(data, weights["weight_ih"], weights.get("bias_ih"))
    gates = gates + F.linear(before, weights["weight_hh"], weights.get("bias_hh"))
    input_gate, forget_gate, candidate, _ = gates.unflatten(-1, (4, -1)).unbind(-2)
    added = torch.cat([start[1], _masked(input_gate.sigmoid() * candidate.tanh(), counts, 0.0)])
    decays = torch.cat([_masked(F.logsigmoid(forget_gate), counts, 0.0), torch.zeros_like(start[1])])
    return (added * decays.flip(0).cumsum(0).flip(0).exp()).sum(0, keepdim=True)


def _masked(data: torch.Tensor, counts: torch.Tensor, fill: float) -> torch.Tensor:
    inside = torch.arange(data.shape[0], device=data.device)[:, None] < counts
    return torch.where(inside[..., None], data, fill)


def _reversed(data: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Reverse each sequence within its own length."""
    steps = torch.arange(data.shape[0], device=data.device)[:, None]
    sources = torch.where(steps < counts, counts - 1 - steps, steps)
    return data.gather(0, sources[..., None].expand(-1, -1, data.shape[2]))
