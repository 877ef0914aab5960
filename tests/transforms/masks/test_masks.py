"""Shortcuts for masks that mask nothing: dropped while tracing only where the general path gives the same numbers."""

import textwrap

import pytest
import torch
from support.replay import assert_same, assert_same_gradients

import rewriter

MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

{outside}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.rate = nn.Linear(4, 4), 0.0

    def forward(self, x, mask):
{body}
"""
DROP = "def drop(mask):\n    if torch.all(mask == 1):\n        return None\n    return {}\n"
BIAS = DROP.format("(1 - mask[:, None, :].float()) * -1e4")
SAME = DROP.format("mask")
STACK = """
import torch
from torch import nn

class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.dense = kind, nn.Linear(4, 4)

    def forward(self, x, mask):
        if self.kind == "{scaled}":
            if mask is not None:
                x = (x * mask[:, :, None]).to(x.dtype)
        elif mask is not None:
            x = x + mask[:, -x.shape[1] :, None]
        return self.dense(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer("recurrent"), Layer("attention")])

    def padding(self, mask, cache_position):
        if cache_position[0] > 0 or (mask is not None and torch.all(mask == 1)):
            return None
        return mask

    def forward(self, x, mask, cache_position):
        padding = self.padding(mask, cache_position)
        for layer in self.layers:
            x = layer(x, padding if layer.kind == "recurrent" else mask)
        return x
"""
X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
ONES, PADDED = torch.ones(2, 3, dtype=torch.long), torch.tensor([[1, 1, 0], [1, 1, 1]])
CALLS = [(X, ONES), (X, PADDED), (X, ONES * 2)]

NEUTRAL = {
    "added bias": (
        BIAS,
        "bias = drop(mask)\ns = x @ x.mT\nif bias is not None:\n    s = s + bias\nreturn s.softmax(-1)",
    ),
    "in a tuple": (
        SAME + "def both(x, mask):\n    return x * 2, drop(mask)",
        "y, kept = both(x, mask)\nreturn y if kept is None else y * kept[..., None]",
    ),
    "inverted on the way": (
        SAME,
        "kept = drop(mask)\nif kept is not None:\n    kept = kept.eq(0)\n"
        "if kept is not None:\n    x = x.masked_fill(kept[..., None], -1.0)\nreturn x",
    ),
    "expanded for attention": (
        "def expanded(mask, dtype):\n    hidden = torch.tensor(1.0, dtype=dtype) - mask[:, None, :].to(dtype)\n"
        "    return hidden.masked_fill(hidden.to(torch.bool), torch.finfo(dtype).min)\n",
        "bias = None if (mask == 1).all() else expanded(mask, x.dtype)\n"
        "return F.scaled_dot_product_attention(x, x, x, attn_mask=bias)",
    ),
    "only without zeros": (
        "def drop(mask):\n    if 0 not in mask:\n        return None\n    return mask\n",
        "kept = drop(mask)\nif kept is not None:\n    x = x * kept[..., None]\nreturn x",
    ),
}
NOT_NEUTRAL = {
    "ones are added": (SAME, "kept = drop(mask)\nreturn x if kept is None else x + kept[..., None]"),
    "None means causal": (
        BIAS,
        "bias = drop(mask)\nreturn F.scaled_dot_product_attention(x, x, x, attn_mask=bias, is_causal=bias is None)",
    ),
    "None has its own path": (SAME, "kept = drop(mask)\nreturn x.tril() if kept is None else x * kept[..., None]"),
    "it is returned": (SAME, "return x, drop(mask)"),
    "it is stored": (SAME, "self.kept = drop(mask)\nreturn x"),
    "a closure reads it": (SAME, "kept = drop(mask)\nflag = lambda: kept is None\nreturn x * flag()"),
    "it is written to": (SAME, "kept = drop(mask)\nmask[0] = 0\nreturn x if kept is None else x * kept[..., None]"),
    "the arm draws": (SAME, "kept = drop(mask)\nif kept is not None:\n    torch.rand(1)\nreturn x + torch.rand(1)"),
    "the arm raises": (SAME, "if drop(mask) is not None:\n    raise ValueError\nreturn x"),
    "a mask is required": (SAME, "assert drop(mask) is not None\nreturn x"),
    "it would get a gradient": ("", "update = self.dense(x)\nif update.any():\n    x = x + update\nreturn x"),
    "the dtype would change": ("", "if not (mask == 1).all():\n    x = x * mask.double()[..., None]\nreturn x"),
}


def source(outside, body):
    return MODEL.format(outside=outside, body=textwrap.indent(body, " " * 8))


def fixed_by(findings):
    return {finding.rule for finding in findings if finding.status == "fixed"}


def pair(define, *texts):
    models = []
    for text in texts:
        torch.manual_seed(0)
        models.append(define(text).Model())
    return models


@pytest.mark.parametrize("name", NEUTRAL)
def test_a_neutral_mask_is_kept_while_tracing(name, define):
    before = source(*NEUTRAL[name])
    after, findings = rewriter.rewrite_source(before, target="export")
    assert fixed_by(findings) <= {"mask-shortcut", "mask-fill"} and not any(finding.remains for finding in findings)
    assert rewriter.rewrite_source(after, target="export").text == after
    models = pair(define, before, after)
    assert_same(*models, CALLS, ("eager", "export"))
    assert_same_gradients(*models, CALLS)


@pytest.mark.parametrize("name", NOT_NEUTRAL)
def test_a_shortcut_that_changes_the_result_stays(name):
    findings = rewriter.rewrite_source(source(*NOT_NEUTRAL[name]), target="export", plain=True).findings
    assert findings and not fixed_by(findings) & {"mask-shortcut", "mask-fill"}


def test_a_neutral_mask_is_kept_at_load_time(define):
    original, model = pair(define, *[source(*NEUTRAL["added bias"])] * 2)
    rewriter.rewrite(model)
    assert fixed_by(rewriter.report(model).findings) == {"mask-shortcut"}
    assert_same(original, model, CALLS)


def test_a_mask_is_filled_while_decoding_for_the_layers_that_get_it(define):
    before = STACK.format(scaled="recurrent")
    after = rewriter.rewrite_source(before, target="export", plain=True).text
    models = pair(define, before, after)
    assert_same(*models, [(X, mask, torch.arange(3) + past) for mask in (ONES, PADDED) for past in (0, 2)])
    assert_same(*models, [(X[:, :2], PADDED, torch.tensor([1, 2]))], ("export",))
    swapped = STACK.format(scaled="attention")
    assert rewriter.rewrite_source(swapped, target="export", plain=True).text == swapped


def test_an_export_makes_the_default_mask_of_eager_mode(define):
    before = source(
        "",
        "if mask is None and not torch.compiler.is_compiling():\n    mask = torch.ones(2, 3)\n"
        "return x.tril() if mask is None else x * mask[..., None]",
    )
    after = rewriter.rewrite_source(before, target="export").text
    assert_same(*pair(define, before, after), [(X, None)], ("eager", "export"))
    assert rewriter.rewrite_source(before, target="compile").text == before


def test_layer_drop_at_a_rate_of_zero_exports_in_training(define):
    before = source(
        "",
        "for _ in range(2):\n    if self.training:\n        draw = torch.rand([])\n"
        "        if draw < self.rate:\n            continue\n    x = F.dropout(self.dense(x))\nreturn x",
    )
    models = pair(define, before, rewriter.rewrite_source(before, target="export", plain=True).text)
    assert_same(*models, CALLS[:1], ("eager", "export"))
