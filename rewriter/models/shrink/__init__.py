"""Make a configuration small, going by the names of its fields alone."""

from __future__ import annotations

import copy
import dataclasses
from typing import Literal

from rewriter.models.shrink.counts import cap_counts, cut_extent, cut_vocabulary
from rewriter.models.shrink.depth import cut_depth
from rewriter.models.shrink.fields import Fields, is_int, nested
from rewriter.models.shrink.width import (
    collect_widths,
    common_ratio,
    divide_widths,
    join_to_text,
    keep_two_heads,
    restore_identities,
)


@dataclasses.dataclass(frozen=True)
class Cuts:
    """What to shrink. Fields depend on each other in ways that no name shows, so the builder tries several."""

    width: Literal["heads", "ratio", "keep"] = "heads"
    """`heads` keeps two heads; `ratio` divides every width alike."""
    depth: bool = True
    extent: bool = True
    """Image sizes, attention windows and position limits."""
    vocabulary: bool = True
    head_size: int | None = None
    """The largest size of a head. Rotary settings often fit one size only."""


def shrink(fields: Fields, cuts: Cuts) -> Fields:
    """Return the fields of a small model of the same architecture. Nested configurations are shrunk in step."""
    widths: dict[int, int] = {}
    if cuts.width == "heads":
        collect_widths(fields, widths, cuts.head_size)
    small = _shrink(fields, cuts, widths, common_ratio(fields))
    join_to_text(small)
    return small


def _shrink(fields: Fields, cuts: Cuts, widths: dict[int, int], ratio: int) -> Fields:
    small = copy.deepcopy(fields)
    if cuts.depth:
        cut_depth(small)
    if cuts.width == "heads":
        keep_two_heads(small, widths, cuts.head_size)
    elif cuts.width == "ratio":
        divide_widths(small, ratio)
    cap_counts(small)
    restore_identities(fields, small)
    if cuts.vocabulary:
        cut_vocabulary(small)
    if cuts.extent:
        cut_extent(small)
    for key, child in nested(fields).items():
        small[key] = _shrink(child, cuts, widths, ratio)
    side = nested(small).get("vision_config", {}).get("image_size")
    if cuts.extent and "image_grid_pinpoints" in small and is_int(side):
        small["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side]]
    return small
