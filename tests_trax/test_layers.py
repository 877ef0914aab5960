"""Runs in Trax's own environment, by `make test-trax`. The rewriter is called as a command, from the main one."""

import os
import runpy
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import trax

REWRITER = os.environ.get("REWRITER", "rewriter")
PROGRAM = Path(__file__).with_name("attention_program.py")


@pytest.fixture(scope="module")
def original():
    return runpy.run_path(str(PROGRAM))


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewritten") / PROGRAM.name
    subprocess.run([REWRITER, "rewrite", str(PROGRAM), "-o", str(path)], check=True)
    return runpy.run_path(str(path))


def assert_close(actual, expected):
    actual, expected = jax.tree_util.tree_leaves(actual), jax.tree_util.tree_leaves(expected)
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def tracers_in(layer):
    own = jax.tree_util.tree_leaves((layer.weights, layer.state, layer._rng))
    return [leaf for leaf in own if isinstance(leaf, jax.core.Tracer)] + sum(map(tracers_in, layer.sublayers), [])


def test_the_original_leaks_and_cannot_train(original):
    model = original["build"]()
    original["compiled"](model)(original["X"])
    assert tracers_in(model)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        original["train"](model)


def test_the_rewrite_is_equal_and_then_trains(rewritten):
    x, plain, model = rewritten["X"], rewritten["build"](), rewritten["build"]()
    fast = rewritten["compiled"](model)
    for keywords in ({}, {"rng": jax.random.PRNGKey(5)}):
        assert_close(fast(x, **keywords), plain(x, **keywords))
        assert_close(model.state, plain.state)
        assert not tracers_in(model)
    before = model.weights
    rewritten["train"](model)
    rewritten["train"](plain)
    assert not np.allclose(jax.tree_util.tree_leaves(before)[0], jax.tree_util.tree_leaves(model.weights)[0])
    assert_close((model.weights, model.state), (plain.weights, plain.state))
    key = jax.random.PRNGKey(6)
    assert_close(fast(x, rng=key), plain(x, rng=key))  # The compiled call sees the trained weights.


def test_a_key_that_is_made_lazily_does_not_leak(rewritten):
    model = trax.layers.Serial(trax.layers.Relu(), trax.layers.Tanh())
    output = rewritten["compiled"](model)(rewritten["X"])
    assert not tracers_in(model)
    assert_close(output, model(rewritten["X"]))


def test_scan_points_at_the_moves_to_the_cpu_in_trax_itself():
    path = Path(trax.__file__).parent / "optimizers" / "trainer.py"
    command = [REWRITER, "scan", str(path), "--format", "concise", "--no-cache"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert any("trainer.py:58:" in line and "jax-host-transfer" in line for line in output.splitlines())
