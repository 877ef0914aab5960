"""What torchax 0.0.13 lacks. `rewriter.runtime.torchax.operations` has a workaround for each of `OPERATIONS`."""

from __future__ import annotations

import dataclasses

from rewriter.analysis.contracts import words

BLOCKS = ("jax",)


@dataclasses.dataclass(frozen=True)
class Gap:
    fault: str
    """Completes the sentence "torchax ..."."""
    keywords: frozenset[str] = frozenset()
    """If there are any, only calls that pass one of them are at fault."""
    position: int | None = None
    """Where such an argument stands, if it is passed without its keyword."""


# By last name, as torch's functions and as methods.
OPERATIONS = {
    "fill_diagonal_": Gap("changes nothing"),
    "grouped_mm": Gap("has no lowering"),
    "interpolate": Gap("cannot antialias", words("antialias")),
    "new_tensor": Gap("leaves the result on the host"),
    "scaled_dot_product_attention": Gap("gives NaN for a row that the mask hides whole", words("attn_mask"), 3),
    "searchsorted": Gap("takes one row and no options"),
    "take_along_dim": Gap("rejects its own 32-bit indices"),
    "topk": Gap("chooses otherwise among equal scores"),
    "type_as": Gap("changes the receiver in place, and fails on a slice"),
    "vmap": Gap("fails on arithmetic with a Python number"),
}

# Functions whose leading parameters torchax names otherwise, or needs by position, with torch's names for them.
POSITIONAL = {"torch.arange": ("end",), "torch.nn.functional.linear": ("input", "weight")}

# Where these share memory in torch, torchax gives back the same tensor.
KEEP_IDENTITY = words("to type_as contiguous float double half bfloat16 long int bool cpu cuda data")
# The only writes that torchax carries over from a slice to its base.
WRITES_TO_SLICES = words("[] add_ sub_ mul_ div_ copy_")

# These make a tensor on the host, unless they are given a device.
FACTORIES = words(
    "arange zeros ones empty full eye linspace logspace tensor as_tensor rand randn randint from_numpy Tensor "
    "LongTensor FloatTensor IntTensor BoolTensor"
)
# Each of these registers a parametrization.
PARAMETRIZERS = words("weight_norm spectral_norm orthogonal register_parametrization")
