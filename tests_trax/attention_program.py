"""A user's program: it compiles a model with LSH attention, calls it, and then trains it."""

import itertools

import jax
import numpy as np
import trax
from trax import layers as tl
from trax.supervised import training

KEY = jax.random.PRNGKey(0)
X = jax.random.normal(KEY, (1, 16, 6))


def build():
    attention = tl.LSHSelfAttention(n_heads=2, d_qk=4, d_v=4, chunk_len=4, n_buckets=4, masked=False)
    model = tl.Serial(attention, tl.BatchNorm(axis=(0, 1)), tl.Dense(6))
    model.init(trax.shapes.signature(X), rng=KEY)
    return model


def compiled(model):
    return jax.jit(model)


def train(model):
    batches = itertools.repeat((np.asarray(X), np.asarray(-X), np.ones(X.shape, np.float32)))
    task = training.TrainTask(batches, tl.L2Loss(), trax.optimizers.SGD(0.1))
    training.Loop(model, task, random_seed=0).run(2)


if __name__ == "__main__":
    model = build()
    compiled(model)(X)
    train(model)
