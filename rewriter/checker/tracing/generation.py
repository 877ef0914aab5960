"""The target `generate`: one program for the prompt and one for each later token serve three requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rewriter.checker.blame import blame, summary
from rewriter.checker.calls import Call
from rewriter.checker.numbers import OTHER_RUNTIME, TRACED, compare, leaves_of
from rewriter.checker.results import TracerResult
from rewriter.checker.steps import Change
from rewriter.checker.tracing.flat import Flat
from rewriter.checker.tracing.tracers import TRACERS, Program, Session
from rewriter.models.cloning import clone

_NEW_TOKENS = 4
_REQUESTS = ((2, 9, 30), (3, 5, 10), (2, 12, -_NEW_TOKENS - 1))
"""For each request the batch size, the length, and how far past the model's RoPE limit the prompt ends."""


@dataclasses.dataclass(frozen=True)
class _Request:
    tokens: torch.Tensor
    """The prompt, and the tokens that follow it."""
    positions: torch.Tensor

    def steps(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        sizes = [self.tokens.shape[1] - _NEW_TOKENS, *[1] * _NEW_TOKENS]
        for tokens, positions in zip(self.tokens.split(sizes, 1), self.positions.split(sizes, 1), strict=True):
            yield tokens.contiguous(), positions.contiguous()

    def logits(self, prefill: Program, decode: Program) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        cache: list[torch.Tensor] = []
        for step in self.steps():
            logits, *cache = (decode if cache else prefill)(*step, *cache)
            found.append(logits)
        return found


class _Step(torch.nn.Module):
    """One call of a language model, with the keys and the values of its cache as tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        length = tokens.shape[1] + (past[0].shape[-2] if past else 0)
        arguments = {"position_ids": positions, "attention_mask": tokens.new_ones(tokens.shape[0], length)}
        logits = self.model(tokens, past_key_values=cache, use_cache=True, **arguments).logits
        return logits[:, -1], *(tensor for layer in cache for tensor in layer[:2])


@dataclasses.dataclass(frozen=True)
class GenerationJob:
    reference: torch.nn.Module
    model: torch.nn.Module
    changes: Sequence[Change]
    vocabulary: int
    rope_limit: int | None

    def __call__(self) -> TracerResult:
        """Compare each request's logits with those of an unused original, or of one that had the same requests."""
        with torch.no_grad():
            try:
                requests, served = list(self._requests()), self._copy(self.reference)
                in_order = [request.logits(served, served) for request in requests]
                alone = [request.logits(fresh := self._copy(self.reference), fresh) for request in requests]
            except Exception as error:
                reason = f"it is no decoder with a cache of keys and values alone: {summary(error)}"
                return TracerResult("not run", reason)
            has_onnx = not TRACERS["onnx"].missing_package
            tolerances = {"export": TRACED, "onnx": OTHER_RUNTIME} if has_onnx else {"export": TRACED}
            difference = 0.0
            for name, tolerance in tolerances.items():
                try:
                    programs = self._traced(TRACERS[name].trace, requests[-1])
                    results = [request.logits(*programs) for request in requests]
                except Exception as error:
                    return TracerResult("fails", f"{name}: {summary(error)}", blame(error))
                for number, got in enumerate(results):
                    wanted = [leaves_of(logits[number], "logits") for logits in (alone, in_order)]
                    verdicts = [compare(expected, leaves_of(got, "logits"), tolerance) for expected in wanted]
                    if all(verdict.fault for verdict in verdicts):
                        return TracerResult("wrong", f"{name}, request {number}: {verdicts[0].fault}")
                    difference = max(difference, min(verdict.difference for verdict in verdicts))
        note = "" if has_onnx else "export alone: onnxruntime is not installed"
        return TracerResult("ok", note, difference=difference)

    def _requests(self) -> Iterator[_Request]:
        generator = torch.Generator().manual_seed(0)
        device = next(self.reference.parameters()).device
        for batch, length, beyond in _REQUESTS:
            start = max(0, self.rope_limit + beyond - length) if self.rope_limit else 0
            tokens = torch.randint(self.vocabulary, (batch, length + _NEW_TOKENS), generator=generator)
            positions = torch.arange(start, start + length + _NEW_TOKENS).repeat(batch, 1)
            yield _Request(tokens.to(device), positions.to(device))

    def _traced(self, trace: Callable[[Flat, Any, Session], Program], example: _Request) -> list[Program]:
        """Return the programs for the prompt and for a later token. Each has a model of its own, as when saved."""
        first, second, *_ = example.steps()
        _, *cache = self._copy(self.reference)(*first)
        calls = [Call(first), Call((*second, *cache))]
        return [trace(Flat(self._copy(self.model), c), c.fresh().tensors, Session(pins_ones=True)) for c in calls]

    def _copy(self, model: torch.nn.Module) -> _Step:
        copy = clone(model).float()
        for change in self.changes:
            change(copy)
        return _Step(copy)
