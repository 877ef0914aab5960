"""Fewer tokens, experts, positions and pixels."""

from __future__ import annotations

import re

from rewriter.models.shrink.fields import VOCABULARY, Fields, is_int, map_ints

_FEED_FORWARD = re.compile(r"intermediate_(size|dim)|ffn_dim|ffn_hidden_size|^(d_ff|d_inner|dff|mlp_dim)$|feedforward")
_TOKEN = re.compile(r"(token_ids?|token_index|_token|_tokens?_id|pad_index|mask_index|padding_idx)$")
_CAPS = (
    (re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$"), 4),
    (re.compile(r"experts_per_tok|^(moe_topk|moe_top_k|moe_k|top_k_experts|num_selected_experts)$"), 2),
    (
        re.compile(
            r"^(n_group|num_(expert_)?group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index)$"
        ),
        1,
    ),
    (re.compile(r"^(num_kv_shared_layers|num_nextn_predict_layers)$"), 0),
    (re.compile(r"^(q|kv|o)_lora_rank$"), 32),
    (re.compile(r"^(mamba_d_state|mamba_chunk_size|ssm_state_size)$"), 8),
    (re.compile(r"^entity_vocab_size$|hash.*vocab"), VOCABULARY),
    (re.compile(r"^(conv_dim|base_channels|num_latents|num_query_tokens|latent_query_num)$"), 32),
    (re.compile(r"^num_filters$"), 4),
    (re.compile(r"^d_latents$"), 256),
    (_FEED_FORWARD, 64),
)
_EXTENT_CAPS = {
    "max_position_embeddings": 512,
    "max_source_positions": 50,
    "sliding_window": 16,
    "attention_chunk_size": 16,
    "mm_tokens_per_image": 4,
    "num_frames": 4,
    "frames_per_clip": 4,
}


def cap_counts(fields: Fields) -> None:
    for key, value in fields.items():
        cap = next((cap for pattern, cap in _CAPS if pattern.search(key)), None)
        if cap is not None:
            fields[key] = map_ints(value, lambda n, cap=cap: min(n, cap))


def cut_vocabulary(fields: Fields) -> None:
    for key, value in fields.items():
        if "vocab_size" in key and is_int(value):
            fields[key] = min(value, VOCABULARY)
        elif key in ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"):
            fields[key] = None
        elif _TOKEN.search(key):  # neighbouring ids stay distinct
            fields[key] = map_ints(value, lambda n: n if n < VOCABULARY else VOCABULARY - 1 - n % 97)


def cut_extent(fields: Fields) -> None:
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    # A scaled RoPE takes its factor from the ratio of two limits, so both stay.
    scaled = any("original_max_position_embeddings" in source for source in (fields, rope))
    for key, cap in _EXTENT_CAPS.items():
        if is_int(fields.get(key)) and not (scaled and key == "max_position_embeddings"):
            fields[key] = min(fields[key], cap)
    size, patch = fields.get("image_size"), fields.get("patch_size")
    if is_int(size) and is_int(patch) and "depths" not in fields:
        fields["image_size"] = min(size, 4 * patch)
        side = fields["image_size"] // patch
        following = {"image_embedding_size": side, "num_image_tokens": side * side, "crop_size": side * patch}
        fields.update({key: value for key, value in following.items() if is_int(fields.get(key))})
    elif is_int(size) and "depths" in fields and "window_size" not in fields:
        fields["image_size"] = min(size, 64)
    elif is_int(size) and patch is None:
        fields["image_size"] = min(size, 224)
