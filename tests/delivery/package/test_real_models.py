"""Whole runs. Status 0 means that a fresh process without the rewriter loaded, compared and traced the package."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from rewriter.delivery.package.folder import MANIFEST
from rewriter.models import ModelSpec, load_model

DYNAMIC = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
}
LONGROPE = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "original_max_position_embeddings": 8,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]},
}
INSTALLED = """
import sys
sys.modules["rewriter"] = None
import torch, transformers
from traceable_phi3 import Phi3ForCausalLM
model, stock = Phi3ForCausalLM.from_pretrained(sys.argv[1]), transformers.Phi3ForCausalLM.from_pretrained(sys.argv[1])
compiled = torch.compile(model, fullgraph=True, backend="eager")
for start in (0, 20):
    call = {"input_ids": torch.arange(3, 8)[None], "position_ids": torch.arange(start, start + 5)[None]}
    assert torch.equal(compiled(**call, use_cache=False).logits, stock(**call).logits)
assert torch.equal(*(m.generate(call["input_ids"], max_new_tokens=6) for m in (model, stock)))
"""

pytestmark = pytest.mark.releases


def on(release):
    return pytest.mark.skipif(not transformers.__version__.startswith(release), reason=f"for transformers {release}")


def saved(model_type, overrides, folder):
    load_model(ModelSpec(model_type, overrides)).save_pretrained(folder / model_type)
    return folder / model_type


def passed(folder):
    return [result["name"] for result in json.loads((folder / MANIFEST).read_text())["check"] if result["passed"]]


def test_a_package_is_an_ordinary_model(package, tmp_path, unchecked):
    source, out = saved("llama", {"num_hidden_layers": 1, "use_cache": True}, tmp_path), tmp_path / "ordinary"
    assert package(source, "-o", out, "--target", "export", "--plain") == 0
    assert not (out / "trace_runtime.py").exists() and "def redirect" not in (out / "trace_support.py").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(source), torch.arange(3, 9)[None]
    assert type(stock) is transformers.LlamaForCausalLM
    got = torch.export.export(model, (ids,)).module()(ids)
    assert torch.equal(got.logits, stock(ids).logits) and got.past_key_values.get_seq_length() == 6
    for name, part, auto in (("head", model, "AutoModelForCausalLM"), ("base", model.model, "AutoModel")):
        part.save_pretrained(tmp_path / name)
        again = getattr(transformers, auto).from_pretrained(tmp_path / name, trust_remote_code=True)
        assert type(again).__module__.endswith("traceable_model") and torch.equal(again(ids)[0], part(ids)[0])


@on("5.")
def test_mixtral_with_dynamic_rope(package, tmp_path):
    source, out = saved("mixtral", DYNAMIC, tmp_path), tmp_path / "out"
    assert package(source, "-o", out, "--targets", "export") == 0
    assert passed(out) == ["weights", "outputs", "hidden states", "generate", "export"]
    assert "Apache License" in (text := (out / "modeling_mixtral.py").read_text()) and "# Modified by" in text

    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert isinstance(model, type(stock)) and type(stock.model.rotary_emb).__module__.startswith("transformers.")
    ids = torch.arange(3, 9)[None]
    calls = [{"position_ids": torch.arange(end - 6, end)[None], "use_cache": False} for end in (6, 60, 30, 8)]
    program = torch.export.export(model, (ids,), calls[0], strict=True).module()
    for call in calls:  # The third is right only if the program has kept the state of the second.
        torch.testing.assert_close(program(ids, **call).logits, stock(ids, **call).logits, rtol=0, atol=1e-6)

    model.set_attn_implementation("eager")
    assert len(model(ids, output_attentions=True).attentions) == model.config.num_hidden_layers
    model.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert type(again).__module__.endswith("traceable_model")
    torch.testing.assert_close(again(ids).logits, stock(ids).logits, rtol=0, atol=1e-6)


@on("5.")
def test_a_vision_language_model_whose_towers_come_from_auto_classes(package, tmp_path):
    assert package("llava", "-o", tmp_path, "--targets", "compile") == 0
    assert passed(tmp_path) == ["weights", "outputs", "hidden states", "generate", "compile"]


@on("4.48")
def test_phi3_longrope_as_a_folder(package, tmp_path):
    assert package(saved("phi3", LONGROPE, tmp_path), "-o", tmp_path / "out", "--targets", "export") == 0
    assert passed(tmp_path / "out") == ["weights", "outputs", "hidden states", "generate", "export"]


@on("4.")
@pytest.mark.slow
def test_phi3_longrope_installs_with_pip(package, tmp_path, unchecked):
    source = saved("phi3", LONGROPE, tmp_path)
    assert package(source, "--format", "pip", "-o", tmp_path / "out") == 0
    assert not list((tmp_path / "out").rglob("*.safetensors"))
    install = [
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path / "site",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, *install], check=True)
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", INSTALLED, source], check=True, env=os.environ | {"PYTHONPATH": path})


@on("4.57")
@pytest.mark.download
def test_the_real_distilbert(package, tmp_path):
    assert package("distilbert/distilbert-base-uncased", "-o", tmp_path / "out", "--targets", "export") == 0
    assert passed(tmp_path / "out") == ["weights", "outputs", "hidden states", "export"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "out/tokenizer.json"))
    logits = model(torch.tensor([tokenizer.encode("Paris is the capital of [MASK].")])).logits
    assert type(model).__module__.endswith("traceable_model") and tokenizer.decode(logits[0, -3].argmax()) == "france"
