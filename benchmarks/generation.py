"""Export with default arguments and dynamic sizes, ONNX, and compiled generation, on tiny text and speech models.

python benchmarks/generation.py [MODEL...] [--checks CHECK...]
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings

import torch
import transformers

import rewriter

LIMIT = 8
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
CAUSAL = TOKENS | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
CAUSAL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
SPEECH = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 16)]}
SPEECH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 8}
PAIRED = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
MODELS = {
    "llama": ("llama", CAUSAL),
    "llama-dynamic": (
        "llama",
        CAUSAL | {"max_position_embeddings": LIMIT, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "phi3": (
        "phi3",
        CAUSAL | {"max_position_embeddings": 64, "original_max_position_embeddings": LIMIT, "rope_scaling": LONGROPE},
    ),
    "qwen3": ("qwen3", CAUSAL),
    "mixtral": ("mixtral", CAUSAL | {"num_local_experts": 4}),
    "gemma3": ("gemma3_text", CAUSAL | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
    "t5": ("t5", PAIRED | {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}),
    "whisper": ("whisper", PAIRED | SPEECH | {"suppress_tokens": None, "begin_suppress_tokens": None}),
}
HEADS = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}


def build(name):
    torch.manual_seed(0)
    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    return HEADS.get(model_type, transformers.AutoModelForCausalLM).from_config(config).eval()


def inputs(model, length, batch=2):
    ids = torch.randint(2, 50, (batch, length))
    first = torch.randn(batch, 4, 16) if model.main_input_name == "input_features" else ids
    return {model.main_input_name: first} | (
        {"decoder_input_ids": ids.flip(1)} if model.config.is_encoder_decoder else {}
    )


def free_sizes(call):
    free = torch.export.Dim.DYNAMIC
    return {name: {0: free} if name == "input_features" else {0: free, 1: free} for name in call}


def assert_follows(run, model, is_stateless):
    for length, batch in ((4, 3), (3 * LIMIT, 2), (2 * LIMIT, 4), (6, 2)):
        call = inputs(model, length, batch)
        wanted = (copy.deepcopy(model) if is_stateless else model)(**call).logits
        torch.testing.assert_close(run(call), wanted, rtol=1e-3, atol=1e-3)


def default_export(model, rewritten):
    call = inputs(model, 5)
    program = torch.export.export(rewritten, (), call)
    torch.testing.assert_close(program.module()(**call).logits, model(**call).logits)


def dynamic_export(model, rewritten):
    call = inputs(model, 5)
    run = torch.export.export(rewritten, (), call, dynamic_shapes=free_sizes(call)).module()
    assert_follows(lambda call: run(**call).logits, model, is_stateless=False)


def onnx(model, rewritten):
    call = inputs(model, 5)
    program = torch.onnx.export(rewritten, (), kwargs=call, dynamic_shapes=free_sizes(call), verbose=False)
    assert_follows(lambda call: program(**call)[0], model, is_stateless=True)


def generation(model, rewritten):
    graphs, prompt = [], inputs(model, 4)[model.main_input_name]
    options = {"max_new_tokens": LIMIT, "do_sample": False, "cache_implementation": "static"}
    torch._dynamo.reset()
    rewritten.forward = torch.compile(rewritten.forward, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(rewritten.generate(prompt, **options), model.generate(prompt, **options)), "other tokens"
    assert len(graphs) <= 2, f"{len(graphs)} graphs"


CHECKS = {check.__name__: check for check in (default_export, dynamic_export, onnx, generation)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    args, failed = parser.parse_args(), False
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in args.models:
        for check in args.checks:
            model, verdict = build(name), "ok"
            try:
                CHECKS[check](model, rewriter.rewrite(copy.deepcopy(model)))
            except Exception as error:
                verdict, failed = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", True
            print(f"{name:16}{check:16}{verdict}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
