"""Narrower layers, with the sizes that must agree still agreeing."""

from __future__ import annotations

import re

from rewriter.models.shrink.fields import PER_LAYER, Fields, is_int, map_ints, nested

_WIDTH = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|(en|de)coder_hidden_size)$")
_ANY_WIDTH = re.compile(r"(hidden|embed|embd|emb_|d_model|dim|channels|width|proj|output_size|input_size|lru)")
_NOT_WIDTH = re.compile(r"(head_dim|_per_|layer|vocab|position|token|num_channels|rope|rotary|mel|d_head)")
_HEADS = re.compile(r"(^|_)(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads|num_query_groups)$")
_SHARED_HEADS = re.compile(r"key_value|kv|query_groups")
_OUTPUT_WIDTHS = ("out_hidden_size", "text_hidden_size", "output_dim")


def collect_widths(fields: Fields, widths: dict[int, int], head_size: int | None) -> None:
    """Record what becomes of each width, so that a field elsewhere that repeats it can follow."""
    for _, child in sorted(nested(fields).items(), key=lambda item: "text" not in item[0]):
        collect_widths(child, widths, head_size)
    for key, value in fields.items():
        if _WIDTH.search(key) and is_int(value) and _narrow(value, _head_count(fields), head_size) != value:
            widths.setdefault(value, _narrow(value, _head_count(fields), head_size))


def keep_two_heads(fields: Fields, widths: dict[int, int], head_size: int | None) -> None:
    heads = _head_count(fields)
    if not heads and isinstance(fields.get("depths"), (list, tuple)):
        _narrow_stages(fields)
    # Of two widths, the smaller is the model's own, and the larger that of the model it feeds.
    own = min((v for k, v in fields.items() if _WIDTH.search(k) and is_int(v) and v), default=0)
    for key, value in fields.items():
        if _HEADS.search(key) and is_int(value) and heads > 2:
            grouped = _SHARED_HEADS.search(key) and value < heads and not key.startswith("linear")
            fields[key] = min(value, 1 if grouped else 2)
        elif _WIDTH.search(key) and value == own and heads > 2 and value % heads == 0:
            fields[key] = _narrow(value, heads, head_size)
        elif key == "head_dim" and head_size and is_int(value):
            fields[key] = min(value, head_size)
        elif _is_width(key):
            fields[key] = map_ints(value, lambda n: widths.get(n, n))
    for layer in (fields.get(PER_LAYER) or {}).values():
        layer.update({key: fields[key] for key in layer if _HEADS.search(key) and key in fields})
    if is_int(fields.get("mamba_n_heads")) and "mamba_d_head" in fields:
        inner = fields.get("mamba_d_ssm") or fields.get("mamba_expand", 2) * fields["hidden_size"]
        fields.update(mamba_n_heads=4, mamba_d_head=inner // 4)


def _narrow_stages(fields: Fields) -> None:
    for key in fields.keys() & {"hidden_sizes", "embed_dim", "embedding_size"}:
        fields[key] = map_ints(fields[key], lambda n: n // 4 if n >= 32 and n % 4 == 0 else n)


def common_ratio(fields: Fields) -> int:
    """Return the largest power of two, up to 8, that divides every head count."""
    counts = [v for k, v in fields.items() if _HEADS.search(k) and not _SHARED_HEADS.search(k) and is_int(v)]
    own = next(n for n in (8, 4, 2, 1) if all(count % n == 0 for count in counts if count > 1))
    return min([own, *map(common_ratio, nested(fields).values())])


def divide_widths(fields: Fields, ratio: int) -> None:
    for key, value in fields.items():
        if _HEADS.search(key):
            fields[key] = map_ints(value, lambda n: max(1, n // ratio))
        elif _is_width(key):
            fields[key] = map_ints(value, lambda n: n // ratio if n >= 64 and n % ratio == 0 else n)


def restore_identities(before: Fields, fields: Fields) -> None:
    """Recompute the sizes that the model needs to be a fixed multiple of its width."""
    width = fields.get("hidden_size")
    if not is_int(width):
        return
    if "num_pos_feats" in fields and "output_channels" in fields:
        fields["num_pos_feats"] = fields["output_channels"] // 2
    if shuffle := fields.get("pixel_shuffle_ratio"):
        fields.update(intermediate_size=round(width / shuffle**2), projector_input_dim=64)
        fields.update(projector_output_dim=64, vision_output_dim=64)
    elif is_int(before.get("vision_output_dim")) and before["vision_output_dim"] % before["hidden_size"] == 0:
        fields["vision_output_dim"] = before["vision_output_dim"] // before["hidden_size"] * width


def join_to_text(fields: Fields) -> None:
    """Make each encoder that projects its own output match the text model's width, which defaults often miss."""
    children = nested(fields)
    width = children.get("text_config", fields).get("hidden_size")
    for key, child in children.items():
        if is_int(width) and key != "text_config":
            names = [name for name in _OUTPUT_WIDTHS if is_int(child.get(name))]
            if is_int(child.get("embed_dim")) and "spatial_merge_size" in child and "hidden_size" in child:
                names.append("hidden_size")
            child.update(dict.fromkeys(names, width))


def _head_count(fields: Fields) -> int:
    counts = (v for k, v in sorted(fields.items()) if _HEADS.search(k) and not _SHARED_HEADS.search(k) and is_int(v))
    return fields["num_attention_heads"] if is_int(fields.get("num_attention_heads")) else next(counts, 0)


def _narrow(width: int, heads: int, head_size: int | None) -> int:
    if heads > 2 and width % heads == 0:
        return 2 * min(head_size or width, width // heads)
    return 256 if width > 1024 else width


def _is_width(key: str) -> bool:
    return bool(_ANY_WIDTH.search(key)) and not _NOT_WIDTH.search(key)
