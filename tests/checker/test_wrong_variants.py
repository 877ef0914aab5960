"""Models that are wrong on purpose. The checker gets no calls: it must find each fault with inputs of its own."""

import copy
import types

import pytest
import torch
import transformers
from checker import rope_variants as rope
from torch import nn

import rewriter


def caught(original, variant, **options):
    report = rewriter.check(original, variant, **{"targets": (), **options})
    assert not report.ok, report
    return report.mismatches[0]


@pytest.mark.parametrize(
    ("original", "variant", "comparison"),
    [
        (rope.Long, rope.TablesAsBuffers, "bfloat16"),
        (rope.Long, rope.WhereOverBuffers, "bfloat16"),
        pytest.param(rope.Long, rope.CopyIntoAlias, "sizes", marks=pytest.mark.releases),
        (rope.Long, rope.LengthFromShape, "positions"),
        (rope.Long, rope.PastPlusShape, "positions"),
        (rope.Long, rope.OffByOne, "limits"),
        (rope.Long, rope.FirstRowOnly, "limits"),
        (rope.Long, rope.LastColumnOnly, "positions"),
        pytest.param(rope.Long, rope.WrongOnlyWhenDecoding, "cached decoding", marks=pytest.mark.releases),
        (rope.Long, rope.WrongOnlyWhenPacked, "positions"),
        (rope.Long, rope.WrongOnlyWhenLeftPadded, "limits"),
        (rope.Dynamic, rope.Stateless, "sizes"),
        (rope.Dynamic, rope.NeverResets, "sizes"),
        (rope.Dynamic, rope.ResetsAtTheLimit, "limits"),
        (rope.Dynamic, rope.CopyIntoBothBuffers, "bfloat16"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_rotary_variants(original, variant, comparison):
    mismatch = caught(rope.llama(original), rope.llama(variant))
    assert mismatch.module.startswith("model.rotary_emb")
    assert mismatch.comparison == comparison


@pytest.mark.parametrize(
    ("variant", "target"), [(rope.LengthInAnAttribute, "export"), (rope.RebindsBuffers, "export.strict")]
)
def test_state_that_export_loses(variant, target):
    original, patched = rope.llama(variant), rope.llama(variant)
    for model in (original, patched):
        model.model._forward_pre_hooks.clear()
    ids = torch.arange(4).repeat(2, 1)
    calls = [{"input_ids": ids, "position_ids": ids + start, "use_cache": False} for start in (0, 16, 8)]
    report = rewriter.check(original, patched, calls, targets=[target], explore=False)
    assert not report.mismatches
    assert report.tracers[0].rewritten.status == "wrong", report


def patch(module, change):
    """Replace a forward method on one instance, in the way that people do by hand: by a closure over the old one."""
    before = module.forward
    module.forward = lambda *args, **kwargs: change(module, before, *args, **kwargs)


def on_mlp(change):
    return lambda model: patch(model.model.layers[1].mlp, change)


def on_model(change):
    return lambda model: patch(model.model, change)


def scale_a_layer(model):
    model.model.layers[1].mlp.up_proj.weight.data *= 1.003


def nan_gradient(mlp, forward, x):
    return torch.where(x.abs() >= 0, forward(x), (-1 - x.abs()).sqrt())


def detached(mlp, forward, x):
    return forward(x.detach())


def extra_draw(mlp, forward, x):
    torch.rand(())
    return forward(x)


def dropout_in_training(mlp, forward, x):
    return nn.functional.dropout(forward(x), 0.01, mlp.training)


def clamped(norm, forward, x):
    return forward(x).nan_to_num()


def wrong_past_a_length(mlp, forward, x):
    return forward(x) * (1.01 if x.shape[1] == 300 else 1)


def wrong_for_one_row(mlp, forward, x):
    return forward(x) * (1.01 if len(x) == 1 else 1)


def wrong_on_the_tenth_call(mlp, forward, x):
    mlp.count = getattr(mlp, "count", 0) + 1
    return forward(x) * (1.01 if mlp.count >= 10 else 1)


def cached_by_shape(mlp, forward, x):
    return vars(mlp).setdefault("kept", {}).setdefault(x.shape, forward(x))


def frozen_weights(mlp, forward, x):
    up = vars(mlp).setdefault("kept", mlp.up_proj.weight.detach().clone()).to(x)
    up = up + (mlp.up_proj.weight - mlp.up_proj.weight.detach())
    return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * nn.functional.linear(x, up))


def assumes_right_padding(model, forward, attention_mask=None, **kwargs):
    if attention_mask is not None and attention_mask.dim() == 2:
        attention_mask = attention_mask.sort(descending=True).values
    return forward(attention_mask=attention_mask, **kwargs)


def accepts_any_token(model, forward, input_ids=None, **kwargs):
    return forward(input_ids=None if input_ids is None else input_ids.clamp(0, 49), **kwargs)


def prefers_embeddings(model, forward, input_ids=None, inputs_embeds=None, **kwargs):
    return forward(input_ids=input_ids if inputs_embeds is None else None, inputs_embeds=inputs_embeds, **kwargs)


def writes_to_its_input(model, forward, input_ids=None, **kwargs):
    output = forward(input_ids=None if input_ids is None else input_ids.clone(), **kwargs)
    if input_ids is not None:
        input_ids.zero_()
    return output


def no_hidden_states(model, forward, **kwargs):
    return forward(**{**kwargs, "output_hidden_states": False})


def norm_without_upcast(model):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))

    model.model.norm.forward = types.MethodType(forward, model.model.norm)


def float32_logits(model):
    model.lm_head.register_forward_hook(lambda module, args, output: output.float())


def persistent_buffer(model):
    model.model.register_buffer("table", torch.ones(2))


def frozen_parameter(model):
    model.model.norm.weight.requires_grad_(False)


EDITS = {
    "a 0.3% error in one layer": (scale_a_layer, "sizes"),
    "a NaN gradient through where": (on_mlp(nan_gradient), "gradients"),
    "a detached input": (on_mlp(detached), "gradients"),
    "a frozen parameter": (frozen_parameter, "gradients"),
    "an extra random draw": (on_mlp(extra_draw), "sizes"),
    "dropout in training": (on_mlp(dropout_in_training), "training mode"),
    "a swallowed NaN": (lambda model: patch(model.model.norm, clamped), "rejections"),
    "a threshold that no configuration names": (on_mlp(wrong_past_a_length), "limits"),
    "a batch of one": (on_mlp(wrong_for_one_row), "sizes"),
    "a late call": (on_mlp(wrong_on_the_tenth_call), "sizes"),
    "a stale cache": (on_mlp(cached_by_shape), "sizes"),
    "weights that were folded once": (on_mlp(frozen_weights), "other weights"),
    "right padding assumed": (on_model(assumes_right_padding), "padding"),
    "a dropped range check": (on_model(accepts_any_token), "rejections"),
    "a dropped argument check": (on_model(prefers_embeddings), "rejections"),
    "a changed argument": (on_model(writes_to_its_input), "sizes"),
    "lost hidden states": (on_model(no_hidden_states), "options"),
    "a norm in half precision": (norm_without_upcast, "bfloat16"),
    "another output type": (float32_logits, "bfloat16"),
    "a new key in the checkpoint": (persistent_buffer, "training mode"),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_of_a_language_model(name):
    edit, comparison = EDITS[name]
    original, variant = rope.llama(), rope.llama()
    edit(variant)
    assert caught(original, variant).comparison == comparison


def test_untied_weights():
    original, variant = rope.llama(tie_word_embeddings=True), rope.llama(tie_word_embeddings=True)
    variant.lm_head.weight = nn.Parameter(variant.lm_head.weight.detach().clone())
    caught(original, variant)


def test_an_ignored_attention_window():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, sliding_window=1100)
    config.use_cache = False  # the cache would give the window away
    original = transformers.MistralModel(config).eval()
    variant = copy.deepcopy(original)
    variant.config.sliding_window = None
    assert "limit 1100" in caught(original, variant).call


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, boxes):
        self.validate(boxes)
        return self.project(self.normalise(boxes))

    def validate(self, boxes):
        if (boxes.abs() > 1000).any():
            raise ValueError("a box is off the page")

    def normalise(self, boxes):
        size = boxes.abs().sum()
        return boxes / size if size > 0 else boxes


class Unchecked(Boxes):
    def validate(self, boxes):
        pass


class OtherError(Boxes):
    def validate(self, boxes):
        torch._assert_async(~(boxes.abs() > 1000).any(), "a box is off the page")


class UnguardedWhere(Boxes):
    def normalise(self, boxes):
        size = boxes.abs().sum()
        return torch.where(size > 0, boxes / size, boxes)


class SharedOutput(Boxes):
    def forward(self, boxes):
        result = super().forward(boxes)
        return vars(self).setdefault("kept", {}).setdefault(result.shape, result).copy_(result)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Unchecked, "accepts what the original rejects"),
        (OtherError, "raises RuntimeError"),
        (UnguardedWhere, "gradient of boxes is nan"),
        (SharedOutput, "changes the result of the call before it"),
    ],
)
def test_plain_modules(variant, message):
    original, other = Boxes(), variant()
    other.load_state_dict(original.state_dict())
    assert message in caught(original, other).message
