"""Compares case files under `jax.jit` with their originals. It needs a process of its own."""

import copy
import sys

import numpy as np
import torch
from support.modules import load_case
from support.replay import Flat, replay, tensors_in

import rewriter


def jitted(model, call):
    import jax

    weights, function = rewriter.import_torchax().extract_jax(Flat(model, call))
    compiled = jax.jit(function)
    return lambda call: compiled(weights, tuple(tensor.numpy() for tensor in tensors_in(call)))


def check(name):
    case = load_case("fixable", name)
    torch.manual_seed(0)
    model, calls = case.build(), case.calls()
    with torch.no_grad():
        # jax keeps no state, so each call is compared with that of a fresh model.
        wanted = [replay(Flat(copy.deepcopy(model), call), [call])[0] for call in calls]
        run = jitted(rewriter.rewrite(model), calls[0])
        for call, outputs in zip(calls, wanted, strict=True):
            for got, want in zip(run(call), outputs, strict=True):
                np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-4, err_msg=name)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(name)
        print(name)
