"""A rewritten model is still the model that it was."""

import copy
import gc
import inspect
import pickle
import traceback

import pytest
import torch
import transformers
from support.models import dynamic_llama, offset_calls, token_ids
from support.replay import assert_close, assert_same, assert_same_gradients

import rewriter

pytestmark = pytest.mark.releases
LONG = token_ids(12)


@pytest.fixture
def pair():
    return dynamic_llama(tie_word_embeddings=True), rewriter.rewrite(dynamic_llama(tie_word_embeddings=True))


def is_rewritten(model):
    """Whether a call really runs rewritten code."""
    rotary = next(m for m in model.modules() if "Rotary" in type(m).__name__)
    with pytest.raises(TypeError, match="NoneType") as caught:
        rotary(torch.zeros(1), position_ids=None)
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    return any(file.startswith("<rewritten") for file in files)


def test_class_and_weights(pair):
    original, model = pair
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert [type(m).__name__ for m in model.modules()] == [type(m).__name__ for m in original.modules()]
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert inspect.signature(model.forward) == inspect.signature(original.forward)


def test_other_instances_are_untouched(pair):
    assert is_rewritten(pair[1]) and not is_rewritten(pair[0]) and not is_rewritten(dynamic_llama())


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_across_the_limit(pair, options):
    wanted, got = (m.generate(token_ids(5), max_new_tokens=8, do_sample=False, **options) for m in pair)
    assert torch.equal(got, wanted)


def test_hidden_states_and_attentions():
    models = dynamic_llama(attn_implementation="eager"), rewriter.rewrite(dynamic_llama(attn_implementation="eager"))
    wanted, got = (m(LONG, output_hidden_states=True, output_attentions=True) for m in models)
    assert len(got.hidden_states) == 3 and len(got.attentions) == 2
    assert_close((got.hidden_states, got.attentions), (wanted.hidden_states, wanted.attentions), exact=True)


def test_hooks_stay_and_do_not_see_the_example_run():
    model, seen = dynamic_llama(), []
    model.model.rotary_emb.register_forward_hook(lambda *_: seen.append("before"))
    rewriter.rewrite(model, {"input_ids": LONG})
    model.model.layers[0].register_forward_hook(lambda *_: seen.append("after"))
    model(LONG)
    assert seen == ["before", "after"]


def test_training_with_gradient_checkpointing(pair):
    for model in pair:
        model.train().gradient_checkpointing_enable()
        model(LONG, labels=LONG, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in model.parameters()] for model in pair), exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_casts_give_the_numbers_of_the_original(pair, dtype):
    assert_same(*(model.to(dtype) for model in pair), offset_calls(), ["eager"])


def test_a_move_takes_every_buffer_of_the_original_along(pair):
    original, model = (m.to("meta") for m in pair)
    assert all(model.get_buffer(name).is_meta for name, _ in original.named_buffers())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_rewritten(pair, copied):
    twin = copied(pair[1])
    assert is_rewritten(twin) and rewriter.report(twin) == rewriter.report(pair[1])
    assert_same(pair[0], twin, offset_calls(), ["eager"])
    assert twin.bfloat16().lm_head.weight.dtype != pair[1].lm_head.weight.dtype


def test_save_and_load(pair, tmp_path):
    pair[1].save_pretrained(tmp_path)
    stock, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"] and not is_rewritten(stock)
    loaded = rewriter.from_pretrained(tmp_path, strict=True)
    assert isinstance(loaded, transformers.LlamaForCausalLM) and is_rewritten(loaded)
    assert_same(pair[0], stock, offset_calls(), ["eager"])
    assert_same(pair[0], loaded, offset_calls(), ["eager", "export"])


def test_from_pretrained_finds_the_head_of_an_unknown_class(tmp_path, monkeypatch):
    dynamic_llama().save_pretrained(tmp_path)
    file, read, revisions = tmp_path / "config.json", transformers.AutoConfig.from_pretrained, []
    file.write_text(file.read_text().replace("LlamaForCausalLM", "LLaMAForCausalLM"))
    monkeypatch.setattr(
        transformers.AutoConfig,
        "from_pretrained",
        lambda *a, **k: revisions.append(k["code_revision"]) or read(*a, **k),
    )
    model = rewriter.from_pretrained(tmp_path, trust_remote_code=True, code_revision="pinned")
    assert revisions == ["pinned"] and torch.equal(model(LONG).logits, dynamic_llama()(LONG).logits)


def test_pipeline(pair):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"]
    )
    wanted, got = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer)(
            "w3 w4", max_new_tokens=9, do_sample=False
        )
        for model in pair
    )
    assert got == wanted


def with_lora(model):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()


def with_device_hooks(model):
    import accelerate

    return accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)


@pytest.mark.parametrize("wrap", [with_lora, with_device_hooks])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_wrappers_applied_before_or_after(wrap, first):
    model = rewriter.rewrite(wrap(dynamic_llama())) if first else wrap(rewriter.rewrite(dynamic_llama()))
    assert is_rewritten(model)
    assert_same(wrap(dynamic_llama()), model, offset_calls(), ["eager"])
    assert not is_rewritten(rewriter.restore(model))


def test_a_model_that_was_compiled_before_gets_one_graph():
    torch._dynamo.reset()
    graphs, call = [], offset_calls()[0]
    compiled = torch.compile(dynamic_llama(), backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        compiled(**call)
        assert len(graphs) > 1
        graphs.clear()
        rewriter.rewrite(compiled)
        assert_close(compiled(**call).logits, dynamic_llama()(**call).logits)
    assert graphs and is_rewritten(compiled)


def test_rewriting_twice_changes_nothing(pair):
    model = pair[1]
    before = [(type(m), sorted(vars(m)), list(m._buffers)) for m in model.modules()], rewriter.report(model)
    rewriter.rewrite(model)
    assert ([(type(m), sorted(vars(m)), list(m._buffers)) for m in model.modules()], rewriter.report(model)) == before


def test_restore_leaves_nothing_behind(pair):
    original, model = pair
    rewriter.restore(model)
    gc.collect()
    for module, stock in zip(model.modules(), original.modules(), strict=True):
        assert type(module) is type(stock)
        assert {k: type(v) for k, v in vars(module).items()} == {k: type(v) for k, v in vars(stock).items()}
        assert list(module._buffers) == list(stock._buffers)
    assert not rewriter.report(model).findings
    assert_same_gradients(original, model, offset_calls()[:2])


def test_tracebacks_show_real_source_lines(pair):
    with pytest.raises(TypeError) as caught:
        pair[1].model.rotary_emb(torch.zeros(1), position_ids=None)
    assert "torch.max(position_ids)" in traceback.extract_tb(caught.tb)[-1].line


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = dynamic_llama()
    assert rewriter.report(rewriter.rewrite(model, {"input_ids": LONG.to("meta")})).edits
