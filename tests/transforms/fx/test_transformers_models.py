"""Plain `torch.fx.symbolic_trace` on transformers 5, and PEFT under the default tracers."""

import copy

import pytest
import torch
import transformers

import rewriter

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "use_cache": False}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "use_cache": False}
MODELS = {
    "BertForMaskedLM": SMALL,
    "RobertaForMaskedLM": SMALL,
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 1, "use_cache": False},
    "LlamaForCausalLM": GROUPED,
    "MistralForCausalLM": {**GROUPED, "sliding_window": 8},
    "T5ForConditionalGeneration": {**SEQ2SEQ, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    "BartForConditionalGeneration": {**SEQ2SEQ, "encoder_layers": 1, "decoder_layers": 1},
    "ViTForImageClassification": {**SMALL, "image_size": 8, "patch_size": 4},
}


def build(name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name])).eval()


def inputs(model, batch, length):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 8, 8)}
    call = {"input_ids": torch.randint(3, 50, (batch, length))}
    call["attention_mask"] = torch.ones(batch, length, dtype=torch.long).tril(length // 2)
    if model.config.is_encoder_decoder:
        call["decoder_input_ids"] = torch.randint(3, 50, (batch, length // 2 + 1))
    return call


@pytest.mark.parametrize("name, example", [*((name, True) for name in MODELS), ("LlamaForCausalLM", False)])
def test_symbolic_trace_is_right_at_other_sizes(name, example):
    model = build(name)
    original = copy.deepcopy(model)
    rewriter.rewrite(model, inputs(model, 2, 6) if example else None, target="fx")
    traced = torch.fx.symbolic_trace(model)
    for size in [(2, 6), (3, 13), (1, 1)]:
        call = inputs(model, *size)
        wanted = original(**call).logits
        torch.testing.assert_close(traced(**call)["logits"], wanted)
        assert torch.equal(model(**call).logits, wanted)
    layers = {path for path, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert layers <= {node.target for node in traced.graph.nodes if node.op == "call_module"}


def test_a_sliding_window_holds_without_a_mask():
    model = build("MistralForCausalLM")
    original = copy.deepcopy(model)
    traced = torch.fx.symbolic_trace(rewriter.rewrite(model, (torch.randint(3, 50, (2, 4)),), target="fx"))
    ids = torch.randint(3, 50, (1, 20))
    torch.testing.assert_close(traced(ids)["logits"], original(ids).logits)


def test_a_lora_model_compiles_and_exports_after_a_default_rewrite():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build("LlamaForCausalLM"), config).eval()
    original = copy.deepcopy(model)
    first, second = inputs(model, 2, 6), inputs(model, 2, 6)
    rewriter.rewrite(model)
    torch._dynamo.reset()
    with torch.no_grad():
        runs = [torch.compile(model, fullgraph=True, backend="eager"), torch.export.export(model, (), first).module()]
        for run in runs:
            torch.testing.assert_close(run(**second).logits, original(**second).logits)
        with original.disable_adapter():
            assert not torch.allclose(original(**second).logits, model(**second).logits)


def test_a_model_rewritten_for_fx_still_generates_and_compiles():
    model = build("LlamaForCausalLM")
    call, options = inputs(model, 1, 2), {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    tokens, logits = model.generate(**call, **options), model(**call).logits
    torch.fx.symbolic_trace(rewriter.rewrite(model, inputs(model, 2, 6), target="fx"))
    assert torch.equal(model.generate(**call, **options), tokens)
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(**call).logits, logits)
