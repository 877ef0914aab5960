"""What is known of the first items of a tuple outlives `+=`."""

from support.commands import model

import rewriter

HELPER = """import torch
from torch import nn


def stage(x, detailed):
    outputs = (x + 1, x.shape[0])
    if detailed:
        outputs += (x.sum(),)
    return outputs
"""


def blockers(index):
    body = f"outputs = stage(x, detailed)\nif outputs[{index}] > 2:\n    x = x * 2\nreturn x"
    source = model(body, header=HELPER, signature="x: torch.Tensor, detailed=False")
    return [finding.rule for finding in rewriter.rewrite_source(source).findings]


def test_a_size_in_the_head_is_no_tensor():
    assert blockers(1) == []


def test_an_item_past_the_head_may_be_one():
    assert blockers(2) == blockers(-1) == ["tensor-branch"]
