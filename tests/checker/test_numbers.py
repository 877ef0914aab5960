import pytest
import torch

from rewriter.checker.numbers import FULL, compare, leaves_of

NAN, INF = float("nan"), float("inf")


def fault(expected, got):
    return compare(leaves_of(expected), leaves_of(got), FULL).fault


@pytest.mark.parametrize(
    ("expected", "got"),
    [
        ([1.0, 2.0], [1.0, NAN]),
        ([1.0, NAN], [1.0, 2.0]),
        ([1.0, INF], [1.0, -INF]),
        ([1.0, INF], [1.0, 3e38]),
        ([1.0, 2.0], [1.0001, 2.0]),
        ([1e-9, 2e-9], [1e-9, 3e-9]),
        ([1.0, -1e9], [1.01, -1e9]),
        ([1, 2], [1, 3]),
        ([1, 2], [1.0, 2.0]),
        ([1.0, 1.0], [1.0]),
        ([1j, 2j], [1j, -2j]),
    ],
)
def test_tensors_that_differ(expected, got):
    assert fault(torch.tensor(expected), torch.tensor(got))


@pytest.mark.parametrize("values", [[1.0, NAN, INF, -INF], [], [0.0, 100.0], [1e6, 2e6]])
def test_tensors_that_differ_by_rounding(values):
    assert not fault(torch.tensor(values), torch.tensor(values) * (1 + 2e-7))


def test_structure_counts():
    x = torch.ones(2)
    assert fault({"a": x}, {"b": x}) == "output.a is missing"
    assert fault((x,), (x, None)) == "output[1] is not there in the original"
    assert fault((x, None), (x, x)) == "output[1] is a tensor, not None"
    assert fault((x, 3), (x, 4)) == "output[1] is 4, not 3"
