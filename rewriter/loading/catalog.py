"""The model types of the installed transformers, and the classes that stand for each."""

from __future__ import annotations

import functools

from transformers.models.auto import modeling_auto

# In order of preference: the head that users of an architecture most often load comes first.
_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_MAPPING_NAMES",
)


@functools.cache
def model_types() -> dict[str, tuple[str, ...]]:
    """Map each model type to the names of its classes, the preferred one first."""
    found: dict[str, dict[str, None]] = {}
    for head in _HEADS:
        for model_type, names in getattr(modeling_auto, head, {}).items():
            found.setdefault(model_type, {}).update(dict.fromkeys([names] if isinstance(names, str) else names))
    return {model_type: tuple(names) for model_type, names in sorted(found.items())}
