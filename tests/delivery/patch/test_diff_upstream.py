"""Patches for a tree that follows the conventions of transformers."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import HEADER, model

from rewriter.delivery.patch import build

LOGS = "print('{0} runs')\nreturn x"
GUARDED = "if not torch.compiler.is_compiling():\n            print('{0} runs')"
TREE = {"src/zoo/__init__.py": "", "src/zoo/models/__init__.py": ""}


def folder(name, **files):
    base = f"src/zoo/models/{name}"
    return {f"{base}/__init__.py": "", **{f"{base}/{kind}_{name}.py": text for kind, text in files.items()}}


def layer(name, comment=""):
    return model(LOGS.format(name), f"{name}Layer").replace("\nclass", f"\n{comment}class")


def generated(name, text):
    return f"# This file was automatically generated from src/zoo/models/{name}/modular_{name}.py.\n{text}"


def heir(name, parent):
    recipe = f"from ..{parent}.modeling_{parent} import {parent.title()}Layer\n\n\n"
    recipe += f"class {name.title()}Layer({parent.title()}Layer):\n    pass\n"
    return folder(name, modular=recipe, modeling=generated(name, layer(name.title())))


def edited(result):
    return sorted(Path(line).name for line in result.out.splitlines() if line.startswith("+++ "))


COPY = "# Copied from zoo.models.ant.modeling_ant.AntLayer with Ant->{}\n"
COPIES = TREE | folder("ant", modeling=layer("Ant")) | folder("dog", modeling=layer("Dog"))
COPIES |= folder("bee", modeling=layer("Bee", COPY.format("Bee"))) | folder(
    "cat", modeling=layer("Cat", COPY.format("Cat"))
)


@pytest.mark.parametrize("start", ["ant", "bee"])
def test_the_origin_and_its_copies_are_edited_alike(tmp_path, patched, start):
    result = patched(COPIES | heir("eel", "cat"), f"src/zoo/models/{start}/modeling_{start}.py")
    assert edited(result) == [f"modeling_{name}.py" for name in ("ant", "bee", "cat", "eel")]
    for name in ("ant", "bee", "cat", "eel"):
        assert GUARDED.format(name.title()) in (tmp_path / f"src/zoo/models/{name}/modeling_{name}.py").read_text()


@pytest.mark.parametrize("start", ["modeling", "modular"])
def test_a_modular_file_is_edited_with_what_it_generates(patched, start):
    files = TREE | folder("ant", modular=layer("Ant"), modeling=generated("ant", layer("Ant"))) | heir("bee", "ant")
    result = patched(files, f"src/zoo/models/ant/{start}_ant.py")
    assert edited(result) == ["modeling_ant.py", "modeling_bee.py", "modular_ant.py"]


def test_widely_shared_code_is_kept_out_of_a_models_own_patch(patched, monkeypatch):
    monkeypatch.setattr(build, "MAX_SHARED_FILES", 2)
    path = "src/zoo/models/bee/modeling_bee.py"
    files = COPIES | {path: COPIES[path] + model(LOGS.format("Head"), "BeeHead", header="")}
    result = patched(files, path)
    assert (result.status, edited(result)) == (
        1,
        ["modeling_bee.py"],
    ) and "modeling_ant.py, or pass --wide" in result.err
    assert len(edited(patched(files, path, "--wide"))) == 3


def test_the_checkouts_own_helpers_are_used_where_they_serve_the_target(tmp_path, patched):
    body = (
        'if x.sum() != 1:\n    raise TypeError(f"{x.sum()} is not 1")\nif x.max() > 9:\n    print("large")\nreturn x'
    )
    helpers = "import torch\ndef is_torchdynamo_compiling():\n    return torch.compiler.is_compiling()\n"
    helpers += "def torch_compilable_check(cond, msg, error_type=ValueError): ...\n"
    source = model(body, header=f"{HEADER}\nfrom .utils import logging\n")
    files = {"transformers/__init__.py": "", "transformers/utils.py": helpers, "transformers/m.py": source}
    assert edited(patched(files, "transformers/m.py", "--target", "export")) == ["m.py"]
    text = (tmp_path / "transformers/m.py").read_text()
    assert "from .utils import is_torchdynamo_compiling, logging, torch_compilable_check\n" in text
    assert "if not is_torchdynamo_compiling() and x.max() > 9:" in text and text.count("def ") == 1
    assert patched({}, "transformers/m.py", "--target", "export")[:2] == (0, "")
    assert 'torch_compilable_check(x.sum() == 1, lambda: f"{x.sum()} is not 1", error_type=TypeError)' in text
    for_jax = patched(files, "transformers/m.py").out
    assert "torch_compilable_check" not in for_jax and "if not is_tracing() and x.max() > 9:" in for_jax


def test_a_full_import_is_not_spread_over_many_lines(patched):
    names = ", ".join(f"helper_{number}" for number in range(9))
    source = model("print('here')\nreturn x", header=f"{HEADER}\nfrom .utils import {names}\n")
    files = {
        "transformers/__init__.py": "",
        "transformers/utils/__init__.py": "from .import_utils import is_torchdynamo_compiling\n",
        "transformers/utils/import_utils.py": "def is_torchdynamo_compiling(): ...\n",
        "transformers/m.py": source,
    }
    added = [line for line in patched(files, "transformers/m.py").out.splitlines()[3:] if line.startswith("+")]
    assert added[:2] == [
        "+from .utils.import_utils import is_torchdynamo_compiling",
        "+        if not is_torchdynamo_compiling():",
    ]


ROPE = """
import sys, torch, transformers
rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
sizes = dict(vocab_size=9, hidden_size=16, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
if transformers.__version__ < "5":
    from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding as Rotary
    config = transformers.Phi3Config(**sizes, original_max_position_embeddings=8, rope_scaling=rope)
else:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding as Rotary
    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8, rope_parameters=rope)
rotary = Rotary(config)
if sys.argv[1] == "compiled":
    rotary = torch.compile(rotary, fullgraph=True, backend="eager")
    assert "rewriter" not in sys.modules and transformers.__file__.startswith(sys.argv[2])
print([rotary(torch.ones(1), torch.arange(4)[None] + start)[0].tolist() for start in (0, 20, 10, 30, 0)])
"""


@pytest.mark.releases
def test_rope_of_the_installed_transformers(tmp_path, patched):
    installed = Path(importlib.util.find_spec("transformers").origin).parent
    shutil.copytree(installed, tmp_path / "transformers", ignore=shutil.ignore_patterns("modeling_tf_*"))
    is_old = importlib.metadata.version("transformers").startswith("4.48")
    path = "models/phi3/modeling_phi3.py" if is_old else "modeling_rope_utils.py"
    result = patched({}, f"transformers/{path}", "--plain", "--target", "compile")
    assert edited(result) == (["modeling_phi3.py", "modular_phi3.py"] if is_old else ["modeling_rope_utils.py"])
    runs = [(["-P"], "eager"), ([], "compiled")]
    commands = [[sys.executable, *flags, "-c", ROPE, mode, str(tmp_path)] for flags, mode in runs]
    stock, compiled = (subprocess.run(command, capture_output=True, text=True) for command in commands)
    assert stock.returncode == compiled.returncode == 0, (stock.stderr + compiled.stderr)[-3000:]
    assert compiled.stdout == stock.stdout != ""
