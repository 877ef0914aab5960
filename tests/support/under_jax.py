"""Runs case files under `jax.jit`, and prints a verdict for each. It needs a process of its own."""

import copy
import json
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


def verdict(name):
    case = load_case("fixable", name)
    torch.manual_seed(0)
    model, calls = case.build(), case.calls()
    if any(t.dtype == torch.bfloat16 for t in tensors_in(calls[0])):
        return "NumPy has no bfloat16"
    with torch.no_grad():
        generator = torch.manual_seed(2).get_state()
        wanted = [replay(Flat(copy.deepcopy(model), call), [call])[0] for call in calls]
        if not torch.equal(generator, torch.get_rng_state()) or name.startswith("trap_rng"):
            return "jax draws other numbers"
        run = jitted(rewriter.rewrite(model), calls[0])
        for call, outputs in zip(calls, wanted, strict=True):
            for got, want in zip(run(call), outputs, strict=True):
                np.testing.assert_allclose(got, want.numpy(), rtol=2e-3, atol=2e-3)
    return "ok"


if __name__ == "__main__":
    verdicts = {}
    for name in sys.argv[1:]:
        try:
            verdicts[name] = verdict(name)
        except Exception as error:
            verdicts[name] = f"failed: {type(error).__name__}: {error}"
    print(json.dumps(verdicts))
