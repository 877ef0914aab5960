import argparse
import json
import subprocess
import sys

import pytest
import torch
import transformers

import rewriter
from rewriter.errors import UsageError
from rewriter.models import ModelSpec, add_model_arguments, load_model

SIZES = {"vocab_size": 600, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def parse(*words):
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    return ModelSpec.from_arguments(parser.parse_args(words))


@pytest.fixture
def saved(tmp_path):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, num_hidden_layers=3))
    model.save_pretrained(tmp_path)
    return model


def test_arguments():
    spec = parse(
        "x", "--tiny", "--config", "a=1", "--config", 'b={"c": null}', "--config", "d=gelu", "--config", "e=True"
    )
    assert spec == ModelSpec("x", {"a": 1, "b": {"c": None}, "d": "gelu", "e": True}, tiny=True)


@pytest.mark.parametrize("text", ["size", "=3", "rope={oops"])
def test_bad_config_arguments(text):
    with pytest.raises(UsageError, match="--config"):
        parse("x", "--config", text)


def test_the_command_line_side_imports_nothing_heavy():
    code = "import sys, rewriter.models, rewriter.cli.check; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.releases
def test_a_folder_gives_its_own_class_and_weights(saved, tmp_path):
    model = load_model(ModelSpec(str(tmp_path), {"layer_norm_eps": 0.5}))
    assert type(model) is type(saved) and model.bert.embeddings.LayerNorm.eps == 0.5
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_reads_the_same_however_it_was_saved(saved, tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    for model in (load_model(ModelSpec(str(tmp_path))), rewriter.from_pretrained(tmp_path)):
        torch.testing.assert_close(model.state_dict(), saved.state_dict())


def test_tiny_needs_the_configuration_alone(tmp_path):
    transformers.LlamaConfig(hidden_size=8192, num_attention_heads=64, num_hidden_layers=80).save_pretrained(tmp_path)
    model = load_model(ModelSpec(str(tmp_path), tiny=True))
    assert type(model).__name__ == "LlamaForCausalLM" and sum(p.numel() for p in model.parameters()) < 2e6
    with pytest.raises(UsageError, match="cannot load"):
        load_model(ModelSpec(str(tmp_path)))


def test_code_in_a_checkpoint_runs_only_when_trusted(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker = tmp_path / "ran"
    code = f"import transformers\nopen({str(marker)!r}, 'w').close()\nclass Own(transformers.BertModel): ...\n"
    (tmp_path / "own.py").write_text(code)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": "own.Own"}}))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        load_model(ModelSpec(str(tmp_path)))
    assert not marker.exists()
    assert type(load_model(ModelSpec(str(tmp_path), trust_remote_code=True))).__name__ == "Own"


def test_paths_that_hold_no_checkpoint(tmp_path):
    for name in (str(tmp_path), "./nowhere", ""):
        with pytest.raises(UsageError, match="not a folder with a config.json"):
            load_model(ModelSpec(name))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match="cannot load"):
        load_model(ModelSpec(str(tmp_path)))
