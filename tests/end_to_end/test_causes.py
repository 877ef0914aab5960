"""One architecture for each cause that stops stock models, on the release where it occurs.

`test_jax_gaps.py` has the causes that only jax meets, and `tests/delivery/live/test_real_models.py` those of RoPE.
"""

import copy
import warnings

import pytest
import torch
import transformers
from support.models import SIZES, token_ids
from support.replay import assert_same
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import rewriter

ONE_LAYER = SIZES | {"num_hidden_layers": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
PAIRED = {"vocab_size": 50, "d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}

pytestmark = pytest.mark.releases


def on(release):
    return pytest.mark.skipif(not transformers.__version__.startswith(release), reason=f"it occurs on {release}")


def built(model_type, auto=transformers.AutoModel, **fields):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)).eval()


def assert_cured(model, calls, tracer, error, message):
    """The stock model fails in the given way, and the rewritten one gives its numbers."""
    with pytest.raises(error, match=message):
        assert_same(model, model, calls, [tracer])
    assert_same(model, rewriter.rewrite(copy.deepcopy(model), calls[0]), calls, ["eager", tracer])


def text_calls(**more):
    return [{"input_ids": ids, **more} for ids in (token_ids(8), token_ids(8).flip(1) // 2 + 1)]


@on("5.")
def test_a_check_of_image_tokens_in_a_model_that_has_run_before():
    vision = VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2}
    model = built("llava", vision_config=vision, text_config=ONE_LAYER | {"model_type": "llama"}, image_token_index=0)
    calls = text_calls(pixel_values=torch.randn(2, 3, 8, 8), use_cache=False)
    calls[0]["input_ids"][:, :4], calls[1]["input_ids"][:, 3:7] = 0, 0
    model(**calls[0])  # This installs the hooks that gather hidden states.
    assert_cured(model, calls, "onegraph", AssertionError, "graph break")


@on("4.57")
def test_a_loop_over_the_experts_that_got_tokens():
    model = built("mixtral", **ONE_LAYER, num_key_value_heads=2, num_local_experts=3)
    assert_cured(
        model, text_calls(use_cache=False), "export", GuardOnDataDependentSymNode, "data-dependent expression"
    )


@on("5.")
def test_images_of_different_aspect_ratios_share_one_program():
    sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(vision_config=sizes | {"patch_size": 2, "window_size": 8}).vision_config
    model = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    calls = [(torch.randn(24, 24), torch.tensor([grid])) for grid in ([1, 4, 6], [1, 12, 2])]
    assert_cured(model, calls, "export", GuardOnDataDependentSymNode, "data-dependent expression")


@on("5.")
@pytest.mark.slow
def test_global_attention_on_some_calls():
    model = built("longformer", **ONE_LAYER, attention_window=4)
    calls = text_calls()
    calls[0]["global_attention_mask"] = torch.zeros(2, 8, dtype=torch.long)
    calls[1]["global_attention_mask"] = torch.tensor([[1, 0, 0, 1, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0]])
    assert_cured(model, calls, "onegraph", AssertionError, "graph break")


@on("4.57")
def test_a_clamp_in_half_precision():
    model = built("bart", **PAIRED).half()
    assert_cured(
        model,
        text_calls(decoder_input_ids=token_ids(3), use_cache=False),
        "compile",
        torch._dynamo.exc.Unsupported,
        "Data-dependent branching",
    )


@on("4.57")
def test_a_guard_that_changes_the_formula_is_removed():
    model = built("recurrent_gemma", **SIZES | {"num_hidden_layers": 3}, lru_width=16, num_key_value_heads=2)
    assert_cured(model, text_calls(use_cache=False), "compile", AssertionError, "not close")


@on("4.57")
def test_a_guard_whose_traced_path_gives_sizes_that_do_not_fit_is_removed():
    model = built("pegasus_x", **PAIRED, num_global_tokens=2, block_size=4)
    assert_cured(
        model,
        text_calls(decoder_input_ids=token_ids(3), use_cache=False),
        "export",
        RuntimeError,
        "Attempting to broadcast",
    )


@on("4.57")
def test_a_shortcut_that_is_not_equal_to_the_general_path_is_named():
    model = built("doge", **ONE_LAYER)
    call = {"input_ids": token_ids(8), "attention_mask": torch.ones(2, 8, dtype=torch.long), "use_cache": False}
    with pytest.warns(rewriter.RewriteWarning, match=r"masking_utils\.py:\d+.*changes the outputs"):
        rewriter.rewrite(model, call)
    with warnings.catch_warnings():
        warnings.simplefilter("error", rewriter.RewriteWarning)
        rewriter.rewrite(built("llama", **ONE_LAYER), call)
