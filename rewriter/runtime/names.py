"""The public names of the runtime, and the module that defines each. Importing this does not import torch."""

from __future__ import annotations

_BY_MODULE = {
    "core.attributes": "set_apart set_data underlying_data",
    "core.branches": "tensor_cond",
    "core.selection": "tensor_where",
    "core.buffers": "pin_buffers",
    "core.capturing": "captures_sizes run_while_tracing",
    "core.checks": "assert_false assert_true traced_check",
    "core.experts": "can_stack every_index stacked where_rows",
    "core.fresh_state": "stateless",
    "core.internals": "is_eager is_exporting",
    "core.lengths": "any_length at_least room_for",
    "core.longest": "build_for_longest",
    "core.onnx_operations": "grouped strides",
    "core.packed": "pack_padded_sequence packed_recurrent pad_packed_sequence",
    "core.pieces": "lazy_list lazy_split",
    "core.recurrent": "RecurrentWeights recurrent",
    "core.size_branches": "by_size compared same_sizes size_and size_not size_or size_steps",
    "core.stacks": "allow_stacking",
    "core.tracers": "is_tracing under_jax",
    "core.untraceable": "UNBOUND Untraceable",
    "core.workarounds": "cached converted folded unfill",
    "emulation.branches": "both cond draw drop either when where",
    "emulation.checks": "holds rejects",
    "emulation.cursors": "advance cursor",
    "emulation.indexing": "bound counted_along total",
    "emulation.iteration": "appended collect members steps",
    "emulation.loops": "while_loop",
    "emulation.predicates": "contains identical negate opposite truth",
    "emulation.selection": "attention_mask gated is_none is_some select unwrapped",
    "emulation.staged": "invert plain product quotient returned sparse staged view",
    "emulation.state": "carry_state commit is_unset snapshot stateful",
    "emulation.stream_loops": "extended for_each runs",
    "emulation.streams": "long_list",
    "emulation.writing": "when_writing",
    "fx.choices": "fx_choice",
    "fx.operations": "fx_function fx_lifted fx_operand fx_operate fx_tuple",
    "fx.questions": (
        "fx_and fx_bool fx_callable fx_getattr fx_hasattr fx_holds fx_is_tensor fx_isinstance "
        "fx_items fx_known fx_not fx_or fx_rejects fx_value"
    ),
    "torchax.constants": "converting converts_constants keep_parametrizations placed solid",
    "torchax.operations": "portable",
    "torchax.views": "through",
}
HOMES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
"""Each name's module, relative to `rewriter.runtime`."""


def is_emulated(name: str) -> bool:
    """Whether the helper `name` needs `rewriter.runtime.emulation`."""
    return HOMES.get(name, "").startswith("emulation.")
