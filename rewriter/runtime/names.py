"""The public names of the runtime, and the module that defines each. Importing this does not import torch."""

from __future__ import annotations

from rewriter.runtime.aliases import current_name

_BY_MODULE = {
    "core.attributes": "set_data unalias underlying_data",
    "core.branches": "tensor_cond",
    "core.selection": "tensor_where",
    "core.buffers": "pin_buffers",
    "core.capturing": "captures_sizes run_while_tracing",
    "core.checks": "assert_false assert_true traced_check",
    "core.experts": "can_stack every_index stacked where_rows",
    "core.fresh_state": "stateless",
    "core.internals": "is_eager is_exporting",
    "core.lengths": "any_length capacity_for initial_capacity",
    "core.longest": "build_for_longest",
    "core.onnx_operations": "grouped_product strides",
    "core.packed": "pack_padded_sequence packed_recurrent pad_packed_sequence",
    "core.pieces": "lazy_list lazy_split",
    "core.recurrent": "RecurrentWeights recurrent",
    "core.size_branches": "by_size comparable_size same_sizes size_and size_not size_or size_steps",
    "core.stacks": "allow_stacking",
    "core.tracers": "is_tracing under_jax",
    "core.untraceable": "UNBOUND Untraceable",
    "core.workarounds": "convert_to fold_constant read_cached_property undo_caching",
    "emulation.branches": "both cond draw drop either when where",
    "emulation.checks": "emulated_assert_false emulated_assert_true",
    "emulation.cursors": "advance cursor",
    "emulation.indexing": "as_slice_bound counted_along mask_sum",
    "emulation.iteration": "appended collect masked_iter traced_range",
    "emulation.loops": "while_loop",
    "emulation.predicates": "contains identical negate negate_truth truth",
    "emulation.selection": "attention_mask detach_unless is_none is_some select unwrapped",
    "emulation.proxy_calls": "as_output divide_sizes emulate index_as_view invert keep_real_size materialize matmul",
    "emulation.state": "carry_state is_unset rollback_unless snapshot stateful",
    "emulation.stream_loops": "extended for_each groupby",
    "emulation.streams": "long_list",
    "emulation.writing": "when_writing",
    "fx.choices": "fx_choice",
    "fx.operations": "fx_function fx_lifted fx_operand fx_operate fx_tuple",
    "fx.questions": (
        "fx_and fx_bool fx_callable fx_getattr fx_hasattr fx_holds fx_is_tensor fx_isinstance fx_items "
        "fx_known fx_not fx_or fx_rejects fx_value"
    ),
    "torchax.constants": (
        "torchax_converting torchax_converts_constants torchax_indexable torchax_keep_parametrizations torchax_tensor"
    ),
    "torchax.operations": "torchax_operation",
    "torchax.views": "torchax_share_views",
}
HOMES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
"""Each name's module, relative to `rewriter.runtime`."""


def is_emulated(name: str) -> bool:
    """Whether the helper `name` needs `rewriter.runtime.emulation`."""
    return HOMES.get(current_name(name), "").startswith("emulation.")
