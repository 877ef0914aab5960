"""Every case gives the original's numbers at load time, as a file, as a patch and in a package.

All run in eager mode, and a seeded sample is exported too. `make test-deliveries` exports them all.
"""

import contextlib
import copy
import importlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch
import transformers
from support.modules import CASES, case_names, import_file, load_case
from support.replay import assert_same
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import rewriter
from rewriter.cli import main

NAMES = case_names("fixable")
EXPORTED = NAMES if os.environ.get("ALL_CASES") else random.Random(0).sample(NAMES, 5)
# The text of these shows no blocker: nothing says that a parameter is a tensor, or that a length is dynamic.
NEED_ALL_EDITS = (
    "elif_timestep_stages",
    "int_cache_offset",
    "logger_pad_warning",
    "mask_none_attention",
    "noise_both_sides",
    "table_lazy_alibi",
)
MODELING = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

{imports}


class CasesConfig(PretrainedConfig):
    model_type = "cases"
    vocab_size = 8


class CasesModel(PreTrainedModel):
    config_class = CasesConfig

    def __init__(self, config):
        super().__init__(config)
        with torch.device("cpu"):
{members}
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids, tensor=None):
        if tensor is not None:  # These calls show the analysis which arguments are tensors.
{calls}
        return input_ids * 1.0
"""


def seeded(build):
    torch.manual_seed(0)
    return build()


def arguments_of(name):
    call = load_case("fixable", name).calls()[0]
    items = call.items() if isinstance(call, dict) else [("", value) for value in call]
    texts = [(key, "tensor" if isinstance(value, torch.Tensor) else repr(value)) for key, value in items]
    return ", ".join(f"{key}={text}" if key else text for key, text in texts)


def copy_of_cases(folder):
    return shutil.copytree(CASES / "fixable", folder, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = copy_of_cases(tmp_path_factory.mktemp("files") / "cases")
    for path in folder.glob("*.py"):
        path.write_text(rewriter.rewrite_source(path.read_text(), target="export").text)
    return lambda name: seeded(import_file(folder / f"{name}.py", f"file_{name}").build)


@pytest.fixture(scope="module")
def patch(tmp_path_factory):
    root = tmp_path_factory.mktemp("patch")
    (copy_of_cases(root / "patched_cases") / "__init__.py").touch()
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    for flags, names in (([], sorted({*NAMES} - {*NEED_ALL_EDITS})), (["--all"], NEED_ALL_EDITS)):
        paths = [str(root / "patched_cases" / f"{name}.py") for name in names]
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
            main(["diff", "--target", "export", *flags, *paths])
            output.flush()
        subprocess.run(["git", "apply"], cwd=root, input=output.buffer.getvalue(), check=True)
    with pytest.MonkeyPatch.context() as context:
        context.syspath_prepend(root)
        yield lambda name: seeded(importlib.import_module(f"patched_cases.{name}").build)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    source = copy_of_cases(root / "cases")
    imports = "\n".join(f"from .{name} import build as build_{name}" for name in NAMES)
    members = "\n".join(f"{' ' * 12}torch.manual_seed(0)\n{' ' * 12}self.{name} = build_{name}()" for name in NAMES)
    calls = "\n".join(f"{' ' * 12}self.{name}({arguments_of(name)})" for name in NAMES)
    (source / "modeling_cases.py").write_text(MODELING.format(imports=imports, members=members, calls=calls))
    auto_map = {"AutoConfig": "modeling_cases.CasesConfig", "AutoModel": "modeling_cases.CasesModel"}
    (source / "config.json").write_text(json.dumps({"model_type": "cases", "auto_map": auto_map}))

    def built(folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return transformers.AutoModel.from_config(config, trust_remote_code=True)

    with pytest.MonkeyPatch.context() as context:
        context.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(root / "modules"))
        context.syspath_prepend(root / "modules")
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            context.delitem(sys.modules, name)
        # The checker's own process would need inputs for all the cases at once.
        context.setattr("rewriter.delivery.package.build.check_package", lambda *args: [])
        weights = {key: value.clone() for key, value in built(source).state_dict().items()}
        safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})
        assert main(["package", str(source), "--trust-remote-code", "--target=export", f"-o{root / 'packaged'}"]) < 2
        yield built(root / "packaged").get_submodule


def test_every_delivery_gives_the_same_numbers(files, patch, package, subtests):
    warnings.simplefilter("ignore")
    for name in NAMES:
        case = load_case("fixable", name)
        original, calls = seeded(case.build), case.calls()
        live = rewriter.rewrite(copy.deepcopy(original), target="export")
        tracers = ("eager", "export") if name in EXPORTED else ("eager",)
        models = {"load time": live, "file": files(name), "patch": patch(name), "package": package(name)}
        for delivery, model in models.items():
            with subtests.test(case=name, delivery=delivery):
                if (name, delivery) == ("layerdrop_training", "package"):  # A package serves evaluation.
                    with pytest.raises(GuardOnDataDependentSymNode):
                        torch.export.export(model, calls[0])
                    assert_same(original, model, calls, ("eager",))
                    assert_same(copy.deepcopy(original).eval(), model.eval(), calls, tracers)
                else:
                    assert_same(original, model, calls, tracers, dynamic=getattr(case, "DYNAMIC_SHAPES", False))
