"""Make a configuration small, going by the names of its fields alone."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import Any, Literal

Fields = dict[str, Any]
VOCABULARY = 512


@dataclasses.dataclass(frozen=True)
class Cuts:
    """What to shrink. Fields depend on each other in ways that no name shows, so the builder tries several."""

    width: Literal["heads", "ratio", "keep"] = "heads"
    """`heads` keeps two heads of the same size; `ratio` divides every width alike."""
    depth: bool = True
    extent: bool = True
    """Image sizes, attention windows and position limits."""
    vocabulary: bool = True
    head_size: int | None = None
    """Some default rotary settings fit one head size only, which is not the default's own."""


_DEPTH = re.compile(r"(^|_)(n_layer|layers|depth|num_blocks|layer_num|attends_per_block)$")
_WIDTH = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|(en|de)coder_hidden_size)$")
_ANY_WIDTH = re.compile(r"(hidden|embed|embd|emb_|d_model|dim|channels|width|proj|output_size|input_size|lru)")
_NOT_WIDTH = re.compile(r"(head_dim|_per_|layer|vocab|position|token|num_channels|rope|rotary|mel|d_head)")
_HEADS = re.compile(r"(^|_)(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads|num_query_groups)$")
_SHARED_HEADS = re.compile(r"key_value|kv|query_groups")
_FEED_FORWARD = re.compile(r"intermediate_(size|dim)|ffn_dim|ffn_hidden_size|^(d_ff|d_inner|dff|mlp_dim)$|feedforward")
_TOKEN = re.compile(r"(token_ids?|token_index|_token|_tokens?_id|pad_index|mask_index|padding_idx)$")
_CAPS = (
    (re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$"), 4),
    (re.compile(r"experts_per_tok|^(moe_topk|moe_top_k|moe_k|top_k_experts|num_selected_experts)$"), 2),
    (re.compile(r"^(n_group|num_group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index)$"), 1),
    (re.compile(r"^(num_kv_shared_layers|num_nextn_predict_layers)$"), 0),
    (re.compile(r"^(q|kv|o)_lora_rank$"), 32),
    (re.compile(r"^(mamba_d_state|mamba_chunk_size|ssm_state_size)$"), 8),
    (re.compile(r"^entity_vocab_size$|hash.*vocab"), VOCABULARY),
    (re.compile(r"^(base_channels|num_latents|num_query_tokens|latent_query_num)$"), 32),
    (re.compile(r"^num_filters$"), 4),
    (re.compile(r"^d_latents$"), 256),
    (_FEED_FORWARD, 64),
)
_EXTENT_CAPS = {
    "max_position_embeddings": 512,
    "max_source_positions": 48,
    "sliding_window": 16,
    "attention_chunk_size": 16,
    "mm_tokens_per_image": 4,
}
_DERIVED = ("out_features", "out_indices", "stage_names")  # recomputed from the rest
_LAYER_NUMBERS = re.compile(r"(_indexes|_indices|_layer_ids|_layers|_layer_idx|feature_layer)$")
_PER_LAYER = "per_layer_config"


def shrink(fields: Fields, cuts: Cuts) -> Fields:
    """Return the fields of a small model of the same architecture. Nested configurations are shrunk in step."""
    widths: dict[int, int] = {}
    if cuts.width == "heads":
        _collect_widths(fields, widths, cuts.head_size)
    small = _shrink(fields, cuts, widths, _ratio(fields))
    _join_to_text(small)
    return small


def is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def nested(fields: Fields) -> dict[str, Fields]:
    return {
        key: value
        for key, value in fields.items()
        if isinstance(value, dict) and key != _PER_LAYER and (key.endswith("config") or "model_type" in value)
    }


def _shrink(fields: Fields, cuts: Cuts, widths: dict[int, int], ratio: int) -> Fields:
    small = copy.deepcopy(fields)
    if cuts.depth:
        _cut_depth(small)
    if cuts.width == "heads":
        _keep_two_heads(small, widths, cuts.head_size)
    elif cuts.width == "ratio":
        _divide_widths(small, ratio)
    for key, value in small.items():
        cap = next((cap for pattern, cap in _CAPS if pattern.search(key)), None)
        if cap is not None:
            small[key] = _map_ints(value, lambda n, cap=cap: min(n, cap))
    if cuts.vocabulary:
        _cut_vocabulary(small)
    if cuts.extent:
        _cut_extent(small)
    for key, child in nested(fields).items():
        small[key] = _shrink(child, cuts, widths, ratio)
    side = nested(small).get("vision_config", {}).get("image_size")
    if cuts.extent and "image_grid_pinpoints" in small and is_int(side):
        small["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side]]
    return small


def _join_to_text(fields: Fields) -> None:
    """An encoder that projects its own output must hit the width of the text model, which defaults often miss."""
    children = nested(fields)
    width = children.get("text_config", fields).get("hidden_size")
    for key, child in children.items():
        if is_int(width) and key != "text_config":
            names = [name for name in ("out_hidden_size", "text_hidden_size", "output_dim") if is_int(child.get(name))]
            if is_int(child.get("embed_dim")) and "spatial_merge_size" in child and "hidden_size" in child:
                names.append("hidden_size")
            child.update(dict.fromkeys(names, width))


def _map_ints(value: Any, change: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_map_ints(item, change) for item in value)
    return change(value) if is_int(value) else value


def _cut_depth(fields: Fields) -> None:
    if isinstance(fields.get("depths"), (list, tuple)):  # a staged model: its layer count is the number of stages
        fields["depths"] = _map_ints(fields["depths"], lambda n: min(n, 2))
        return
    before = dict(fields)
    for key, depth in before.items():
        if not (_DEPTH.search(key) and is_int(depth) and depth > 2) or "shared" in key:
            continue
        per_layer = [k for k, v in before.items() if isinstance(v, (list, tuple)) and len(v) == depth]
        if any("conv" in k or "kernel" in k for k in per_layer):  # the strides of a front end set the frame rate
            continue
        kept = {0}
        for name in per_layer:  # one layer of each kind
            kinds = [str(kind) for kind in before[name]]
            kept |= {kinds.index(kind) for kind in list(dict.fromkeys(kinds))[:3]}
        layers = sorted(kept if len(kept) > 1 else {0, 1})[:4]
        fields[key] = len(layers)
        fields.update({name: [before[name][i] for i in layers] for name in per_layer})
        for name, value in before.items():
            if _LAYER_NUMBERS.search(name) and isinstance(value, (list, tuple)) and name not in per_layer:
                fields[name] = _map_ints(value, lambda n, last=len(layers) - 1: max(-last - 1, min(n, last)))
        if special := before.get(_PER_LAYER):
            fields[_PER_LAYER] = {layers.index(int(i)): dict(v) for i, v in special.items() if int(i) in layers}
        if "backbone_config" not in fields:
            for name in _DERIVED:
                fields.pop(name, None)


def _head_count(fields: Fields) -> int:
    counts = (v for k, v in sorted(fields.items()) if _HEADS.search(k) and not _SHARED_HEADS.search(k) and is_int(v))
    return fields["num_attention_heads"] if is_int(fields.get("num_attention_heads")) else next(counts, 0)


def _narrow(width: int, heads: int, head_size: int | None) -> int:
    if heads > 2 and width % heads == 0:
        return 2 * (head_size or width // heads)  # keeps the head size, on which rotary settings depend
    return 256 if width > 1024 else width


def _collect_widths(fields: Fields, widths: dict[int, int], head_size: int | None) -> None:
    """Record what becomes of each width, so that a field elsewhere that repeats it can follow."""
    for _, child in sorted(nested(fields).items(), key=lambda item: "text" not in item[0]):
        _collect_widths(child, widths, head_size)
    for key, value in fields.items():
        if _WIDTH.search(key) and is_int(value) and _narrow(value, _head_count(fields), head_size) != value:
            widths.setdefault(value, _narrow(value, _head_count(fields), head_size))


def _is_width(key: str) -> bool:
    return bool(_ANY_WIDTH.search(key)) and not _NOT_WIDTH.search(key)


def _keep_two_heads(fields: Fields, widths: dict[int, int], head_size: int | None) -> None:
    heads = _head_count(fields)
    # Of two widths, the smaller is the model's own, and the larger that of the model it feeds.
    own = min((v for k, v in fields.items() if _WIDTH.search(k) and is_int(v) and v), default=0)
    for key, value in fields.items():
        if _HEADS.search(key) and is_int(value) and heads > 2:
            grouped = _SHARED_HEADS.search(key) and value < heads and not key.startswith("linear")
            fields[key] = min(value, 1 if grouped else 2)
        elif _WIDTH.search(key) and value == own and heads > 2 and value % heads == 0:
            fields[key] = _narrow(value, heads, head_size)
        elif key == "head_dim" and head_size:
            fields[key] = head_size
        elif _is_width(key):
            fields[key] = _map_ints(value, lambda n: widths.get(n, n))
    for layer in (fields.get(_PER_LAYER) or {}).values():
        layer.update({key: fields[key] for key in layer if _HEADS.search(key) and key in fields})
    if is_int(fields.get("mamba_n_heads")) and "mamba_d_head" in fields:
        inner = fields.get("mamba_d_ssm") or fields.get("mamba_expand", 2) * fields["hidden_size"]
        fields.update(mamba_n_heads=4, mamba_d_head=inner // 4)


def _ratio(fields: Fields) -> int:
    """The largest power of two, up to 8, that divides every head count."""
    counts = [v for k, v in fields.items() if _HEADS.search(k) and not _SHARED_HEADS.search(k) and is_int(v)]
    own = next(n for n in (8, 4, 2, 1) if all(count % n == 0 for count in counts if count > 1))
    return min([own, *map(_ratio, nested(fields).values())])


def _divide_widths(fields: Fields, ratio: int) -> None:
    for key, value in fields.items():
        if _HEADS.search(key):
            fields[key] = _map_ints(value, lambda n: max(1, n // ratio))
        elif _is_width(key):
            fields[key] = _map_ints(value, lambda n: n // ratio if n >= 64 and n % ratio == 0 else n)


def _cut_vocabulary(fields: Fields) -> None:
    for key, value in fields.items():
        if "vocab_size" in key and is_int(value):
            fields[key] = min(value, VOCABULARY)
        elif key in ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"):
            fields[key] = None
        elif _TOKEN.search(key):  # neighbouring ids stay distinct
            fields[key] = _map_ints(value, lambda n: n if n < VOCABULARY else VOCABULARY - 1 - n % 97)


def _cut_extent(fields: Fields) -> None:
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    # A scaled RoPE takes its factor from the ratio of two limits, so both stay.
    scaled = any("original_max_position_embeddings" in source for source in (fields, rope))
    for key, cap in _EXTENT_CAPS.items():
        if is_int(fields.get(key)) and not (scaled and key == "max_position_embeddings"):
            fields[key] = min(fields[key], cap)
    size, patch = fields.get("image_size"), fields.get("patch_size")
    if is_int(size) and is_int(patch) and "depths" not in fields:
        fields["image_size"] = min(size, 4 * patch)
        if "image_embedding_size" in fields:
            fields["image_embedding_size"] = fields["image_size"] // patch
    elif is_int(size) and patch is None:
        fields["image_size"] = min(size, 224)
