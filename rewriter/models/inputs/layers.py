"""The input of a module with one argument, guessed from its first layer."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from rewriter.models.inputs.traits import Part, Traits


def first_layer_parts(traits: Traits) -> Iterator[Part]:
    names = traits.required or list(traits.parameters)[:1]
    if len(names) != 1:
        return
    name = names[0]
    layer = next((m for m in traits.model.modules() if list(m.parameters(recurse=False))), None)
    if isinstance(layer, nn.Embedding):
        yield lambda draw: {name: draw.integers(0, layer.num_embeddings, draw.batch, draw.length)}
    elif isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        axes = len(layer.kernel_size)
        yield lambda draw: {name: draw.normal(draw.batch, layer.in_channels, *[min(draw.length, 32) + 20] * axes)}
    elif width := _width(layer):
        yield lambda draw: {name: draw.normal(draw.batch, draw.length, width)}
        yield lambda draw: {name: draw.normal(draw.batch, width)}
    if traits.config is not None:  # a part of a larger model, whose first layer need not be the first to run
        for size in dict.fromkeys([*traits.settings("hidden_size"), *input_widths(traits)[:3]]):
            yield lambda draw, n=size: {name: draw.normal(draw.batch, draw.length, n)}  # type: ignore[misc]
            yield lambda draw, n=size: {name: draw.normal(draw.batch, n, draw.length)}  # type: ignore[misc]


def input_widths(traits: Traits) -> list[int]:
    layers = (m for m in traits.model.modules() if isinstance(m, (nn.Linear, nn.Conv1d)))
    return [m.in_features if isinstance(m, nn.Linear) else m.in_channels for m in layers]


def _width(layer: nn.Module | None) -> int | None:
    if isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
        return layer.normalized_shape[-1]
    sizes = (getattr(layer, name, None) for name in ("in_features", "input_size", "embed_dim", "num_features"))
    return next((size for size in sizes if isinstance(size, int)), None)
