"""The reports that the project started from, and the four core codemods on transformers' own source."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from support.models import IS_V5, LIMIT, SIZES, dynamic_llama, longrope_phi3, offset_calls, token_ids
from support.replay import assert_close, assert_same

import rewriter
from rewriter.analysis.contracts import MUTABLE_CONFIG

pytestmark = pytest.mark.releases


@pytest.mark.parametrize("build", [dynamic_llama, longrope_phi3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rope_is_one_graph_and_exports(build, dtype):
    original = build().to(dtype)
    model = rewriter.rewrite(copy.deepcopy(original), strict=True)
    assert_same(original, model, offset_calls(), ["eager", "onegraph", "export"])


@pytest.mark.parametrize("tracer", ["strict", "decomposed"])
def test_dynamic_rope_keeps_its_state_in_other_exports(tracer):
    assert_same(
        dynamic_llama(num_hidden_layers=1),
        rewriter.rewrite(dynamic_llama(num_hidden_layers=1)),
        offset_calls(),
        [tracer],
    )


def test_longrope_in_cached_decoding_across_the_limit():
    def decode(forward):
        ids, cache, logits = token_ids(LIMIT + 2), transformers.DynamicCache(), []
        for start, end in [(0, LIMIT - 1), (LIMIT - 1, LIMIT), (LIMIT, LIMIT + 1)]:
            logits.append(forward(ids[:, start:end], past_key_values=cache, use_cache=True).logits)
        return logits

    torch._dynamo.reset()
    with torch.no_grad():
        compiled = torch.compile(rewriter.rewrite(longrope_phi3()), fullgraph=True, backend="eager")
        assert_close(decode(compiled), decode(longrope_phi3()))


def rules_of(model, **options):
    return {finding.rule for finding in rewriter.report(rewriter.rewrite(model, **options)).edits}


def test_branches_and_config_lookups_are_rewritten():
    assert "tensor-branch" in rules_of(dynamic_llama())
    original = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=8)
    ).eval()
    model = copy.deepcopy(original)
    assert "config-lookup" in rules_of(model)
    assert "Freezes `config.final_logit_softcapping`." in [finding.note for finding in rewriter.report(model)]
    assert_same(original, model, offset_calls()[:1], ["eager"])


def test_a_length_from_shapes_needs_unsafe_and_is_wrong_at_an_offset():
    assert "length-from-shape" not in rules_of(dynamic_llama())
    model = dynamic_llama()
    assert "length-from-shape" in rules_of(model, unsafe=True)
    assert any("assumes" in finding.note for finding in rewriter.report(model).edits)
    assert_same(dynamic_llama(), model, [{"input_ids": token_ids(12), "use_cache": False}], ["eager"])
    with pytest.raises(AssertionError):
        assert_same(dynamic_llama(), model, offset_calls(), ["eager"])


def test_a_moved_table_becomes_a_buffer_that_keeps_its_dtype():
    if IS_V5 or transformers.__version__ < "4.57":
        pytest.skip("only this release's RoPE moves a plain tensor")
    model = longrope_phi3()
    assert "device-move" in rules_of(model)
    assert model.bfloat16().model.rotary_emb._buffers["original_inv_freq"].dtype == torch.float32
    assert "original_inv_freq" not in "".join(model.state_dict())


def test_a_rewritten_modeling_file_runs_in_place_of_the_original(tmp_path, define):
    from rewriter.cli import main

    original = longrope_phi3()
    out = tmp_path / "modeling_copy.py"
    assert main(["rewrite", inspect.getfile(type(original)), "-o", str(out)]) in (0, 1)
    copied = define(out.read_text()).Phi3ForCausalLM(original.config).eval()
    copied.load_state_dict(original.state_dict())
    assert_same(
        original, copied, offset_calls(), ["eager", "onegraph"] if transformers.__version__ < "4.50" else ["eager"]
    )


def test_no_field_that_the_library_assigns_on_a_built_model_is_hoisted():
    import re

    root = Path(transformers.__file__).parent
    files = [
        root / "modeling_utils.py",
        root / "trainer.py",
        *root.glob("generation/*.py"),
        *root.glob("pipelines/*.py"),
    ]
    assigned = {
        name for file in files for name in re.findall(r"(?:self|model)\.config\.([a-z]\w*) = ", file.read_text())
    }
    assert assigned and assigned <= MUTABLE_CONFIG


@pytest.mark.parametrize("kind", ["distilbert", "bert"])
@pytest.mark.slow
def test_bert_and_distilbert_go_through_jax_export(kind, jax_process):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    ids = token_ids(6)
    jax_process.call("under_jax.check_jax_export", model, ids, [torch.ones_like(ids), torch.ones_like(ids).tril(3)])


@pytest.mark.download
@pytest.mark.skipif(not transformers.__version__.startswith("4.57"), reason="one release is enough for the download")
def test_the_real_distilbert_goes_through_jax_export(jax_process):
    name = "distilbert/distilbert-base-uncased"
    texts = transformers.AutoTokenizer.from_pretrained(name)(
        ["Hi.", "A longer text."], padding=True, return_tensors="pt"
    )
    masks = [torch.ones_like(texts.input_ids), texts.attention_mask]
    jax_process.call(
        "under_jax.check_jax_export", transformers.AutoModel.from_pretrained(name), texts.input_ids, masks
    )


@pytest.mark.parametrize("build", [dynamic_llama, longrope_phi3])
@pytest.mark.parametrize("eager_calls", [0, 1])
def test_other_positions_cause_no_recompile(build, eager_calls):
    model, graphs = rewriter.rewrite(build(num_hidden_layers=1)), []
    torch._dynamo.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for call in offset_calls()[:eager_calls]:
            model(**call)
        for call in offset_calls():
            compiled(**call)
    assert len(graphs) == 1
