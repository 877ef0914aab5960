"""Run as a script, so that jax starts no threads in the process of the other tests. Prints each report as JSON."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import rewriter

X = jnp.array([[1.0, -2.0, 3.0], [0.5, 2.0, -1.0]])
LEAKED = []


def normalise(x):
    size = jnp.abs(x).sum()
    return x / size if size > 0 else x


def guarded_where(x):
    size = jnp.abs(x).sum()
    return jnp.where(size > 0, x / jnp.where(size > 0, size, 1), x)


def bare_where(x):
    size = jnp.abs(x).sum()
    return jnp.where(size > 0, x / size, x)


def leaks(x):
    LEAKED.append(x + 1)
    return guarded_where(x)


def halve(x):
    while jnp.abs(x).max() > 1:
        x = x / 2
    return x


def halve_in_lax(x):
    return jax.lax.while_loop(lambda x: jnp.abs(x).max() > 1, lambda x: x / 2, x)


class Net(nn.Module):
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not train, momentum=self.momentum)(x))


MODES = [(X, True), (X, False)]
CASES = {
    "guarded where": (normalise, guarded_where, [(X,)]),
    "not rewritten": (normalise, normalise, [(X,)]),
    "bare where": (normalise, bare_where, [{"x": X}]),
    "leak": (normalise, leaks, [(X,)]),
    "other dtype": (normalise, lambda x: guarded_where(x).astype(jnp.float16), [(X,)]),
    "loop": (halve, halve_in_lax, [(X,)]),
    "static flag": (Net(), nn.remat(Net, static_argnums=(2,))(), MODES),
    "wrong static flag": (Net(), nn.remat(Net, static_argnums=(1,))(), MODES),
    "other statistics": (Net(), Net(momentum=0.8), MODES),
    "nnx": (nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)), [(X,)]),
}

if __name__ == "__main__":
    print(json.dumps({name: rewriter.check(*case, explore="where" in name).to_dict() for name, case in CASES.items()}))
