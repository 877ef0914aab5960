"""Token ids, for an encoder and for a decoder."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from rewriter.models.inputs.traits import Draw, Keywords, Part, Traits


def ordinary_tokens(traits: Traits, draw: Draw, *shape: int, below: int | None = None) -> torch.Tensor:
    """Draw random ids from the whole vocabulary, without the special tokens."""
    allowed = torch.ones(below or traits.vocabulary, dtype=torch.bool)
    special = [token for token in traits.special_tokens.values() if 0 <= token < len(allowed)]
    if len(set(special)) < len(allowed):
        allowed[special] = False
    choices = allowed.nonzero().flatten()
    return choices[draw.integers(0, len(choices), *shape)]


def text_parts(traits: Traits) -> Iterator[Part]:
    def plain(draw: Draw, *books: int, below: int | None = None) -> Keywords:
        ids = ordinary_tokens(traits, draw, draw.batch, draw.length, *books, below=below)
        return {"input_ids": ids, "attention_mask": draw.ones(draw.batch, draw.length)}

    def ended(draw: Draw) -> Keywords:  # classification heads pool at the end-of-sequence token
        made = plain(draw, below=min(traits.vocabulary, 24))
        made["input_ids"][:, -1] = traits.special_tokens.get("eos_token_id", 0) % traits.vocabulary
        return made

    def with_boxes(draw: Draw) -> Keywords:
        corner = draw.integers(0, 60, draw.batch, draw.length, 2)
        return {**plain(draw), "bbox": torch.cat([corner, corner + 20], dim=-1)}

    if traits.takes("bbox"):
        yield with_boxes
        yield lambda draw: {**plain(draw), "bbox": with_boxes(draw)["bbox"] / 100}
    yield plain
    yield ended
    for books in traits.settings("num_codebooks"):
        yield lambda draw, books=books: plain(draw, books, below=24)  # type: ignore[misc]


def decoder_parts(traits: Traits) -> Iterator[Part]:
    def length(draw: Draw) -> int:
        return min(max(draw.length // 2, 1), 24)

    if traits.takes("decoder_input_ids") and traits.setting("use_decoder_only_language_model") is not True:
        size = traits.setting("decoder_vocab_size tgt_vocab_size", traits.vocabulary)
        for below in (size, min(size, 24)):
            yield lambda draw, below=below: {  # type: ignore[misc]
                "decoder_input_ids": ordinary_tokens(traits, draw, draw.batch, length(draw), below=below)
            }
        for books in traits.settings("num_codebooks num_channels", prefer="decoder"):
            yield lambda d, n=books: {"decoder_input_ids": d.integers(2, 24, d.batch * n, length(d))}  # type: ignore[misc]
            yield lambda d, n=books: {"decoder_input_ids": d.integers(2, 24, d.batch, length(d), n)}  # type: ignore[misc]
    if traits.takes("decoder_input_values"):
        bins = traits.setting("num_mel_bins", 80)
        yield lambda draw: {"decoder_input_values": draw.normal(draw.batch, length(draw), bins)}
    yield lambda draw: {}
