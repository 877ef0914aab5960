"""On an accelerator, a rewritten model keeps its tensors there, and waits for it no more often than the original."""

import json

from support.commands import run_module

# How often the graph may make the host wait. Eager mode does so at least as often.
SYNCS = {
    "dynamic_llama": 0,
    "raise_on_box_range": 0,
    "mask_all_ones_none": 0,
    "fp16_inf_clamp": 0,
    "padding_side_pooling": 1,
    "assert_placeholder_count": 1,
    "bool_mask_modality": 1,
    "moe_active_experts": 4,
}


def test_compiled_graphs_on_a_fake_accelerator():
    found = json.loads(run_module("fake_device", *SYNCS))
    for name, most in SYNCS.items():
        for graph in found[name]:
            assert graph["syncs"] <= most, name
            assert (graph["graphs"], graph["devices"], graph["float64"]) == (1, ["privateuseone"], False), name
