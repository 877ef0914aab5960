"""Tiny transformers models, for any supported release."""

import torch
import transformers

IS_V5 = int(transformers.__version__.partition(".")[0]) >= 5
LIMIT = 8
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.3,
}


def _built(cls, config):
    torch.manual_seed(0)
    return cls(config).eval()


def dynamic_llama(**changes):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = transformers.LlamaConfig(**SIZES | changes, max_position_embeddings=LIMIT, rope_scaling=rope)
    return _built(transformers.LlamaForCausalLM, config)


def longrope_phi3(**changes):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
    config = transformers.Phi3Config(
        **SIZES | changes, max_position_embeddings=64, original_max_position_embeddings=LIMIT, rope_scaling=rope
    )
    return _built(transformers.Phi3ForCausalLM, config)


def token_ids(length, batch=2):
    return torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(length))


def offset_calls():
    """Short, long, less long, and short again, all of one shape."""
    positions = torch.arange(4).repeat(2, 1)
    return [{"input_ids": token_ids(4), "position_ids": positions + n, "use_cache": False} for n in (0, 20, 10, 0)]
