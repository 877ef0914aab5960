"""Fill in what a default configuration leaves to the checkpoint, or to another package."""

from __future__ import annotations

import transformers

from rewriter.loading.shrink import VOCABULARY, Fields, is_int, nested

_UNSET = {
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "pad_token_id": 1,
    "prediction_length": 4,
    "context_length": 8,
}


def complete(fields: Fields) -> Fields:
    filled = {key: _UNSET.get(key) if value is None else value for key, value in fields.items()}
    heads = fields.get("num_attention_heads")
    if is_int(heads) and is_int(fields.get("hidden_size")):
        for key, value in (("head_dim", fields["hidden_size"] // heads), ("num_key_value_heads", heads)):
            if key in fields and fields[key] is None:
                filled[key] = value
    filled.update({key: complete(child) for key, child in nested(fields).items()})
    filled.pop("quantization_config", None)
    _use_own_backbone(filled)
    return filled


def _use_own_backbone(fields: Fields) -> None:
    """A backbone from timm or the Hub would need a package or a download. A small convolutional one stands in."""
    if "backbone_config" not in fields:
        return
    backbone = fields["backbone_config"] or {}
    if not (fields.get("use_timm_backbone") or "timm" in backbone.get("model_type", "")):
        return
    stages = ["stage2", "stage3", "stage4"] if "num_feature_levels" in fields else ["stage4"]
    stand_in = transformers.ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=stages)
    fields["backbone_config"] = stand_in.to_dict()
    if "use_timm_backbone" in fields:
        fields.update(use_timm_backbone=False, use_pretrained_backbone=False, backbone=None, backbone_kwargs=None)
