"""Branches, checks, loops and scalars come out as plain PyTorch for export, with the original's numbers."""

import pytest
import torch
from support.replay import assert_same, assert_same_gradients

import rewriter
from rewriter.engine.rule import Example

LAYER = "self.dense = nn.Linear(4, 4)"
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
CALLS = [(X,), (-X * 3,), (X.abs() * 0.1,), (X * 2 + 1,)]

# The body of `forward`, and a piece of the text that it must become.
FORMS = {
    "cheap arms": ("if x.max() > 2:\n    x = -x\nreturn x", "torch.where(x.max() > 2, -x, x)"),
    "dtype from the test": (
        "if x.dtype == torch.float32 and x.max() > 2:\n    bound = 1.5\n    x = x.clamp(-bound, bound)\nreturn x",
        "torch.where(x.max() > 2, x.clamp(-bound, bound), x)",
    ),
    "arm with an undefined gradient": ("if x.min() > 0:\n    x = x.sqrt()\nreturn x", "torch.cond("),
    "arm that would broadcast": ("y = x[:1]\nif x.min() > 0:\n    y = y + x[1:2]\nreturn y", "torch.cond("),
    "elif": (
        "if x.max() > 4:\n    x = self.dense(x)\nelif 0 < x.mean() < 0.5:\n    x = x.sin()\nreturn x",
        "(0 < x.mean()) & (x.mean() < 0.5)",
    ),
    "operand that may fail": (
        "i = (x * 2).long()[0]\nif i.abs().max() < 3 and x[i].sum() > 0:\n    x = self.dense(x)\nreturn x",
        "torch.cond(",
    ),
    "tensor and number in one test": (
        "n = (x > 0).sum().item()\nif n > 5 and x.max() > 1:\n    x = self.dense(x)\nreturn x",
        "torch.full((), n > 5)",
    ),
    "unbacked number in an arm": (
        "peak = x.max().item()\nif peak > 1:\n    x = self.dense(x) / peak\nreturn x",
        "peak = peak.item()",
    ),
    "math in an arm": (
        "n = (x > 0).sum().item()\nk = 1.0\nif n > 6:\n    k = 1.0 + math.ceil(math.log2(n))\nreturn x * k",
        ".log2()",
    ),
    "change in place": ("y = x * 2\nz = y\nif x.sum() > 0:\n    y += 1\nreturn y + z", "y.copy_("),
    "early return": ("if x.sum() < 0:\n    return x\nreturn self.dense(x)", "return torch.cond("),
    "break after work": (
        "for _ in range(3):\n    if x.max() > 3:\n        x = x - 1\n        break\n    x = x * 2\nreturn x",
        "running",
    ),
    "while with a counter and a break": (
        "n = 0\nwhile True:\n    x = x / 2\n    n += 1\n    if x.norm() < 1 or n >= 3:\n        break\nreturn x * n",
        "torch.while_loop(",
    ),
}


def rewritten(example, define, **options):
    text, findings = rewriter.rewrite_source(example.source(), **options)
    models = []
    for source in (example.source(), text):
        torch.manual_seed(0)
        models.append(define(source).Model().eval())
    assert not [finding for finding in findings if finding.remains]
    return text, *models


@pytest.mark.parametrize("name", FORMS)
def test_the_form_is_plain_and_exports(name, define):
    body, expected = FORMS[name]
    text, original, model = rewritten(Example(body, LAYER), define, target="export")
    assert expected in text and "rewriter" not in text
    assert_same(original, model, CALLS, ("eager", "export"))
    assert_same_gradients(original, model, CALLS)


def test_an_arm_that_indexes_a_selection_takes_the_next_tier(define):
    body = "found = (x[0] > 0).nonzero()[:, 0]\nif found.numel() > 0:\n    x = x + found[0]\nreturn x"
    _, original, model = rewritten(Example(body), define, target="export")
    assert_same(original, model, CALLS, ("eager", "export"))


def test_a_class_loss_over_a_selection_in_an_arm_exports(define):
    body = (
        "rows, y = x[:, 0] > 0, self.dense(x)\nif x.sum() > 0:\n"
        "    y = y + F.cross_entropy(y[rows], x.argmax(1)[rows])\nreturn y"
    )
    _, original, model = rewritten(Example(body, LAYER), define, target="export")
    program = torch.export.export(model, CALLS[0]).module()  # With gradients on, as by default.
    for call in CALLS:
        torch.testing.assert_close(program(*call), original(*call), equal_nan=True)


def test_a_literal_in_an_arm_decomposes_for_onnx(define):
    body = "if x.sum() > 0:\n    x = self.dense(x) + torch.tensor([1.0, 2, 3, 4])\nreturn x"
    _, original, model = rewritten(Example(body, LAYER), define, target="onnx")
    assert_same(original, model, CALLS, ("decomposed",))


def test_the_size_of_a_selection_is_checked_as_a_sum(define):
    body = "mask = x > 100\nif x[mask].numel() != 0:\n    raise ValueError('too large')\nreturn x + 1"
    text, original, model = rewritten(Example(body), define, plain=True)
    assert "torch._assert_async(mask.sum()" in text
    rejected = {"bad_calls": [(X * 1000,)], "traced_errors": [RuntimeError("too large")]}
    assert_same(original, model, CALLS, ("eager", "onegraph", "export"), **rejected)


def test_plain_refuses_what_needs_the_emulator():
    source = Example("return torch.from_numpy(np.abs(x.detach().numpy()))").source()
    text, findings = rewriter.rewrite_source(source, plain=True)
    assert text == source and [finding.status for finding in findings] == ["refused"]
    assert "emulated" in [finding.tier for finding in rewriter.rewrite_source(source).findings]


def test_a_file_that_imports_torch_only_for_type_checks_gains_the_import(define):
    head = "from typing import TYPE_CHECKING\nfrom torch import nn\n\nif TYPE_CHECKING:\n    import torch\n\n\n"
    source = (
        head + "class Model(nn.Module):\n    def forward(self, x):\n        print('called')\n        return x + 1\n"
    )
    text = rewriter.rewrite_source(source, target="compile").text
    assert "torch.compiler" in text and define(text).Model()(torch.ones(1)) == 2


def test_many_early_returns_are_lowered_to_a_depth_that_does_not_grow(define):
    steps = [f"if x.sum() > {20 - step}:\n    return x + {step}\nx = x * 2\n" for step in range(8)]
    source = Example("".join(steps) + "return -x").source()
    text = rewriter.rewrite_source(source).text
    assert max(len(line) - len(line.lstrip()) for line in text.split("\n")) <= 28
    calls = [(torch.full((3, 4), value),) for value in (2.0, 0.5, 0.05, 0.01, -1.0)]
    assert_same(define(source).Model(), define(text).Model(), calls, ("eager", "export"))
