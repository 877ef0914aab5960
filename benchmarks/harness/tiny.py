"""Builds a tiny random instance, and inputs for it, for any architecture of the installed transformers."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Some default configurations would fetch a backbone.

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

MAX_PARAMETERS = 100_000_000
BATCH, LENGTH, VOCAB = 2, 12, 512

HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_MAPPING_NAMES",
)
DEPTH = set(
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth".split()
)
CAPS = {
    **dict.fromkeys(
        "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff encoder_ffn_dim "
        "decoder_ffn_dim ffn_hidden_size d_inner dff shared_intermediate_size intermediate_size_mlp "
        "expert_ffn_hidden_size mlp_dim".split(),
        64,
    ),
    **dict.fromkeys("num_experts num_local_experts n_routed_experts moe_num_experts".split(), 4),
    **dict.fromkeys("num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token".split(), 2),
    **dict.fromkeys("n_group topk_group first_k_dense_replace".split(), 1),
    **dict.fromkeys(
        "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size".split(), VOCAB
    ),
    "max_position_embeddings": 4096,
    "num_kv_shared_layers": 0,
}
WIDTH = set("hidden_size d_model n_embd embed_dim emb_dim dim".split())
HEAD_COUNT = set(
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads".split()
)
DERIVED = set("out_features out_indices stage_names per_layer_config".split())  # recomputed from the rest
UNSET = {  # settings that some default configurations leave to the checkpoint
    "vocab_size": VOCAB,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "pad_token_id": 1,
}
VARIANTS = {  # settings that real checkpoints and training runs use, and the default configurations do not
    "dynamic_rope": "gpt_neox llama mistral qwen2",
    "longrope": "phi3",
    "eager_experts": "deepseek_v3 mixtral qwen3_moe",
    "classify": "bart gpt2 llama",
    "train": "bart bert llama mixtral opt wav2vec2 whisper",
}


def names() -> list[str]:
    variants = [f"{t}+{variant}" for variant, types in VARIANTS.items() for t in types.split() if t in model_classes()]
    return [*model_classes(), *variants]


def model_classes() -> dict[str, str]:
    """Map each model type to the class that its users most often load."""
    found: dict[str, str] = {}
    for head in HEADS:
        for model_type, name in getattr(modeling_auto, head, {}).items():
            found.setdefault(model_type, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _shrink(fields: dict[str, Any], narrow: bool) -> dict[str, Any]:
    staged = "depths" in fields or "backbone_config" in fields
    small = {k: UNSET.get(k) if v is None else v for k, v in fields.items() if staged or k not in DERIVED}
    if "head_dim" in fields and fields["head_dim"] is None and fields.get("num_attention_heads"):
        small["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
    for key in DEPTH & fields.keys():
        depth = fields[key]
        if not _is_int(depth) or depth <= 2 or "depths" in fields:
            continue
        per_layer = [k for k, v in fields.items() if isinstance(v, (list, tuple)) and len(v) == depth]
        keep = {0}
        for k in per_layer:  # one layer of each kind
            kinds = [str(v) for v in fields[k]]
            keep |= {kinds.index(kind) for kind in sorted(set(kinds))[:3]}
        keep = sorted(keep if len(keep) > 1 else {0, 1})[:4]
        small[key] = len(keep)
        small.update({k: [fields[k][i] for i in keep] for k in per_layer})
    heads = next(
        (fields[k] for k in sorted(HEAD_COUNT) if _is_int(fields.get(k)) and "key_value" not in k and "kv" not in k), 0
    )
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrink(value, narrow)
        elif key == "depths" and isinstance(value, (list, tuple)):
            small[key] = [min(v, 2) for v in value]
        elif not _is_int(value):
            continue
        elif key in CAPS:
            small[key] = min(value, CAPS[key])
        elif key.endswith(("token_id", "token_index")) and value >= VOCAB:
            small[key] = VOCAB - 1 - value % 97
        elif narrow and heads > 2 and key in HEAD_COUNT:
            small[key] = min(value, 2)
        elif narrow and heads > 2 and key in WIDTH and value % heads == 0:
            small[key] = value // heads * 2  # keeps the head size, on which rotary settings depend
        elif narrow and key in WIDTH and value > 1024:
            small[key] = 256
    text, vision = small.get("text_config"), small.get("vision_config")
    if isinstance(text, dict) and isinstance(vision, dict) and "out_hidden_size" in vision:
        vision["out_hidden_size"] = text["hidden_size"]
    if narrow and _is_int(fields.get("mamba_n_heads")) and "mamba_d_head" in fields:
        small.update(mamba_n_heads=4, mamba_d_head="auto", mamba_chunk_size=8, mamba_d_state=8)
    return small


def _vary(fields: dict[str, Any], variant: str) -> dict[str, Any]:
    if variant == "many_experts":
        return {
            **fields,
            **dict.fromkeys(fields.keys() & {"num_experts", "num_local_experts", "n_routed_experts"}, 64),
        }
    if variant not in ("dynamic_rope", "longrope"):
        return fields
    rope: dict[str, Any] = {"type": "dynamic", "factor": 2.0}
    changes: dict[str, Any] = {"max_position_embeddings": 16}
    if variant == "longrope":
        pairs = fields["hidden_size"] // fields["num_attention_heads"] // 2
        rope = {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [4.0] * pairs}
        changes = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    if "rope_parameters" in fields:
        changes["rope_parameters"] = {**fields["rope_parameters"], **rope, "rope_type": rope["type"]}
    else:
        changes["rope_scaling"] = rope
    return {**fields, **changes, "initializer_range": 0.2}  # large enough for positions to matter


def _side(config: Any) -> tuple[int, int]:
    size = getattr(config, "image_size", None) or (256 if hasattr(config, "backbone_config") else 64)
    return (size, size) if _is_int(size) else (size[0], size[-1])


def _inputs(
    model: torch.nn.Module, padded: bool, with_images: bool, batch: int = BATCH, length: int = LENGTH
) -> dict[str, torch.Tensor]:
    config, names = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    inputs: dict[str, torch.Tensor] = {}
    if "input_ids" in names:
        inputs["input_ids"] = torch.randint(5, 20, (batch, length))
    if main == "input_values":
        inputs = {main: torch.randn(batch, 4000)}
    elif main == "input_features":
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
        frames = 2 * getattr(config, "max_source_positions", 32)
        inputs = {main: torch.randn(batch, bins, frames) if frames == 3000 else torch.randn(batch, 64, bins)}
    if "pixel_values" in names and (with_images or "input_ids" not in inputs):
        vision = getattr(config, "vision_config", config)
        if "image_grid_thw" in names:  # flattened patches; the two calls differ in aspect ratio
            patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
            grid = torch.tensor([[1, 8, 4] if padded else [1, 4, 8]] * batch)
            images = {"pixel_values": torch.randn(batch * 32, patch), "image_grid_thw": grid}
            count = 32 // vision.spatial_merge_size**2
        else:
            images = {"pixel_values": torch.randn(batch, getattr(vision, "num_channels", 3), *_side(vision))}
            count = 0
        inputs.update(images)
        token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
        if token is not None and "input_ids" in inputs:
            if not count:
                features = model.get_image_features(inputs["pixel_values"])
                features = getattr(features, "pooler_output", features)
                count = features[0].numel() // features[0].shape[-1]
            ids, cut = inputs["input_ids"], 3 if padded else 1
            if getattr(config, "vision_start_token_id", None):
                ids[:, cut - 1] = config.vision_start_token_id
            inputs["input_ids"] = torch.cat([ids[:, :cut], torch.full((batch, count), token), ids[:, cut:]], dim=1)
            if "mm_token_type_ids" in names:
                inputs["mm_token_type_ids"] = (inputs["input_ids"] == token).long()
    elif with_images:
        raise LookupError("takes no image")
    if "attention_mask" in names and (masked := inputs.get("input_ids", inputs.get("input_values"))) is not None:
        inputs["attention_mask"] = torch.ones(masked.shape, dtype=torch.long)
        if padded:
            inputs["attention_mask"][1, -3:] = 0
    if "decoder_input_ids" in names and getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = torch.randint(5, 20, (batch, 6))
    return inputs


def _candidates(model_type: str, variant: str) -> Iterator[torch.nn.Module]:
    heads = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES if variant == "classify" else model_classes()
    cls = getattr(transformers, heads[model_type])
    config_class = getattr(cls, "config_class", None) or configuration_auto.CONFIG_MAPPING[model_type]
    fields = config_class().to_dict()
    if "backbone_config" in fields and "timm" in str(fields).replace("'use_timm_backbone': False", ""):
        stages = ["stage2", "stage3", "stage4"] if "num_feature_levels" in fields else ["stage4"]
        backbone = transformers.ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=stages)
        fields["backbone_config"] = backbone.to_dict()
        if "use_timm_backbone" in fields:
            fields.update(use_timm_backbone=False, use_pretrained_backbone=False, backbone=None, backbone_kwargs=None)

    def make(narrow: bool) -> torch.nn.Module:
        config = config_class.from_dict(_vary(_shrink(copy.deepcopy(fields), narrow), variant))
        if variant.endswith("_experts"):
            config._experts_implementation = "eager"
        return cls(config)

    for narrow in (True, False):
        try:
            with torch.device("meta"):
                size = sum(p.numel() for p in make(narrow).parameters())
        except Exception:
            continue
        if size <= MAX_PARAMETERS:
            torch.manual_seed(0)
            yield make(narrow).float().train(variant == "train")


def _calls(model: torch.nn.Module, variant: str, with_images: bool, resize: bool) -> list[dict[str, Any]]:
    torch.manual_seed(1)
    calls: list[dict[str, Any]] = [_inputs(model, padded, with_images) for padded in (False, True)]
    if variant.endswith("rope"):  # short, long, less long, short again
        offsets = (0, 40, 20, 0)
        calls = [
            {**calls[i % 2], "position_ids": torch.arange(LENGTH).repeat(BATCH, 1) + n} for i, n in enumerate(offsets)
        ]
    if resize:
        calls.append(_inputs(model, True, with_images, BATCH + 1, LENGTH + 7))
        if variant.endswith("rope"):
            calls[-1]["position_ids"] = torch.arange(LENGTH + 7).repeat(BATCH + 1, 1)
    for index, call in enumerate(calls):
        if variant == "classify":
            call["input_ids"][:, -1 - 3 * min(index, 1)] = model.config.eos_token_id
            call.pop("decoder_input_ids", None)
        if variant == "train" and (ids := call.get("decoder_input_ids", call.get("input_ids"))) is not None:
            call["labels"] = ids.clone()
        if "use_cache" in inspect.signature(model.forward).parameters:
            call["use_cache"] = False
    return calls


def build(name: str, resize: bool = False) -> tuple[torch.nn.Module, list[dict[str, Any]]]:
    """Return the model "type" or "type+variant" and its calls, the first unpadded. Raises if no recipe fits."""
    model_type, _, variant = name.partition("+")
    error: Exception = LookupError("no small configuration")
    for model in _candidates(model_type, variant):
        for with_images in (True, False):
            try:
                with torch.no_grad():
                    calls = _calls(model, variant, with_images, resize)
                    copy.deepcopy(model)(**calls[1])
                return model, calls
            except Exception as caught:
                error = caught
    raise error
