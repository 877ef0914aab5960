"""The plan of an eager check: every scenario, with the likeliest faults first."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from rewriter.checker.calls import Call
from rewriter.checker.numbers import HALF
from rewriter.checker.plan import actions, decoding, options, own_calls, variations
from rewriter.checker.plan import sequences as seq
from rewriter.checker.plan.bad_calls import bad_calls
from rewriter.checker.plan.profile import ModelProfile
from rewriter.checker.steps import Action, Change, Needs, Scenario, Step

_MOST_VARIED = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    profile: ModelProfile
    explore: bool
    """Go beyond the calls that were given."""
    brief: bool
    """Keep the core steps alone."""

    def scenarios(self) -> Iterator[Scenario]:
        for scenario in itertools.chain(self._inputs(), self._training(), self._precisions(), self._handling()):
            if steps := [step for step in scenario.steps if step.core or not self.brief]:
                yield dataclasses.replace(scenario, steps=steps)

    def _inputs(self) -> Iterator[Scenario]:
        profile = self.profile
        if profile.precision in HALF:  # first, since float32 shows whether both models do the same arithmetic
            yield self._converted(torch.float32)
        if profile.given:
            yield Scenario("given calls", self._given())
            if self.explore and len(profile.given) > 1 and not self.brief:
                yield Scenario("given calls", self._given()[::-1])
        else:
            yield Scenario("sizes", own_calls.sizes(profile))
            yield Scenario("padding", own_calls.padding(profile))
            yield Scenario("positions", own_calls.positions(profile))
            for limit in profile.limits:
                yield from (Scenario("limits", steps) for steps in own_calls.around(profile, limit))
            yield Scenario("values", own_calls.tokens(profile))
        if self.explore:
            for call in self._varied():
                yield Scenario("values", [Step("an ordinary call", call), *self._variations(call)])
            yield Scenario("options", options.options(profile, self._padded))
            yield Scenario("rejections", bad_calls(profile, self._padded))
            yield Scenario("cached decoding", decoding.cached_decoding(profile, self._named))
            yield Scenario("generate", decoding.generation(profile, self._named), (torch.nn.Module.eval,))
        if profile.shared_weights:
            steps = [*self._sample(), *self._decoding()]
            yield Scenario("other weights", [] if self.brief else steps, (self._perturb,))
            yield Scenario("other weights", self._changed_midway(self._perturb, "a change of weights"))

    def _training(self) -> Iterator[Scenario]:
        profile = self.profile
        backward = partial(actions.backward, profile.shared_weights)
        sample = [*self._sample(), *(options.labelled(profile, self._padded) if self.explore else ())]
        edges = [step for call in self._varied() for step in self._variations(call, sizes=False) if self.explore]
        first = [dataclasses.replace(step, core=not index) for index, step in enumerate(sample)]
        yield Scenario("gradients", _with(backward, first, needs="original"))
        yield Scenario("gradients", _with(backward, edges, needs="original"))
        state = [Step("the state afterwards", Call(), actions.saved_state, True)] if profile.shared_weights else []
        back = Step("evaluation after training", profile.base, partial(actions.after, torch.nn.Module.eval), True)
        repeats = [Step(f"draw {n + 2}", profile.base) for n in range(8)]  # a skipped layer is a rare draw
        steps = [*first, *repeats, *_with(backward, sample[:3], needs="original", core=False), *state, back]
        yield Scenario("training mode", steps, (torch.nn.Module.train,))
        if any(module.training for module in profile.original.modules()):
            yield Scenario("evaluation mode", first, (torch.nn.Module.eval,))
        if getattr(profile.original, "supports_gradient_checkpointing", False) and profile.shared_weights:
            changes = (torch.nn.Module.train, lambda model: model.gradient_checkpointing_enable())
            yield Scenario("gradient checkpointing", _with(backward, sample[:1], "original", False), changes)

    def _precisions(self) -> Iterator[Scenario]:
        profile = self.profile
        for dtype in (torch.bfloat16, torch.float16, torch.float64):
            if dtype != profile.precision and not (self.brief and dtype == torch.float64):
                yield self._converted(dtype)
        if profile.precision != torch.float32:
            return
        # What a first call has cached must follow the conversion.
        warm = self._changed_midway(partial(actions.convert, torch.bfloat16), "a conversion", torch.bfloat16)
        yield Scenario("bfloat16", warm, precision=torch.bfloat16)
        mixed = _with(actions.autocast, self._sample()[:2], needs="original", core=False)
        yield Scenario("autocast", mixed, (self._perturb,), torch.bfloat16)
        if self.explore:
            calls = [call.cast(torch.float16) for call in self._varied()]
            calls += [call.map(lambda t: t * 1e4 if t.is_floating_point() else t) for call in calls]
            for strength in (1, 300):
                changes = (partial(self._perturb, strength=strength), partial(actions.convert, torch.float16))
                steps = [Step("values that overflow", call, needs="original") for call in calls]
                yield Scenario("float16", steps, changes, torch.float16, only_if_identical=True)

    def _handling(self) -> Iterator[Scenario]:
        profile, model = self.profile, self.profile.original
        if not profile.shared_weights and any(True for _ in model.parameters()):
            return
        steps = [Step("the saved state", Call(), actions.saved_state, core=True)]
        if not hasattr(model, "save_pretrained") or not hasattr(type(model), "main_input_name"):
            yield Scenario("save and load", steps)
            return
        as_original = partial(actions.reload, type(model))
        steps.append(Step("loaded as the original's class", profile.base, as_original, core=True, needs="original"))
        # Far positions show what a fresh load left unset. A class that was made for one instance may not load.
        far = [step for step in self._sample() if step.label.startswith("positions")][:3]
        steps += _with(partial(actions.reload, None), [Step("an ordinary call", profile.base), *far], "both", False)
        yield Scenario("save and load", steps)
        if type(model) is not profile.rewritten_class:
            halved = [dataclasses.replace(step, call=step.call.cast(torch.bfloat16)) for step in steps[2:]]
            action = partial(actions.reload, None, dtype=torch.bfloat16)
            yield Scenario("save and load", _with(action, halved, "both"), precision=torch.bfloat16)
        if self.explore:
            yield from self._reconfigured()

    def _reconfigured(self) -> Iterator[Scenario]:
        """Yield scenarios that change the fields of a built model which transformers itself changes."""
        profile = self.profile
        calls = [self._padded, *(step.call for step in options.labelled(profile, self._padded))]
        changes: dict[str, Change] = {"eager attention": actions.use_eager_attention}
        if (ids := seq.tokens_of(self._padded)) is not None:
            changes["a new pad_token_id"] = partial(actions.set_field, "pad_token_id", int(ids[0, -1]))
            changes["a larger vocabulary"] = actions.grow_vocabulary
        if profile.traits.takes("labels"):
            changes["a new problem_type"] = partial(actions.set_field, "problem_type", "multi_label_classification")
        for label, change in changes.items():
            steps = [Step(label, call, needs="original") for call in calls]
            if change is actions.use_eager_attention:
                steps = [dataclasses.replace(s, label=f"{s.label}, {label}", core=False) for s in self._sample()]
                steps.append(Step(label, self._padded.given(output_attentions=True), needs="original"))
            yield Scenario("changed configuration", steps, (self._perturb, change))

    def _converted(self, dtype: torch.dtype) -> Scenario:
        sample = self._sample() if dtype != torch.float64 else self._sample()[:2]
        steps = [*sample, *self._decoding()[: None if dtype == torch.bfloat16 else 1]]
        # An operator that lacks the type is no rejection worth keeping.
        steps = [
            dataclasses.replace(
                step, call=step.call.cast(dtype), core=not index or step.label == own_calls.WIDE_GAPS, needs="original"
            )
            for index, step in enumerate(steps)
        ]
        convert = partial(actions.convert, dtype)
        changes = (convert,) if self.brief or self.profile.precision in HALF else (self._perturb, convert)
        return Scenario(str(dtype).removeprefix("torch."), steps, changes, dtype)

    def _changed_midway(self, change: Change, label: str, dtype: torch.dtype | None = None) -> list[Step]:
        # Below every limit: a model may round a table that it grew for a long call, and another work it out anew.
        base = self.profile.make(length=3) if self.profile.inputs else self.profile.base
        later = Step(f"a call after {label}", base.cast(dtype) if dtype else base, partial(actions.after, change))
        return [Step("an ordinary call", base), later]

    def _perturb(self, model: torch.nn.Module, strength: float = 1.0) -> None:
        actions.perturb_weights(self.profile.shared_weights, model, strength)

    def _given(self) -> list[Step]:
        return [Step(f"call {index}", call, core=True) for index, call in enumerate(self.profile.given)]

    def _sample(self) -> list[Step]:
        """Return a few calls of each kind, to repeat in other states of the model."""
        profile = self.profile
        if profile.given:
            return self._given()
        steps = [Step("an ordinary call", profile.base), *(s for s in own_calls.padding(profile) if s.core)]
        steps += [step for step in own_calls.padding(profile) if step.label == "a fully masked row"]
        steps += [Step("batch 1, length 1", profile.make(1, 1)), Step("batch 3, length 40", profile.make(3, 40))]
        steps += [step for step in own_calls.positions(profile) if step.core]
        for limit in profile.limits:
            if seq.takes_positions(profile):
                ends = (limit + 1, 2 * limit + 3, limit + 2, limit, limit - 1)
                steps += [Step(f"positions up to {end}", seq.ending_at(profile, end)) for end in ends]
            if limit <= 64:
                steps += [Step(f"length {end}", seq.of_length(profile, end)) for end in (limit + 1, limit)]
        return [*steps, Step("the first call again", profile.base)]

    def _decoding(self) -> list[Step]:
        return list(decoding.cached_decoding(self.profile, self._named, 64)) if self.explore else []

    def _varied(self) -> list[Call]:
        """Return the calls whose values are varied."""
        calls = list(self.profile.given[:_MOST_VARIED]) or [self.profile.base]
        embeddings = options.embedded(self.profile, self._named)
        return calls if embeddings is None else [*calls, embeddings]

    def _variations(self, call: Call, sizes: bool = True) -> Iterator[Step]:
        if self.brief:
            return
        is_given = any(call is given for given in self.profile.given)
        yield from variations.other_values(call, self.profile.limits, floats_only=not is_given)
        if is_given and sizes:
            yield from variations.other_flags(call)
            yield from variations.other_sizes(call, self.profile.limits)

    @property
    def _named(self) -> Call:
        """Return the ordinary call, with keywords where the model follows the conventions of transformers."""
        base = self.profile.base
        return base.by_name(self.profile.original) if self.profile.traits.takes("input_ids") else base

    @property
    def _padded(self) -> Call:
        return seq.padded(self.profile, self._named, right=(0, 3))


def _with(action: Action, steps: Iterable[Step], needs: Needs, core: bool | None = None) -> list[Step]:
    return [
        dataclasses.replace(step, action=action, needs=needs, core=step.core if core is None else core)
        for step in steps
    ]
