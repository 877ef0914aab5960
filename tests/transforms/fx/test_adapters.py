"""The adapters library under the tracer of transformers 4."""

import inspect

import pytest
import torch

import rewriter
from rewriter.runtime import Untraceable

pytestmark = pytest.mark.releases
adapters = pytest.importorskip("adapters")


@pytest.fixture(autouse=True)
def torch_as_it_was(monkeypatch):
    """HFTracer leaves its wrappers in torch when a trace fails."""
    from transformers.utils.fx import HFTracer

    for name in HFTracer._TORCH_METHODS_TO_PATCH:
        monkeypatch.setattr(torch, name, getattr(torch, name))


def build(head, *kinds):
    from transformers import RobertaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = adapters.RobertaAdapterModel(RobertaConfig(vocab_size=50, **sizes))
    names = [f"task{index}" for index in range(len(kinds))]
    for name, kind in zip(names, kinds, strict=True):
        model.add_adapter(name, config=kind)
    getattr(model, f"add_{head}_head")(names[-1])
    model.set_active_adapters(adapters.composition.Stack(*names))
    for name, weight in model.eval().named_parameters():
        if ".adapters." in name or ".loras." in name:
            torch.nn.init.normal_(weight)  # A fresh adapter changes almost nothing, so a skipped one would not show.
    return model


def trace(model, *names):
    from transformers.utils.fx import HFTracer

    concrete = {name: None for name in inspect.signature(model.forward).parameters if name not in names}
    return torch.fx.GraphModule(model, HFTracer().trace(model, concrete_args=concrete))


def test_the_stock_model_does_not_trace():
    with pytest.raises(ValueError, match="co_varnames is too small"):
        trace(build("qa", "houlsby"), "input_ids", "attention_mask")


@pytest.mark.parametrize(
    "head, kinds, is_plain",
    [
        ("qa", ["houlsby"], False),
        ("classification", ["lora"], False),
        ("tagging", ["houlsby", "houlsby"], False),
        ("classification", ["houlsby", "lora"], True),
    ],
)
def test_a_rewritten_model_traces_with_its_head(head, kinds, is_plain):
    model = build(head, *kinds)
    calls = [
        {"input_ids": torch.randint(3, 50, size), "attention_mask": torch.ones(size, dtype=torch.long).tril(3)}
        for size in [(2, 6), (3, 9), (1, 4)]
    ]
    wanted = [dict(model(**call)) for call in calls]
    rewriter.rewrite(model, target="fx")
    traced = torch.fx.symbolic_trace(model) if is_plain else trace(model, *calls[0])
    for call, outputs in zip(calls, wanted, strict=True):
        torch.testing.assert_close(traced(**call), outputs, rtol=0, atol=1e-6)
        torch.testing.assert_close(dict(model(**call)), outputs, rtol=0, atol=0)


def test_a_head_name_traced_as_a_tensor_is_named():
    model = rewriter.rewrite(build("qa", "houlsby"), target="fx")
    with pytest.raises(Untraceable, match="argument `head` is traced as a tensor.*concrete_args"):
        trace(model, "input_ids", "attention_mask", "head")
