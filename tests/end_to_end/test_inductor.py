"""Inductor asks more of a graph than the backends of the other tests do."""

import copy
import shutil

import pytest
import torch
from support import models
from support.modules import load_case

import rewriter
from rewriter import runtime as rt

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="inductor needs a C++ compiler")


def dynamic_rope():
    return models.dynamic_llama(num_hidden_layers=1), [((), call) for call in models.offset_calls()]


def experts():
    case = load_case("fixable", "moe_active_experts")
    return case.build().eval(), [(call, {}) for call in case.calls()]


def early_exit():
    case = load_case("fixable", "for_break_early_exit")
    return case.build().eval(), [(call, {}) for call in case.calls()]


@pytest.mark.parametrize("build", [dynamic_rope, experts, early_exit])
def test_a_rewritten_model_compiles_once_and_gives_the_same_numbers(build):
    original, calls = build()
    model = rewriter.rewrite(copy.deepcopy(original), target="compile")
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for args, kwargs in calls:
            torch.testing.assert_close(compiled(*args, **kwargs), original(*args, **kwargs), rtol=1e-4, atol=1e-4)


def transposed_operand(x, test):
    x = x.transpose(1, 2) + 1
    return rt.cond(test.sum() > 0, lambda x: x.softmax(-1), lambda x: x + 1, (x,))


def contiguous_operand(x, test):
    x = x.transpose(1, 2).sin().contiguous()
    return rt.cond(test.sum() > 0, lambda x, test: x.softmax(-1), lambda x, test: x + 1, (x, test))


def test_an_arm_gets_operands_in_the_layout_that_it_was_compiled_for():
    def both(x, test):
        return transposed_operand(x, test), contiguous_operand(x, test)

    torch._dynamo.reset()
    compiled, x = torch.compile(both, fullgraph=True), torch.randn(2, 4, 6, 5)
    with torch.no_grad():
        for test in (torch.ones(2), -torch.ones(2)):
            torch.testing.assert_close(compiled(x, test), both(x, test))
