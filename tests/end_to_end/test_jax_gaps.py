"""Each gap stops the original under jax, and not the rewritten model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from rewriter.transforms.torchax.gaps import OPERATIONS

HERE = Path(__file__).parent


def assert_only_the_rewrite_runs(*names):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    command = [sys.executable, str(HERE / "jax_gap_runs.py"), *names]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    verdicts = json.loads(done.stdout.splitlines()[-1])
    assert {name: after for name, (_, after) in verdicts.items()} == dict.fromkeys(names, "ok")
    assert [name for name, (before, _) in verdicts.items() if before == "ok"] == []


def test_operations_and_constants():
    others = ["keywords", "indexed slice", "constants", "written constant", "parametrization"]
    others += ["copied slice", "written slice", "written view", "views of all kinds", "held views"]
    others += ["stored views", "draws in a loop", "doubles"]
    assert_only_the_rewrite_runs(*OPERATIONS, *others)


@pytest.mark.releases
def test_the_model_that_this_release_stops_at():
    """Grouped expert products on 5.x, and a sliding window inside vmap on late 4.x."""
    if transformers.__version__.startswith("4.48."):
        pytest.skip("this release has neither")
    assert_only_the_rewrite_runs("mistral" if transformers.__version__.startswith("4.") else "mixtral")
