"""Fill in what a default configuration leaves to the checkpoint, or to another package."""

from __future__ import annotations

import transformers

from rewriter.models.shrink.fields import VOCABULARY, Fields, is_int, nested

_UNSET = {
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "pad_token_id": 1,
    "prediction_length": 4,
    "context_length": 8,
}


# Here `None` is a real setting for most models, so these are tried only if the model does not run without them.
_GUESSES = {
    "image_token_id": VOCABULARY - 100,
    "image_token_index": VOCABULARY - 100,
    "video_token_index": VOCABULARY - 102,
    "audio_token_id": VOCABULARY - 101,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "sliding_window": 16,
    "rope_scaling": {"rope_type": "default"},
    "vocabulary_map": {"<image>": VOCABULARY - 100},
    "index_n_heads": 2,
    "index_kv_heads": 1,
    "index_head_dim": 64,
}
_LAYER_GUESSES = {"layer_types": "full_attention", "mlp_layer_types": "dense"}


def complete(fields: Fields, guess: bool = False) -> Fields:
    defaults: Fields = dict(_UNSET)
    if guess:
        layers = fields["num_hidden_layers"] if is_int(fields.get("num_hidden_layers")) else 0
        defaults |= _GUESSES | {key: [kind] * layers for key, kind in _LAYER_GUESSES.items()}
        defaults["default_language"] = next(iter(fields.get("languages") or ()), None)
    filled = {key: defaults.get(key) if value is None else value for key, value in fields.items()}
    heads = fields.get("num_attention_heads")
    if is_int(heads) and is_int(fields.get("hidden_size")):
        for key, value in (("head_dim", fields["hidden_size"] // heads), ("num_key_value_heads", heads)):
            if key in fields and fields[key] is None:
                filled[key] = value
    filled.update({key: complete(child, guess) for key, child in nested(fields).items()})
    filled.pop("quantization_config", None)
    _use_own_backbone(filled)
    if guess and "spatial_merge_size" in nested(filled).get("vision_config", {}):
        _add_grid_positions(filled)
    return filled


def _add_grid_positions(fields: Fields) -> None:
    """Split the rotary frequencies among time, rows and columns, for a model that lays images out on a grid."""
    for number, name in enumerate(("image_token_id", "video_token_id", "vision_start_token_id")):
        fields.setdefault(name, VOCABULARY - 110 - number)
    for text in (fields, nested(fields).get("text_config", {})):
        if is_int(text.get("hidden_size")) and is_int(text.get("num_attention_heads")):
            pairs = (text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]) // 2
            name = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
            sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
            text[name] = {"rope_type": "default", "mrope_section": sections, **(text.get(name) or {})}


def _use_own_backbone(fields: Fields) -> None:
    """Replace a backbone from timm or the Hub, which needs a package or a download, by a small ResNet."""
    if "backbone_config" not in fields:
        return
    backbone = fields["backbone_config"] or {}
    if not (fields.get("use_timm_backbone") or "timm" in backbone.get("model_type", "")):
        return
    stages = ["stage2", "stage3", "stage4"] if "num_feature_levels" in fields else ["stage4"]
    resnet = transformers.ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=stages)
    fields["backbone_config"] = resnet.to_dict()
    if "use_timm_backbone" in fields:
        fields.update(use_timm_backbone=False, use_pretrained_backbone=False, backbone=None, backbone_kwargs=None)
