import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers.dynamic_module_utils

from rewriter.cli import main

TOY = Path(__file__).parent / "toy"


@pytest.fixture(scope="module", autouse=True)
def private_module_cache(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
        patch.syspath_prepend(cache)
        forget_remote_code()
        yield
        forget_remote_code()


def forget_remote_code():
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(scope="module")
def toy(tmp_path_factory, private_module_cache):
    """A checkpoint with code of its own."""
    folder = tmp_path_factory.mktemp("source") / "toy"
    shutil.copytree(TOY, folder, ignore=shutil.ignore_patterns("__pycache__"))
    auto_map = {"AutoConfig": "configuration_toy.ToyConfig", "AutoModel": "modeling_toy.ToyModel"}
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", "auto_map": auto_map}))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    safetensors = importlib.import_module("safetensors.torch")
    safetensors.save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def package():
    """Runs the command, and gives its status."""
    return lambda *words: main(["package", *map(str, words)])


@pytest.fixture
def unchecked(monkeypatch):
    """For tests of what is written: the fresh process takes seconds to start."""
    monkeypatch.setattr("rewriter.delivery.package.build.check_package", lambda *args: [])
