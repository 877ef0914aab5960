"""The models and the inputs on which the rules' examples run."""

import copy

import torch
from support.replay import tensors_in


def models(define, *sources):
    """Return the model of each source, all with the same weights."""
    built = []
    for source in sources:
        torch.manual_seed(0)
        built.append(define(source).Model().eval())
    return built


def calls():
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    return [(x,), (-x * 3,), (x.abs() * 0.1,), (x * 2 + 1,)]


def is_random(model):
    """Return whether the outputs depend on torch's seed. ONNX and jax have generators of their own."""
    runs = []
    for seed in range(3):
        torch.manual_seed(seed)
        runs.append(tensors_in([copy.deepcopy(model)(*call) for call in calls()]))
    return not all(
        torch.equal(a.nan_to_num(), b.nan_to_num()) for run in runs for a, b in zip(run, runs[0], strict=True)
    )
