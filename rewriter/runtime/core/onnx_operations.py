"""Operations that the ONNX exporter lacks, in terms of ones that it has."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting


@torch.compiler.assume_constant_result
def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # Dynamo, which traces the arms of `torch.cond`, would take it for `False`.


def under_onnx() -> bool:
    """Return whether `torch.onnx.export` runs this call."""
    return is_exporting() and _in_onnx_export()


def _product_by_groups(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    places = torch.arange(rows.shape[0], device=rows.device)
    groups = (places[:, None] >= offs).sum(1)
    result = rows.new_zeros(rows.shape[0], weights.shape[2])
    for group in range(weights.shape[0]):
        chosen = (groups == group).nonzero()[:, 0]
        result = result.index_put((chosen,), rows.index_select(0, chosen) @ weights[group])
    return result


def grouped_product(product: Any) -> Any:
    """Return `product`, a grouped matrix multiplication, or under ONNX export a function with one matmul a group."""
    return _product_by_groups if under_onnx() else product


def strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return `tensor.stride()`. For ONNX, those of a contiguous tensor are computed from its sizes."""
    if not (under_onnx() and tensor.is_contiguous()):
        return tensor.stride()
    found: list[Any] = [1] * tensor.dim()
    for axis in range(tensor.dim() - 1, 0, -1):
        found[axis - 1] = found[axis] * tensor.shape[axis]
    return tuple(found)
