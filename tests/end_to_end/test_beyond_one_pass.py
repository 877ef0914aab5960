"""Export with default arguments and dynamic sizes, and generation from one compiled graph."""

import copy
import io

import pytest
import torch
import transformers
from support.models import IS_V5, LIMIT, SIZES, dynamic_llama, longrope_phi3, token_ids

import rewriter

ONE_LAYER = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2}


def causal(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **ONE_LAYER | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


def default_export(model, *args, **kwargs):
    program = torch.export.export(rewriter.rewrite(copy.deepcopy(model)), args, kwargs)
    got, wanted = program.module()(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(got.logits, wanted.logits)
    return program, got.past_key_values, wanted.past_key_values


@pytest.mark.releases
def test_the_exported_cache_can_be_saved_and_decoded_from():
    model, ids = causal("llama"), token_ids(5)
    program, cache, wanted = default_export(model, ids)
    step = token_ids(1)
    torch.testing.assert_close(model(step, past_key_values=cache).logits, model(step, past_key_values=wanted).logits)
    if IS_V5:
        torch.export.save(program, saved := io.BytesIO())
        assert torch.export.load(saved).module()(ids).past_key_values.get_seq_length() == 5


def test_an_encoder_decoder_cache_leaves_an_export():
    _, cache, wanted = default_export(t5(), token_ids(5), decoder_input_ids=token_ids(3))
    assert type(cache) is type(wanted) and cache.get_seq_length() == 3 and cache.is_updated == wanted.is_updated


@pytest.mark.parametrize("build", [lambda: dynamic_llama(num_hidden_layers=1), longrope_phi3], ids=["ntk", "longrope"])
def test_one_export_serves_both_sides_of_the_rope_limit(build):
    model, free = build(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    rewritten = rewriter.rewrite(copy.deepcopy(model))
    with torch.no_grad():
        run = torch.export.export(rewritten, (token_ids(5),), dynamic_shapes=(free,)).module()
        for ids in (token_ids(4, batch=3), token_ids(3 * LIMIT), token_ids(2 * LIMIT), token_ids(6)):
            torch.testing.assert_close(run(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


def test_generation_compiles_one_graph_for_the_prompt_and_one_for_all_steps():
    model, graphs = dynamic_llama(num_hidden_layers=1), []
    options = {"max_new_tokens": LIMIT, "do_sample": False, "cache_implementation": "static"}
    rewritten = rewriter.rewrite(copy.deepcopy(model))
    torch._dynamo.reset()
    rewritten.forward = torch.compile(rewritten.forward, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(rewritten.generate(token_ids(4), **options), model.generate(token_ids(4), **options))
    assert len(graphs) == 2
