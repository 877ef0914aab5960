import pytest
import torch

from rewriter.errors import UsageError
from rewriter.models import ModelSpec, load_model
from rewriter.models.inputs import infer_inputs


@pytest.mark.releases
@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("llama", {"input_ids", "attention_mask"}),
        ("t5", {"input_ids", "decoder_input_ids"}),
        ("vit", {"pixel_values"}),
        ("whisper", {"input_features", "decoder_input_ids"}),
        ("llava", {"input_ids", "pixel_values"}),
        ("qwen2_vl", {"input_ids", "pixel_values", "image_grid_thw"}),
    ],
)
def test_a_model_type_is_built_small_and_gets_inputs_of_any_size(model_type, arguments):
    model = load_model(ModelSpec(model_type))
    assert sum(p.numel() for p in model.parameters()) < 5e6 and not model.training
    call = infer_inputs(model).make(batch=3, length=20, turned=True)
    assert arguments <= set(call)
    output = model(**call)[0]
    assert len(output) == 3 and output.isfinite().all()


def test_weights_repeat_and_the_random_state_stays():
    state = torch.get_rng_state()
    first, second = (load_model(ModelSpec("gpt2")).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_one_layer_of_each_kind_is_kept():
    assert set(load_model(ModelSpec("gemma3_text")).config.layer_types) == {"sliding_attention", "full_attention"}


@pytest.mark.releases
@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_overrides_are_not_shrunk(field):
    overrides = {"num_hidden_layers": 3, "vocab_size": 1000, field: {"rope_type": "dynamic", "factor": 2.0}}
    model = load_model(ModelSpec("llama", overrides))
    assert (len(model.model.layers), model.lm_head.out_features) == (3, 1000)
    assert model.model.rotary_emb.rope_type == "dynamic"


def test_a_dotted_override_reaches_a_nested_configuration():
    assert load_model(ModelSpec("clip", {"text_config.hidden_act": "relu"})).config.text_config.hidden_act == "relu"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hiden_size": 8}, "Did you mean hidden_size"),
        ({"hidden_size.x": 8}, "no fields of its own"),
        ({"hidden_act": "nothing"}, "cannot build a tiny llama"),
        ({"hidden_size": "wide"}, "cannot build a tiny llama"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_model(ModelSpec("llama", overrides))
