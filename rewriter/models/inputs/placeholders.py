"""The tokens that stand for an image or a sound in the text of a multimodal model."""

from __future__ import annotations

import inspect
import re

import torch

from rewriter.models.inputs.traits import Keywords, Traits

_FIELDS = {"image": "image_token_id image_token_index", "audio": "audio_token_id audio_token_index"}


def placeholder(traits: Traits, kind: str) -> int | None:
    if kind not in _FIELDS or not traits.takes("input_ids"):
        return None
    # Where a mask says which tokens stand for the image, any token will do.
    return traits.setting(_FIELDS[kind], 3 if traits.takes("image_embeds_position_mask") else None)


def with_placeholders(traits: Traits, call: Keywords, kind: str, count: int) -> Keywords:
    """Put `count` placeholders into each row of the text, away from both ends, where padding goes."""
    ids, token = call["input_ids"], placeholder(traits, kind)
    opening = traits.setting(f"vision_start_token_id {kind}_start_token_id") if kind == "image" else None
    closing = traits.setting(f"vision_end_token_id {kind}_end_token_id") if kind == "image" else None
    run = torch.tensor([[t for t in (opening, *[token] * count, closing) if t is not None]] * len(ids))
    cut = ids.shape[1] // 2
    ids = torch.cat([ids[:, :cut], run, ids[:, cut:]], dim=1)
    made = {**call, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if kind == "image":
        places = (ids == token).long()
        places[:, :cut] = places[:, cut + run.shape[1] :] = 0
        made.update(mm_token_type_ids=places, token_type_ids=places, image_embeds_position_mask=places)
    return made


def counts_named_in(error: Exception, batch: int) -> list[int]:
    """Return the counts for one row that an error may name. A model with too few placeholders says how many."""
    if not re.search("token|feature|broadcast", str(error)):
        return []
    numbers = [int(n) for n in re.findall(r"(?<![\w.])\d+(?![\w])", str(error))]
    totals = [n // batch for n in reversed(numbers) if n % batch == 0]
    return [n for n in dict.fromkeys([*totals, *reversed(numbers)]) if 1 < n <= 2048][:3]


def count_features(traits: Traits, call: Keywords, kind: str, batch: int) -> list[int]:
    """Ask the model's own feature method, where it has one, how many vectors it makes for one row."""
    owner = next((m for m in traits.model.modules() if hasattr(m, f"get_{kind}_features")), None)
    if owner is None:
        return []
    method = getattr(owner, f"get_{kind}_features")
    names = inspect.signature(method).parameters
    try:
        features = method(**{name: value for name, value in call.items() if name in names})
        features = getattr(features, "pooler_output", features)
        pieces = [features] if isinstance(features, torch.Tensor) else features
        return [sum(piece.numel() // piece.shape[-1] for piece in pieces) // batch]
    except Exception:  # the method may want more than the forward pass does; the error of that pass tells the count
        return []
