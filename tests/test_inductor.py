"""Inductor asks more of a graph than the backends of the other tests do."""

import shutil

import pytest
import torch

from rewriter import runtime as rt


def transposed_operand(x, test):
    x = x.transpose(1, 2) + 1
    return rt.cond(test.sum() > 0, lambda x: x.softmax(-1), lambda x: x + 1, (x,))


def contiguous_operand(x, test):
    x = x.transpose(1, 2).sin().contiguous()
    return rt.cond(test.sum() > 0, lambda x, test: x.softmax(-1), lambda x, test: x + 1, (x, test))


@pytest.mark.skipif(shutil.which("g++") is None, reason="inductor needs a C++ compiler")
def test_an_arm_gets_operands_in_the_layout_that_it_was_compiled_for():
    def both(x, test):
        return transposed_operand(x, test), contiguous_operand(x, test)

    torch._dynamo.reset()
    compiled, x = torch.compile(both, fullgraph=True), torch.randn(2, 4, 6, 5)
    with torch.no_grad():
        for test in (torch.ones(2), -torch.ones(2)):
            torch.testing.assert_close(compiled(x, test), both(x, test))
