"""torch's recurrent layers under torch.compile, which refuses the modules and traces the operations that they call."""

from __future__ import annotations

from typing import Any

import torch

_RECURRENT_FORWARDS = (torch.nn.RNN.forward, torch.nn.GRU.forward, torch.nn.LSTM.forward)


class RecurrentWeights:
    """Holds a recurrent layer's parameters where dynamo can read them, and follows copies and conversions."""

    def __init__(self, layer: Any) -> None:
        self.parameters = getattr(layer, "_parameters", None)


@torch.compiler.assume_constant_result
def recurrent_settings(owner: Any, name: str, training: bool) -> tuple[Any, ...]:
    """Return a plain layer's settings, else `()`. `training` makes dynamo ask again when the mode changes."""
    layer, weights = getattr(owner, name), getattr(owner, f"{name}_weights", None)
    if type(layer).forward not in _RECURRENT_FORWARDS or "forward" in vars(layer) or weights is None:
        return ()
    names = tuple(layer._flat_weights_names)
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    if is_hooked or weights.parameters is not layer._parameters or not set(names) <= layer._parameters.keys():
        return ()
    options = (layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional, layer.batch_first)
    return layer.mode.lower(), names, options, (layer.proj_size or layer.hidden_size, layer.hidden_size)


def recurrent(owner: Any, name: str) -> Any:
    """Return the recurrent layer `owner.name`, or under torch.compile a function that computes the same."""
    settings = recurrent_settings(owner, name, owner.training) if torch.compiler.is_dynamo_compiling() else ()
    if not settings:
        return getattr(owner, name)
    mode, names, options, widths = settings
    _, layers, _, _, bidirectional, batch_first = options
    batch_axis = 0 if batch_first else 1

    def run(input: Any, hx: Any = None) -> Any:
        if not isinstance(input, torch.Tensor):
            return getattr(owner, name)(input, hx)
        is_batched = input.dim() == 3
        input = input if is_batched else input.unsqueeze(batch_axis)
        if hx is None:
            rows = layers * (2 if bidirectional else 1)
            states = [input.new_zeros(rows, input.shape[batch_axis], width) for width in widths]
        else:
            states = [state if is_batched else state.unsqueeze(1) for state in (hx if mode == "lstm" else (hx,))]
        parameters = getattr(owner, f"{name}_weights").parameters
        weights = [parameters[weight] for weight in names]
        output, *states = getattr(torch, mode)(input, states if mode == "lstm" else states[0], weights, *options)
        if not is_batched:
            output, states = output.squeeze(batch_axis), [state.squeeze(1) for state in states]
        return output, tuple(states) if mode == "lstm" else states[0]

    return run
