"""Compares models under `jax.jit` with their originals. Tests call these functions through `jax_process`."""

import copy
import tempfile

import numpy as np
import torch
from support import rule_examples
from support.modules import import_file, import_text, load_case
from support.replay import Flat, alone, tensors_in

import rewriter


def jitted(model, call):
    import jax

    torchax = rewriter.import_torchax()
    torchax.default_env().manual_seed(0)  # After a jitted model has drawn, torchax holds a leaked tracer as its key.
    weights, function = torchax.extract_jax(Flat(model, call))
    compiled = jax.jit(function)
    return lambda call: compiled(weights, tuple(tensor.numpy() for tensor in tensors_in(call)))


@torch.no_grad()
def assert_same(original, rewritten, calls, only_shapes=False):
    """jax keeps no state, so each call is compared with that of a fresh model."""
    wanted = alone(original, calls)
    run = jitted(rewritten, calls[0])
    for call, outputs in zip(calls, wanted, strict=True):
        for got, want in zip(run(call), outputs, strict=True):
            assert got.shape == want.shape
            if not only_shapes:
                np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-4)


def check_case(name):
    case = load_case("fixable", name)
    torch.manual_seed(0)
    model, calls = case.build(), case.calls()
    assert_same(model, rewriter.rewrite(copy.deepcopy(model)), calls)


def check_example(source, text):
    with tempfile.TemporaryDirectory() as folder:
        original, rewritten = rule_examples.models(lambda code: import_text(code, folder), source, text)
        assert_same(original, rewritten, rule_examples.calls(), only_shapes=rule_examples.is_random(original))


def call_in_file(path, name):
    """Call a function of a test module, which cannot be imported by its name."""
    getattr(import_file(path), name)()


def check_jax_export(model, ids, masks):
    import jax

    with torch.no_grad():
        wanted = [model(ids, mask)[0].numpy() for mask in masks]
    weights, function = rewriter.import_torchax().extract_jax(rewriter.rewrite(model, strict=True))
    exported = jax.export.export(jax.jit(lambda w, a: function(w, a)[0]))(weights, (ids.numpy(), masks[0].numpy()))
    for mask, want in zip(masks, wanted, strict=True):
        np.testing.assert_allclose(exported.call(weights, (ids.numpy(), mask.numpy())), want, rtol=1e-4, atol=1e-4)
