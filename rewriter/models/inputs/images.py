"""Images and videos, in each layout that a forward signature can ask for."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.models.inputs.traits import Draw, Keywords, Part, Traits

IMAGE_ARGUMENTS = ("pixel_values", "pixel_values_videos", "flattened_patches", "image_patches", "pixel_values_images")
_VISION = "vision visual image backbone encoder"


def image_parts(traits: Traits) -> Iterator[Part]:
    """Yield each image layout that the signature may mean, the likeliest first."""
    name = next((name for name in IMAGE_ARGUMENTS if traits.takes(name)), None)
    if name is None and traits.takes("grid_thw"):  # a vision tower on its own
        name = next(iter(traits.parameters))
    if name is None:
        return
    channels = traits.setting("num_channels in_channels in_chans", 3, _VISION)
    channels = channels if isinstance(channels, int) else 3
    patch = _pair(traits.setting("patch_size spatial_patch_size", 16, _VISION))[0]
    sizes = [_pair(size) for size in traits.settings("image_size crop_size img_size", _VISION)[:2]]
    sizes = sizes or ([(96, 96), (256, 256)] if traits.setting("backbone_config") else [(64, 64), (224, 224)])
    if grid := next((n for n in traits.parameters if n.endswith(("grid_thw", "grid_hw", "grid_hws"))), None):
        yield from _gridded(traits, name, grid, channels, patch)
    if any(map(traits.takes, ("spatial_shapes", "image_position_ids", "pixel_position_ids"))):
        yield functools.partial(_patch_rows, traits, name, channels * patch * patch)
    frames = traits.setting("num_frames frames_per_clip", None, _VISION)
    for size in sizes:
        leads = [(), (1,), (2,), (3,), (1, traits.setting("max_num_tiles", 3, _VISION))]
        for lead in [(frames,), *leads] if frames else leads:
            for with_sizes in (False, True) if traits.takes("image_sizes") else (False,):
                yield functools.partial(_whole, traits, name, (*lead, channels, *size), with_sizes)
    if name in ("flattened_patches", "image_patches"):
        yield functools.partial(_numbered_patches, name, traits.setting("patch_embed_hidden_size", 768))
        yield functools.partial(_numbered_patches, name, channels * patch * patch - 2)
    if name == "pixel_values" and traits.takes("image_patches"):
        yield lambda draw: {name: draw.normal(draw.batch, 4, channels * patch * patch)}


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = list(size.values())
    return (size, size) if isinstance(size, int) else (size[-2 if len(size) > 1 else 0], size[-1])


def _whole(traits: Traits, name: str, shape: tuple[int, ...], with_sizes: bool, draw: Draw) -> Keywords:
    made = {name: draw.normal(draw.batch, *shape)}
    if with_sizes:
        made["image_sizes"] = draw.rows(*shape[-2:])
    if traits.takes("aspect_ratio_ids"):
        made.update(aspect_ratio_ids=draw.ones(draw.batch, 1), aspect_ratio_mask=draw.ones(draw.batch, *shape[:-3]))
    if traits.takes("pixel_attention_mask") and len(shape) == 4:
        made["pixel_attention_mask"] = draw.ones(draw.batch, shape[0], *shape[-2:]).bool()
    if traits.takes("image_attention_mask") and len(shape) == 4:
        made["image_attention_mask"] = draw.ones(draw.batch, draw.length, shape[0])
    for other in traits.required:
        if (other.endswith("pixel_values") and other != name) or other.endswith("_masks"):
            made[other] = draw.normal(draw.batch, *shape)
        elif other.endswith("_input_ids"):  # a second text, such as a prompt for the vision side
            made[other] = draw.integers(5, 24, draw.batch, 4)
    return made


def _gridded(traits: Traits, name: str, grid: str, channels: int, patch: int) -> Iterator[Part]:
    """Yield layouts with the patches of all images in one list, and the rows and columns of each image beside it."""
    frames = traits.setting("temporal_patch_size patch_temporal", 1, _VISION)
    merge = _pair(traits.setting("spatial_merge_size merge_size merge_kernel_size", 2, _VISION))[0]

    def make(shape: tuple[int, ...], lead: tuple[int, ...], draw: Draw) -> Keywords:
        rows, columns = (4 * merge, 2 * merge) if draw.turned else (2 * merge, 4 * merge)
        sides = (1, rows, columns) if "thw" in grid else (rows, columns)
        made = {name: draw.normal(*lead, draw.batch * rows * columns, *shape), grid: draw.rows(*sides)}
        return {**made, "image_merge_sizes": draw.rows(merge)[:, 0], "merge_sizes": draw.rows(merge)[:, 0]}

    for shape in dict.fromkeys([(channels * frames * patch**2,), (channels * patch**2,), (channels, patch, patch)]):
        yield functools.partial(make, shape, ())
    yield functools.partial(make, (channels, patch, patch), (1,))


def _patch_rows(traits: Traits, name: str, width: int, draw: Draw) -> Keywords:
    """Return one row of patches for each image, with their layout beside it."""
    side = 2 * traits.setting("pooling_kernel_size", 2, _VISION)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(-1).repeat(draw.batch, 1, 1)
    return {
        name: draw.normal(draw.batch, side * side, width),
        "spatial_shapes": draw.rows(side, side),
        "pixel_attention_mask": draw.ones(draw.batch, side * side),
        "image_position_ids": places,
        "pixel_position_ids": places,
    }


def _numbered_patches(name: str, width: int, draw: Draw) -> Keywords:
    """Return patches whose first two values are their row and column."""
    places = draw.integers(1, 4, draw.batch, draw.length, 2).float()
    patches = torch.cat([places, draw.normal(draw.batch, draw.length, width)], dim=-1)
    return {name: patches, "attention_mask": draw.ones(draw.batch, draw.length)}
