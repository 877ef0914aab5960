"""`make demo`: patch a copy of transformers so that Mixtral exports, and export it without the rewriter."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FILE = "src/transformers/models/mixtral/modeling_mixtral.py"
EXPORT = """
import sys

sys.modules["rewriter"] = None  # Any import of it fails.
import torch
import transformers

torch.manual_seed(0)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
config = transformers.MixtralConfig(num_hidden_layers=2, use_cache=False, **sizes)
model = transformers.MixtralForCausalLM(config).eval()
first, second = torch.randint(64, (2, 2, 9))
try:
    program = torch.export.export(model, (first,))
except Exception as error:
    print(f"torch.export fails with {type(error).__name__}")
    sys.exit(1)
with torch.no_grad():
    got, wanted = program.module()(second).logits, model(second).logits
torch.testing.assert_close(got, wanted)
print(f"torch.export works, and on other tokens differs from eager mode by {(got - wanted).abs().max():.1e}")
"""


def exports(tree: Path, label: str) -> bool:
    """Export a tiny Mixtral from the transformers in `tree`, and print the outcome."""
    path = os.pathsep.join([str(tree / "src"), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", EXPORT], env=env, capture_output=True, text=True)
    print(f"{label}: {done.stdout.strip().rpartition(os.linesep)[2] or done.stderr}", flush=True)
    return done.returncode == 0


def main() -> int:
    installed = Path(importlib.util.find_spec("transformers").origin).parent
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        shutil.copytree(installed, tree / "src/transformers")
        subprocess.run(["git", "init", "-q"], cwd=tree, check=True)
        exports(tree, "Before")
        arguments = ["diff", "--plain", "--target", "export", FILE]
        print(f"\n$ rewriter {' '.join(arguments)}", flush=True)
        command = [sys.executable, "-m", "rewriter", *arguments]
        patch = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(patch, flush=True)
        subprocess.run(["git", "apply"], cwd=tree, input=patch, text=True, check=True)
        return 0 if exports(tree, "After `git apply`") else 1


if __name__ == "__main__":
    sys.exit(main())
