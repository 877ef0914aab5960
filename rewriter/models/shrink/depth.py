"""Fewer layers, with one of each kind."""

from __future__ import annotations

import re

from rewriter.models.shrink.fields import PER_LAYER, Fields, is_int, map_ints

_DEPTH = re.compile(r"(^|_)(n_layer|layers|depth|num_blocks|layer_num|attends_per_block)$")
_DERIVED = ("out_features", "out_indices", "stage_names")  # recomputed from the rest
_LAYER_NUMBERS = re.compile(r"(_indexes|_indices|_layer_ids|_layers|_layer_idx|feature_layer)$")


def cut_depth(fields: Fields) -> None:
    """Keep at most four layers, and cut each per-layer list and layer number to match."""
    if isinstance(fields.get("depths"), (list, tuple)):  # a staged model: its layer count is the number of stages
        fields["depths"] = map_ints(fields["depths"], lambda n: min(n, 2))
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
        fields[key], last = len(layers), len(layers) - 1
        fields.update({name: [before[name][i] for i in layers] for name in per_layer})
        for name, value in fields.items():
            if _LAYER_NUMBERS.search(name) and isinstance(value, (list, tuple)) and name not in per_layer:
                fields[name] = map_ints(value, lambda n, last=last: max(-last - 1, min(n, last)))
        if special := before.get(PER_LAYER):
            fields[PER_LAYER] = {layers.index(int(i)): dict(v) for i, v in special.items() if int(i) in layers}
        if "backbone_config" not in fields:
            for name in _DERIVED:
                fields.pop(name, None)
