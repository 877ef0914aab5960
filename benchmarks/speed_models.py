"""The models of `make bench`, with random weights: about 100 million parameters each, or tiny."""

from __future__ import annotations

import inspect

import torch
import transformers

PROMPT, LIMIT, VOCABULARY = 64, 128, 16000
IMAGE_TOKEN = 5


def _sizes(tiny, **changes):
    width = 64 if tiny else 1024
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4, "pad_token_id": 0}
    return sizes | {"num_attention_heads": width // 32, "vocab_size": 100 if tiny else VOCABULARY} | changes


def llama(tiny):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = transformers.LlamaConfig(**_sizes(tiny), max_position_embeddings=LIMIT, rope_scaling=rope)
    return transformers.LlamaForCausalLM(config)


def phi3(tiny):
    rope = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [1.0 + step for step in range(16)]}
    lengths = {"original_max_position_embeddings": LIMIT, "max_position_embeddings": 8 * LIMIT}
    config = transformers.Phi3Config(**_sizes(tiny, eos_token_id=1), **lengths, rope_scaling=rope)
    return transformers.Phi3ForCausalLM(config)


def mixtral(tiny, experts=8, layers=2):
    """Its experts run in a Python loop on transformers 4."""
    sizes = _sizes(tiny, num_hidden_layers=layers, intermediate_size=128 if tiny else 24576 // (experts * layers))
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=experts)
    return transformers.MixtralForCausalLM(config)


def longformer(tiny):
    sizes = _sizes(tiny, num_hidden_layers=2, intermediate_size=256 if tiny else 16384)
    return transformers.LongformerForMaskedLM(transformers.LongformerConfig(**sizes, attention_window=32))


def llava(tiny):
    width = 32 if tiny else 768
    vision = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 16}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, num_hidden_layers=3, image_size=56, patch_size=14),
        text_config=transformers.LlamaConfig(**_sizes(tiny, num_hidden_layers=3)),
        image_token_index=IMAGE_TOKEN,
    )
    return transformers.LlavaForConditionalGeneration(config)


MODELS = {build.__name__: build for build in (llama, phi3, mixtral, longformer, llava)}


def build(name, tiny=False, dtype=torch.float32, **options):
    torch.manual_seed(0)
    return MODELS[name](tiny, **options).to(dtype).eval()


def prompt(model, seed=0):
    """Every seed gives the same shapes. The odd ones have padding, and positions past the RoPE limit."""
    generator, parameters = torch.Generator().manual_seed(seed), inspect.signature(model.forward).parameters
    ids = torch.randint(IMAGE_TOKEN + 1, 100, (1, PROMPT), generator=generator)
    call = {"input_ids": ids, "attention_mask": (torch.arange(PROMPT) < PROMPT - seed % 2 * 7).long()[None]}
    call["position_ids"] = torch.arange(PROMPT)[None] + seed % 2 * LIMIT
    if "pixel_values" in parameters:
        ids[:, seed : seed + 16] = IMAGE_TOKEN
        call["pixel_values"] = torch.randn(1, 3, 56, 56, generator=generator)
    return call | ({"use_cache": False} if "use_cache" in parameters else {})


def decode_step(model):
    """One token, with a static cache. `None` for a model that does not decode."""
    parameters = inspect.signature(model.forward).parameters
    if not model.can_generate():
        return None
    config, old = model.config.get_text_config(), transformers.__version__.startswith("4.48.")
    cache = transformers.StaticCache(config=config, max_cache_len=LIMIT, **({"max_batch_size": 1} if old else {}))
    call = {"input_ids": torch.tensor([[7]]), "position_ids": torch.tensor([[3]]), "use_cache": True}
    call["cache" if "cache" in parameters else "past_key_values"] = cache
    call |= {"cache_position": torch.tensor([3])} if "cache_position" in parameters else {}
    model(**call)  # The first call allocates the cache.
    return call
