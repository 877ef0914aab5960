"""The model types of the installed transformers, and the classes that stand for each."""

from __future__ import annotations

import functools
import re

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


def head_of(name: str) -> str:
    """Return the end of a class's name that tells its head, such as `ForCausalLM`. A base model has none."""
    found = re.search(r"(?<=.)(?:For[A-Z]\w*|(?:With)?LMHead\w*|With[A-Z]\w*)$", name)
    head = found[0] if found else ""
    return "ForCausalLM" if head == "LMHeadModel" else head


def with_same_head(model_type: str, names: list[str]) -> list[str]:
    """Find the classes of a model type that have the head of one of `names`, which transformers need not know."""
    tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    entries = [table[model_type] for table in tables if model_type in table]
    known = [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
    return [name for wanted in names for name in known if head_of(name) == head_of(wanted)]
