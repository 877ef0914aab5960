"""Values are followed into the functions that a model calls, and back."""

import ast

import pytest
from support.analysed import Analysed

from rewriter.analysis.values import Kind

OUTSIDE = """
import functools
from torch.utils.checkpoint import checkpoint

def peak(tensor):
    return tensor.max().item()

def rows(tensor):
    return tensor.shape[0]

def is_large(value):
    return 1 if value > 2 else 0

def apply(function, *args, **kwargs):
    return function(*args, **kwargs)

def halve(tensor, depth):
    return tensor if depth == 0 else halve(tensor / 2, depth - 1)

def as_number(function):
    @functools.wraps(function)
    def wrapper(tensor):
        return function(tensor).item()
    return wrapper

@as_number
def total(tensor):
    return tensor.sum()

TABLE = {"peak": peak, "rows": rows}

class Base(nn.Module):
    def measure(self, x):
        return peak(x)

class Head(Base):
    def forward(self, x):
        return super().measure(x)
"""
INIT = "self.head, self.heads = Head(), nn.ModuleList([Head(), Head()])"


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("peak(x)", Kind.HOST),
        ("rows(tensor=x)", Kind.SHAPE),
        ("apply(peak, x)", Kind.HOST),
        ("TABLE['peak'](x) + 1", Kind.HOST),
        ("(lambda tensor: rows(tensor))(x)", Kind.SHAPE),
        ("checkpoint(peak, x)", Kind.HOST),
        ("halve(x, 3)", Kind.TENSOR),
        ("self.head(x)", Kind.HOST),
        ("self.heads[1](x)", Kind.HOST),
    ],
)
def test_a_call_has_the_kind_that_its_callee_returns(call, kind):
    assert Analysed(f"return {call}", INIT, OUTSIDE).facts.result.kind == kind


@pytest.mark.parametrize(
    ("calls", "tests"),
    [("is_large(rows(x))", 0), ("is_large(x.sum())", 1), ("is_large(rows(x)) + is_large(x.sum())", 1)],
)
def test_a_condition_depends_on_data_if_any_caller_passes_a_tensor(calls, tests):
    assert len(Analysed(f"return {calls}", outside=OUTSIDE).units["is_large"].facts.tests) == tests


def test_a_decorated_function_is_analysed_with_its_wrapper():
    units = Analysed("return total(x)", outside=OUTSIDE).units
    assert units["total"].result.kind == Kind.TENSOR
    values = {ast.unparse(node): value for node, value in units["as_number"].facts.values.items()}
    assert values["function(tensor).item()"].kind == Kind.HOST


def test_only_functions_that_a_model_reaches_are_analysed():
    model = Analysed("return self.head(x)", INIT, OUTSIDE)
    assert {"Head.forward", "Base.measure", "peak"} <= set(model.units) and "rows" not in model.units
    assert list(model.units["peak"].callers) == [model.units["Base.measure"]]


def test_what_an_unknown_function_returns_is_not_taken_for_static():
    model = Analysed("return mystery(x)", outside="from no_such_package import mystery")
    assert model.facts.result.may_be(Kind.UNKNOWN | Kind.INPUT | Kind.TENSOR)
