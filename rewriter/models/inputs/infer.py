"""Find a way to call a model, by trying the layouts that its signature allows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from rewriter.errors import UsageError
from rewriter.models.cloning import clone
from rewriter.models.failures import one_line
from rewriter.models.inputs import placeholders
from rewriter.models.inputs.images import image_parts
from rewriter.models.inputs.layers import first_layer_parts
from rewriter.models.inputs.signals import audio_parts, series_parts
from rewriter.models.inputs.text import decoder_parts, text_parts
from rewriter.models.inputs.traits import Draw, Keywords, Part, Traits

BATCH, LENGTH = 2, 12


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A recipe for valid calls of any size."""

    traits: Traits
    parts: tuple[Part, ...]
    kind: str = ""
    """What the model gets beside text: `image`, `audio` or nothing."""
    placeholders: int = 0
    left_out: str = ""
    """What the signature offers, and no layout could supply."""
    batch: int = BATCH
    length: int = LENGTH
    fixed: tuple[tuple[str, object], ...] = ()
    """Options without which the model does not run."""

    def make(self, batch: int = 0, length: int = 0, seed: int = 0, turned: bool = False) -> Keywords:
        draw = Draw(batch or self.batch, length or self.length, torch.Generator().manual_seed(seed), turned)
        call: Keywords = {}
        for part in self.parts:
            call.update(part(draw))
        if self.placeholders:
            call = placeholders.with_placeholders(self.traits, call, self.kind, self.placeholders)
        weight = next((p for p in self.traits.model.parameters() if p.is_floating_point()), torch.zeros(()))
        return {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in call.items()
            if self.traits.takes(name) or (name == "input_ids" and self.traits.takes_any_keyword)
        } | dict(self.fixed)


def infer_inputs(model: torch.nn.Module) -> Inputs:
    """Return the richest recipe that the model accepts. The model and the random state stay as they were."""
    traits = Traits(model)
    errors: list[Exception] = []
    probe = Traits(clone(model, share_weights=True).eval())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for recipe in _recipes(traits):
            if found := _fitted(recipe, probe, errors):
                return found
    # Attempts that get further fail later; the first one is the most likely layout.
    reason = f" ({one_line(errors[0], 160)})" if errors else ""
    names = ", ".join(traits.required or list(traits.parameters)[:3])
    error = UsageError(f"cannot work out inputs for {type(model).__name__}.forward({names}){reason}; pass calls")
    raise error from (errors[0] if errors else None)


def _recipes(traits: Traits) -> Iterator[Inputs]:
    """Yield the layouts that the signature allows, the richest first."""
    texts = list(text_parts(traits)) if traits.takes("input_ids") else []
    decoders = list(decoder_parts(traits))
    media = {"image": list(image_parts(traits)), "audio": list(audio_parts(traits))}
    offered = next((kind for kind, parts in media.items() if parts), "")
    if media["image"] and media["audio"] and texts:
        for image, audio in itertools.product(media["image"][:1], media["audio"]):
            if not placeholders.placeholder(traits, "image"):
                yield Inputs(traits, (image, audio, texts[0]), "image")
    for kind, parts in media.items():
        # A speech model that also takes text takes one or the other.
        chosen = [*texts[: 3 if traits.takes("bbox") else 1], None]
        for text, decoder, part in itertools.product(chosen, decoders, parts):
            if text is not None or traits.main != "input_ids" or not texts:
                yield Inputs(traits, (part, decoder) if text is None else (part, text, decoder), kind)
    for text, decoder in itertools.product(texts, decoders):
        yield Inputs(traits, (text, decoder), left_out=offered)
    for part in (*series_parts(traits), *first_layer_parts(traits)):
        yield Inputs(traits, (part,))
    for text in texts[:1]:
        yield Inputs(traits, (text, decoders[0]), left_out=offered, fixed=(("use_cache", False),))
        yield Inputs(traits, (text, decoders[0]), left_out=offered, batch=1)


def _fitted(recipe: Inputs, probe: Traits, errors: list[Exception]) -> Inputs | None:
    """Return the recipe, with the number of placeholders that it needs, if the model runs on it."""
    counts = [0]
    try:
        call = recipe.make()
    except Exception as error:  # a field that has the usual name and another meaning
        errors.append(error)
        return None
    if "input_ids" in call and placeholders.placeholder(probe, recipe.kind) is not None:
        counts = placeholders.count_features(probe, call, recipe.kind, recipe.batch) or [1]
        counts += probe.settings("num_query_tokens latent_query_num")
    for count in counts:
        trial = dataclasses.replace(recipe, placeholders=count)
        try:
            probe.model(**trial.make())
            return trial
        except Exception as error:
            errors.append(error)
            if count and count == counts[0]:
                counts += [n for n in placeholders.counts_named_in(error, recipe.batch) if n not in counts]
    return None
