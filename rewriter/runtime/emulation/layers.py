"""Matrix products and neural-network layers on ragged tensors. The zeros in the pads add nothing to a sum."""

from __future__ import annotations

import math
from typing import Any

import torch

from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, require
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import (
    Padded,
    SliceLength,
    broadcast_data,
    broadcast_labels,
    counts_of,
    padded,
    ragged_axes,
    unified,
    with_pads,
)
from rewriter.runtime.emulation.structure import is_unbacked_dim


def _matmul(operation: Operation) -> Any:
    if len(operation.args) != 2 or not holds_proxy(operation.args, Padded):
        return DECLINED
    left, right = operation.args
    rows, columns = ["row"] if left.dim() > 1 else [], ["column"] if right.dim() > 1 else []
    batches = [broadcast_labels(max(side.dim() - 2, 0)) for side in (left, right)]
    labels = [[*batches[0], *rows, "inner"], [*batches[1], "inner", *columns]]
    batch = batches[0] if len(batches[0]) > len(batches[1]) else batches[1]
    datas, found = unified([left, right], labels)
    return padded(operation.run(*datas), [found.get(label) for label in [*batch, *rows, *columns]])


def _einsum_labels(term: str, spare: int) -> list[Any]:
    before, dots, after = term.partition("...")
    return [*before, *(broadcast_labels(spare) if dots else []), *after]


def _einsum(operation: Operation) -> Any:
    equation, values = operation.args[0], operation.sizes(1)
    if not isinstance(equation, str) or "->" not in equation or not holds_proxy(values, Padded):
        return DECLINED
    inputs, output = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    spares = [value.dim() - len(term.replace("...", "")) for term, value in zip(terms, values, strict=True)]
    labels = [_einsum_labels(term, spare) for term, spare in zip(terms, spares, strict=True)]
    if any([len(set(names)) != len(names) for names in labels]):
        return DECLINED
    datas, found = unified(values, labels)
    return padded(torch.einsum(equation, *datas), [found.get(label) for label in _einsum_labels(output, max(spares))])


def _linear(operation: Operation) -> Any:
    source, weight, bias = operation.args[0], operation.argument(1, "weight"), operation.argument(2, "bias")
    if not holds_proxy((source, weight), Padded) or weight.dim() != 2:
        return DECLINED
    batch = broadcast_labels(source.dim() - 1)
    values, labels = [source, weight], [[*batch, "inner"], ["column", "inner"]]
    datas, found = unified(values + ([] if bias is None else [bias]), labels + ([] if bias is None else [["column"]]))
    return padded(operation.function(*datas), [found.get(label) for label in [*batch, "column"]])


def _only_input_ragged(operation: Operation) -> bool:
    return isinstance(operation.args[0], Padded) and not holds_proxy((operation.args[1:], operation.kwargs))


def _lookup(operation: Operation) -> Any:
    """Handle `embedding` and `one_hot`."""
    if not _only_input_ragged(operation):
        return DECLINED
    if operation.name == "one_hot" and operation.argument(1, "num_classes", -1) < 0:
        return DECLINED
    # Both options would count the pads as uses of the first row.
    if operation.argument(3, "max_norm") is not None or operation.argument(5, "scale_grad_by_freq", False):
        return DECLINED
    return padded(operation.run(operation.args[0].data), [*operation.args[0].counts, None])


def _over_last_axes(operation: Operation) -> Any:
    """Handle `layer_norm` and `rms_norm`."""
    if not _only_input_ragged(operation):
        return DECLINED
    source = operation.args[0]
    if ragged_axes(source)[-1] >= source.dim() - len(operation.argument(1, "normalized_shape")):
        return DECLINED
    return padded(operation.run(source.data), source.counts)


def _glu(operation: Operation) -> Any:
    if not _only_input_ragged(operation) or operation.args[0].counts[operation.argument(1, "dim", -1)] is not None:
        return DECLINED
    return padded(operation.run(operation.args[0].data), operation.args[0].counts)


def _per_sample(operation: Operation) -> Any:
    """Handle a layer that treats each item of a ragged batch alone."""
    if not _only_input_ragged(operation) or ragged_axes(operation.args[0]) != [0]:
        return DECLINED
    if operation.name == "batch_norm" and operation.argument(5, "training", False):
        return DECLINED
    source = operation.args[0]
    if operation.name.startswith("conv") and source.dim() != operation.argument(1, "weight").dim():
        return DECLINED
    result = operation.run(source.data)
    return padded(result, source.counts) if isinstance(result, torch.Tensor) else DECLINED


def _conv1d(operation: Operation) -> Any:
    """Handle `conv1d`. The zeros in the pads are what its own padding would put after the last value."""
    source, padding = operation.args[0], operation.argument(4, "padding", 0)
    if not _only_input_ragged(operation) or source.counts[-1] is None:
        return _per_sample(operation)
    if source.counts[-2] is not None:
        return DECLINED
    length = source.counts[-1]
    if padding != "same":
        settings = (
            operation.argument(3, "stride", 1),
            0 if padding == "valid" else padding,
            operation.argument(5, "dilation", 1),
        )
        stride, padding, dilation = [item if isinstance(item, int) else item[0] for item in settings]
        growth = 2 * padding - dilation * (operation.argument(1, "weight").shape[-1] - 1)
        if stride != 1 or growth != 0:
            length = (length + growth - 1) // stride + 1
            require(length.tensor > 0, "the kernel is larger than the input")
    result = operation.run(source.data)
    if length is not source.counts[-1]:
        length = SliceLength(length.tensor, result.shape[-1], None, getattr(source.counts[-1], "window", False))
    return padded(result, [*source.counts[:-1], length])


def _attention(operation: Operation) -> Any:
    """Handle `scaled_dot_product_attention`: the pads among the keys are masked out."""
    query, key, value = [operation.argument(index, name) for index, name in enumerate(("query", "key", "value"))]
    mask, scale = operation.argument(3, "attn_mask"), operation.kwargs.get("scale")
    for side in (query, key, value):
        if isinstance(side, torch.Tensor) and is_unbacked_dim(side, -2):
            torch._check(side.shape[-2] > 0)  # torch asks that while it picks a kernel.
    if isinstance(mask, torch.Tensor) and isinstance(key, torch.Tensor) and is_unbacked_dim(mask, -1):
        torch._check(mask.shape[-1] == key.shape[-2])  # torch cannot tell whether it is broadcast.
    if operation.argument(4, "dropout_p", 0.0) != 0 or not holds_proxy((query, key, value, mask, scale)):
        return DECLINED
    if isinstance(scale, Number):
        query, scale = query * scale, 1.0
    values = [query, key, value] + ([] if mask is None else [mask])
    lasts = [["query", "inner"], ["key", "inner"], ["key", "output"], ["query", "key"]]
    labels = [broadcast_labels(item.dim() - 2) + last for item, last in zip(values, lasts, strict=False)]
    datas, found = unified(values, labels)
    if found.get("inner") is not None:
        return DECLINED
    rows, columns = [torch.arange(data.shape[-2], device=data.device) for data in datas[:2]]
    allowed = torch.ones(rows.shape[0], columns.shape[0], dtype=torch.bool, device=rows.device)
    if operation.argument(5, "is_causal", False):
        allowed = columns <= rows[:, None]
    allowed = with_pads(allowed, [None, found.get("key")])
    if mask is not None:
        # A row of pads that could attend to nothing would give NaN.
        counts = [
            found.get(label) if own is not None else None
            for label, own in zip(labels[3], counts_of(mask), strict=True)
        ]
        hidden = torch.full((), -math.inf, dtype=query.dtype, device=rows.device)
        if mask.dtype == torch.bool:
            allowed = with_pads(datas[3], counts, True) & allowed
        else:
            allowed = torch.where(allowed, datas[3], hidden)
    options = {"enable_gqa": True} if operation.kwargs.get("enable_gqa") else {}
    result = operation.function(*datas[:3], attn_mask=allowed, scale=scale, **options)
    return padded(result, [found.get(label) for label in [*labels[0][:-1], "output"]])


def _class_loss(operation: Operation) -> Any:
    """Handle `cross_entropy` and `nll_loss`: the pads get the label that is ignored."""
    scores, target = operation.args[0], operation.argument(1, "target")
    if not holds_proxy((scores, target), Padded) or target.is_floating_point() or scores.dim() < 2:
        return DECLINED
    places = list(range(target.dim()))
    (scores, target), found = unified([scores, target], [[0, "class", *places[1:]], places])
    if "class" in found:
        return DECLINED
    counts = [found.get(place) for place in places]
    kwargs = {key: value for key, value in operation.kwargs.items() if key != "target"}
    ignored = with_pads(target, counts, operation.argument(4, "ignore_index", -100))
    loss = operation.function(scores, ignored, *operation.args[2:], **kwargs)
    return padded(loss, counts) if loss.dim() else loss


def _elementwise_loss(operation: Operation) -> Any:
    options = {key: value for key, value in operation.kwargs.items() if value is not None}
    reduction = options.pop("reduction", "mean")
    if len(operation.args) != 2 or not holds_proxy(operation.args, Padded) or holds_proxy(options):
        return DECLINED
    has_other_options = any([key in options for key in ("weight", "reduce", "size_average")])
    if reduction not in ("none", "mean", "sum") or has_other_options:
        return DECLINED
    datas, counts = broadcast_data(operation.args)
    losses = padded(operation.function(*datas, reduction="none", **options), counts)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _cosine_similarity(operation: Operation) -> Any:
    if len(operation.args) < 2 or not holds_proxy(operation.args[:2], Padded):
        return DECLINED
    datas, counts = broadcast_data(operation.args[:2])
    axis = operation.argument(2, "dim", 1) % len(counts)
    return DECLINED if counts[axis] is not None else padded(operation.run(*datas), counts[:axis] + counts[axis + 1 :])


_PER_SAMPLE = """conv2d conv3d conv_transpose1d conv_transpose2d batch_norm group_norm avg_pool1d avg_pool2d max_pool1d
    max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d interpolate""".split()
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits".split()
LAYER_HANDLERS = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("embedding", "one_hot"), _lookup),
    **dict.fromkeys(("layer_norm", "rms_norm"), _over_last_axes),
    **dict.fromkeys(_PER_SAMPLE, _per_sample),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _class_loss),
    **dict.fromkeys(_LOSSES, _elementwise_loss),
    "einsum": _einsum,
    "linear": _linear,
    "glu": _glu,
    "conv1d": _conv1d,
    "scaled_dot_product_attention": _attention,
    "cosine_similarity": _cosine_similarity,
}
