"""What kind of thing an expression is, and which conditions tensor values decide."""

import pytest
from support.analysed import Analysed

from rewriter.analysis.values import Kind, Mark

INIT = """
self.width = 4
self.dense = nn.Linear(4, 4)
self.register_buffer("table", torch.zeros(4))
"""
KINDS = {
    "None": Kind.NONE,
    "math.sqrt(2)": Kind.STATIC,
    "self.width": Kind.STATIC,
    "x.shape[0]": Kind.SHAPE,
    "x.size(1) // 2": Kind.SHAPE,
    "len(x)": Kind.SHAPE,
    "x.sum() > 0": Kind.TENSOR,
    "self.dense(x)": Kind.TENSOR,
    "self.table": Kind.TENSOR,
    "torch.where(x > 0, x, 0)": Kind.TENSOR,
    "x[:, 1:]": Kind.TENSOR,
    "x.sum().item()": Kind.HOST,
    "int(x.max()) + x.shape[0]": Kind.HOST,
    "x.tolist()": Kind.HOST,
    "len(x[x > 0])": Kind.HOST,
    "x[x > 0]": Kind.RAGGED,
    "x.nonzero()": Kind.RAGGED,
    "x.unique() * 2": Kind.RAGGED,
    "x[x > 0].sum()": Kind.TENSOR,
    "(x, 1)": Kind.CONTAINER,
    "(x, x.shape[0])[1]": Kind.SHAPE,
}


@pytest.mark.parametrize("expression", KINDS)
def test_the_kind_of_an_expression(expression):
    assert Analysed(f"return {expression}", INIT).facts.result.kind == KINDS[expression]


@pytest.mark.parametrize(
    ("test", "is_decided"),
    [
        ("x.sum() > 0", True),
        ("x.any()", True),
        ("x.max().item() > 1", True),
        ("x[x > 0].numel()", True),
        ("self.table[0] == 0", True),
        ("x.shape[0] > 2", False),
        ("x.dim() == 2", False),
        ("x.dtype == torch.float16", False),
        ("x is None", False),
        ("self.training", False),
    ],
)
def test_which_conditions_tensor_values_decide(test, is_decided):
    model = Analysed(f"if {test}:\n    x = x + 1\nreturn x", INIT)
    assert model.tensor_tests == ({test} if is_decided else set())


@pytest.mark.parametrize(("test", "is_read"), [("x.sum() > 0", True), ("x.shape[0] > 2", False)])
def test_a_number_that_a_tensor_branch_chooses_depends_on_data(test, is_read):
    result = Analysed(f"count = 1\nif {test}:\n    count = 2\nreturn count").facts.result
    assert result.may_be(Kind.HOST) is is_read


def test_a_value_that_may_be_none_remembers_the_branch_that_decides():
    model = Analysed("mask = None\nif x.any():\n    mask = x\nreturn mask")
    assert model.facts.result.kind == Kind.NONE | Kind.TENSOR
    assert model.facts.result.optional == {("<model>", model.node("x.any()").lineno)}


def test_a_name_that_one_arm_binds_may_be_unbound():
    assert Analysed("if x.any():\n    y = x\nreturn y").value("y").kind == Kind.TENSOR | Kind.UNBOUND


def test_a_loop_carries_a_kind_to_its_next_iteration():
    model = Analysed("a = b = 0\nfor _ in range(3):\n    a = b\n    b = x.sum()\nreturn a")
    assert model.facts.result.kind == Kind.STATIC | Kind.TENSOR


def test_every_constant_that_a_name_can_hold_is_known():
    model = Analysed("mode = 'sum'\nif x.dim() == 2:\n    mode = 'max'\nreturn mode")
    assert model.facts.result.constants == {"sum", "max"}


def test_code_after_a_return_is_not_analysed():
    model = Analysed("return x.sum()\nreturn x.max().item()")
    assert model.facts.result.kind == Kind.TENSOR
    assert model.node("x.max().item()") not in model.facts.values


def test_a_comparison_is_a_mask_and_arithmetic_is_not():
    model = Analysed("return (x > 0, x + 1)")
    assert Mark.MASK in model.value("x > 0").marks and Mark.MASK not in model.value("x + 1").marks


def test_only_what_the_input_flows_into_is_fed():
    model = Analysed("return (x * 2, torch.arange(4))")
    assert model.value("x * 2").fed and not model.value("torch.arange(4)").fed


def test_a_library_function_is_named_through_its_import():
    model = Analysed("return activation(F.gelu(x))", outside="from torch import tanh as activation")
    assert model.facts.external(model.node("F.gelu")) == "torch.nn.functional.gelu"
    assert model.facts.external(model.node("activation")) == "torch.tanh"
