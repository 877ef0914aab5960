"""Runs operations, or tiny models, under `jax.jit` before and after a rewrite. Tests use `jax_process` for it."""

import copy
import tempfile

import jax
import numpy as np
import torch
import transformers
from support.models import SIZES, token_ids
from support.modules import import_text
from support.under_jax import jitted

import rewriter
from rewriter.engine.rule import Example

# One `forward` for each gap. Those of `gaps.OPERATIONS` go by its names.
OPERATIONS = {
    "fill_diagonal_": "y = x * 2\ny.fill_diagonal_(7)\nreturn y",
    "grouped_mm": "ends = (x[0, :2] > 9).int().cumsum(0, dtype=torch.int32) + self.ends\n"
    "return F.grouped_mm(x, self.experts, offs=ends)",
    "interpolate": "return F.interpolate(x[None, None], (2, 7), mode='bicubic', antialias=True)",
    "new_tensor": "return x * x.new_tensor([1, 2.5, 3, 4])",
    "scaled_dot_product_attention": "return F.scaled_dot_product_attention(x, x, x, x[:, :3].abs().tril(-1) > 0)",
    "searchsorted": "return torch.searchsorted(x.sort().values, x, right=True, out_int32=True)",
    "take_along_dim": "return x.take_along_dim(x.argsort(), 1)",
    "topk": "scores = x.flatten().sign().repeat(12)\n"
    "return torch.cat([scores.topk(2)[1], scores.topk(40).indices, torch.topk(scores, 5, largest=False)[1]])",
    "type_as": "steps = x.argsort()\nreturn steps.type_as(x[1:]) + x.gather(1, steps)",
    "vmap": "return torch.vmap(lambda i: i - 2)(x[0].argsort())",
    "keywords": "return F.linear(x, weight=self.experts[0]) + torch.arange(end=4, device=x.device)",
    "indexed slice": "return x[1:][:, x[0].argsort()]",
    "copied slice": "y = x[:2] * 2\ny.copy_(x[1:])\nreturn y",
    "written slice": "y = x * 2\nrow = y[0]\nrow[x[1] > 0] = 5\nreturn y",
    "written view": "y = x * 2\ny[0].zero_()\ny.t()[1] = 4\n"
    "y[1:].view(-1).masked_fill_(x[1:].flatten() > 0, 3)\nreturn y",
    "views of all kinds": "y = x * 2\ny.T[0] += 1\ny.reshape(-1)[5] = 9\ny.T.flatten()[6] = 8\ny.detach().mul_(3)\n"
    "torch.swapaxes(y, 0, 1).chunk(2)[1][0].zero_()\ny[x[:, 0].argmax()].ravel().add_(1)\nreturn y",
    "held views": "y = x * 2\nflat = y.view(-1)\nif x.abs().sum() > 0:\n    flat[0] = 5\n"
    "for row in y:\n    row.mul_(x[1])\nreturn y.flatten() + flat",
    "stored views": "y = x * 2\nself.flat, views = 0, {'own': y.T}\nself.flat = y.view(-1)\nself.flat[1] = 5\n"
    "views['own'][2] = 7\nrows = [y.T[i] for i in range(2)]\nrows[0].zero_()\nreturn y",
    "draws in a loop": "seen, step = x[0] * 0, x.sum().long() * 0\nwhile step < 4:\n"
    "    seen, step = torch.cat([seen[1:], torch.rand(1, device=x.device)]), step + 1\n"
    "return (seen[:, None] == seen).sum()",
    "constants": "steps = torch.arange(4)\nreturn x * SCALES + steps * len(steps.tolist())",
    "written constant": "out = torch.zeros(3, 8)\nout[:, :4] = x\nreturn out",
    "doubles": "top = (x.double() / 3).max()\nreturn (top - top.item()) * 1e12",
    "parametrization": "return self.normed(x)",
}
INIT = "self.experts = nn.Parameter(torch.randn(2, 4, 4))\nself.ends = torch.tensor([1, 3], dtype=torch.int32)"
NORMED = "self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))"
MODELS = {"mixtral": {"num_local_experts": 4}, "mistral": {"sliding_window": 3}}


def build(name, folder):
    torch.manual_seed(0)
    if name in MODELS:
        fields = SIZES | MODELS[name] | {"num_hidden_layers": 1, "num_key_value_heads": 2}
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **fields))
        return model.eval(), {
            "input_ids": token_ids(6),
            "attention_mask": (token_ids(6) > 0).long(),
            "use_cache": False,
        }
    example = Example(OPERATIONS[name], NORMED if "normed" in OPERATIONS[name] else INIT, "SCALES = torch.rand(4)")
    return import_text(example.source(), folder).Model(), (torch.randn(3, 4),)


def assert_runs(model, call, wanted):
    np.testing.assert_allclose(jitted(model, call)(call)[0], wanted, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def error_before_the_rewrite(name):
    """Check the rewritten model, and return the name of the error that the original gives, if any."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(name == "doubles"):
            model, call = build(name, folder)
            wanted = (model(**call)[0] if name in MODELS else model(*call)).numpy()
            assert_runs(rewriter.rewrite(copy.deepcopy(model)), call, wanted)
            try:
                assert_runs(model, call, wanted)
            except Exception as error:
                return type(error).__name__
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
