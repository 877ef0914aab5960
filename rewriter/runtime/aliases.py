"""What release 0.1.0 called things. Files and pickles that it wrote use these names, and new output does not."""

from __future__ import annotations

ALIASES = {
    "at_least": "initial_capacity",
    "bound": "as_slice_bound",
    "cached": "read_cached_property",
    "commit": "rollback_unless",
    "compared": "comparable_size",
    "converted": "convert_to",
    "converting": "torchax_converting",
    "converts_constants": "torchax_converts_constants",
    "folded": "fold_constant",
    "gated": "detach_unless",
    "grouped": "grouped_product",
    "holds": "emulated_assert_true",
    "keep_parametrizations": "torchax_keep_parametrizations",
    "members": "masked_iter",
    "opposite": "negate_truth",
    "placed": "torchax_tensor",
    "plain": "materialize",
    "portable": "torchax_operation",
    "product": "matmul",
    "quotient": "divide_sizes",
    "rejects": "emulated_assert_false",
    "returned": "as_output",
    "room_for": "capacity_for",
    "runs": "groupby",
    "set_apart": "unalias",
    "solid": "torchax_indexable",
    "sparse": "keep_real_size",
    "staged": "emulate",
    "steps": "traced_range",
    "through": "torchax_share_views",
    "total": "mask_sum",
    "unfill": "undo_caching",
    "view": "index_as_view",
}
"""The current name of each helper that was renamed."""

PICKLED_CLASSES = {
    "buffers": ("core.buffers", "PinnedBuffers"),
    "recurrent": ("core.recurrent", "RecurrentWeights"),
    "jax_constants": ("torchax.constants", "_SetUnlessJax"),
    "number": ("emulation.number", "Number"),
}
"""For each former module that pickles name, the module that now has its class, and the class."""


def current_name(name: str) -> str:
    return ALIASES.get(name, name)
