"""Write the fixtures with whichever trace-rewriter is importable. Those in `v0_1_0` come from commit 2da8070.

Usage, from an empty folder: python make_fixtures.py OUTPUT
"""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import rewriter
from rewriter.checker.call_files import save_calls
from rewriter.checker.calls import Call

HERE = Path(__file__).parent
SOURCE = "released_models.py"


def command(*words):
    done = subprocess.run([sys.executable, "-m", "rewriter", *words], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


def write_pickles(output):
    sys.path.insert(0, str(Path.cwd()))
    import released_models

    calls = released_models.calls()
    model = rewriter.rewrite(released_models.build())
    (output / "model.pickle").write_bytes(pickle.dumps(model))
    graph = torch.fx.symbolic_trace(rewriter.rewrite(released_models.Shaped(), (calls[0],), target="fx"))
    (output / "graph.pickle").write_bytes(pickle.dumps(graph))
    save_calls([Call((x,), {}) for x in calls], output / "calls.safetensors")
    gate = released_models.build()[0]
    report = rewriter.check(gate, rewriter.rewrite(released_models.build()[0]), [(x,) for x in calls])
    (output / "check.json").write_text(json.dumps(report.to_dict(), indent=1).replace(f"{Path.cwd()}/", "") + "\n")


def write_patched_package(output):
    """Two files of one package share a `trace_helpers.py`."""
    Path("patched").mkdir()
    head, gate, peak, *_ = Path(SOURCE).read_text().split("\n\n\nclass ")
    imports = head.partition("\n\n")[2]
    for name, text in {
        "__init__": "",
        "gate": f"{imports}\n\n\nclass {gate}\n",
        "peak": f"{imports}\n\n\nclass {peak}\n",
    }.items():
        Path("patched", f"{name}.py").write_text(text)
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "apply"], input=command("diff", "patched"), text=True, check=True)
    shutil.copytree("patched", output / "patched")


def write_manifest(output):
    shutil.copytree(HERE.parent / "delivery/package/toy", "toy", ignore=shutil.ignore_patterns("__pycache__"))
    auto_map = {"AutoConfig": "configuration_toy.ToyConfig", "AutoModel": "modeling_toy.ToyModel"}
    Path("toy/config.json").write_text(json.dumps({"model_type": "toy", "auto_map": auto_map}))
    import safetensors.torch
    import transformers

    config = transformers.AutoConfig.from_pretrained("toy", trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    safetensors.torch.save_file(model.state_dict(), "toy/model.safetensors", {"format": "pt"})
    command("package", "./toy", "--trust-remote-code", "-o", "package", "--targets", "none")
    shutil.copy("package/trace_rewriter_manifest.json", output)


def main(output):
    from rewriter import runtime
    from rewriter.engine.registry import all_rules

    output.mkdir(parents=True)
    shutil.copy(HERE / "inputs" / SOURCE, SOURCE)
    (output / "scan.json").write_text(command("scan", SOURCE, "--format", "json", "--no-cache"))
    command("rewrite", SOURCE, "-o", str(output / "rewritten_models.py"))
    command("rewrite", SOURCE, "--target", "fx", "-o", str(output / "rewritten_for_fx.py"))
    helpers = [name for name in dir(runtime) if name[0] != "_" and type(getattr(runtime, name)) is not type(sys)]
    (output / "runtime_names.txt").write_text("\n".join(helpers) + "\n")
    (output / "rule_names.txt").write_text("\n".join(sorted(all_rules())) + "\n")
    write_pickles(output)
    write_patched_package(output)
    write_manifest(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
