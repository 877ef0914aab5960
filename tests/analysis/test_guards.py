"""Which tracers a test such as `is_compiling()` keeps away from the code behind it."""

import pytest
from support.analysed import Analysed

from rewriter.tracers import EVERY_TRACER

COMPILERS = {"compile", "export", "onnx"}
OUTSIDE = """
from rewriter import runtime as rt

def is_eager():
    return not torch.compiler.is_compiling()

def report(x):
    print(x)
"""


@pytest.mark.parametrize(
    ("test", "excluded"),
    [
        ("not torch.compiler.is_compiling()", COMPILERS),
        ("not torch.compiler.is_dynamo_compiling()", {"compile"}),
        ("not torch.compiler.is_exporting()", {"export", "onnx"}),
        ("not torch.onnx.is_in_onnx_export()", {"onnx"}),
        ("not rt.under_jax()", {"jax"}),
        ("not rt.is_tracing()", set(EVERY_TRACER)),
        ("is_eager()", COMPILERS),
        ("is_eager() and x.shape[0] > 2", COMPILERS),
        ("not (torch.compiler.is_exporting() or rt.under_jax())", {"export", "onnx", "jax"}),
        ("is_eager() or x.shape[0] > 2", set()),
        ("x.shape[0] > 2", set()),
    ],
)
def test_a_guard_covers_its_body_and_nothing_after_it(test, excluded):
    model = Analysed(f"if {test}:\n    report(x)\nreturn x", outside=OUTSIDE)
    assert model.facts.excluded[model.node("report(x)")] == excluded
    assert model.facts.excluded[model.node("return x")] == set()


def test_an_early_return_covers_the_rest_of_the_function():
    model = Analysed("if torch.compiler.is_compiling():\n    return x\nreturn x * x.max().item()")
    assert model.facts.excluded[model.node("x.max().item()")] == COMPILERS


def test_a_guarded_tensor_test_is_listed_apart():
    model = Analysed("if is_eager() and x.any():\n    x = x + 1\nreturn x", outside=OUTSIDE)
    assert model.tensor_tests == set() and model.node("x.any()") in model.facts.guarded_tests


@pytest.mark.parametrize(("last", "excluded"), [("pass", COMPILERS), ("report(x)", set())])
def test_a_function_is_guarded_only_if_every_call_of_it_is(last, excluded):
    model = Analysed(f"if is_eager():\n    report(x)\n{last}\nreturn x", outside=OUTSIDE)
    assert model.units["report"].excluded == excluded
