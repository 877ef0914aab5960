import linecache

import pytest
import torch
from torch import nn

import rewriter
from rewriter.checker.coverage import Coverage
from rewriter.findings import Finding


def branches(a, b):
    if a and any(item for item in [b]):  # joined
        a = 0
    value = 1 if a else 2  # ternary
    while b > 1:  # loop
        b -= 1
    assert b >= 0, "negative"  # assertion
    if value == 1:  # last
        print(end="")  # statement


def missing(mark, *calls):
    line = next(n for n, text in enumerate(linecache.getlines(__file__), 1) if text.endswith(f"  # {mark}\n"))
    coverage = Coverage([Finding("rule", __file__, line, 4, "branches", "fixed", "", blocks=("export",))])
    for call in calls:
        with coverage.watching() as hits:
            try:
                branches(*call)
            except AssertionError:
                pass
        coverage.count(hits)
    return coverage.sites()[0].missing


@pytest.mark.parametrize(
    ("mark", "true", "false"),
    [
        ("joined", (1, 1), (1, 0)),
        ("ternary", (1, 0), (0, 0)),
        ("assertion", (0, 0), (0, -1)),
        ("last", (1, 0), (0, 0)),
    ],
)
def test_each_arm_is_told_apart(mark, true, false):
    assert missing(mark) == ("line", "true side", "false side")
    assert missing(mark, true) == ("false side",)
    assert missing(mark, false) == ("true side",)
    assert missing(mark, true, false) == ()


def test_loops_and_plain_statements():
    assert (missing("loop", (0, 0)), missing("loop", (0, 3))) == (("true side",), ())
    assert (missing("statement", (0, 0)), missing("statement", (1, 0))) == (("line",), ())


class TwoKeys(nn.Module):
    def forward(self, x, y):
        if (x.max() < 0) & (y.min() > 2):
            x = x + 1
        if x.sum() == 12345.5:
            x = x - 1
        return x * y


@pytest.fixture(scope="module")
def pair():
    return TwoKeys(), rewriter.rewrite(TwoKeys())


CALLS = [(torch.ones(3), torch.ones(3))]


def test_the_search_reaches_what_it_can_and_the_rest_is_unverified(pair):
    report = rewriter.check(*pair, CALLS, targets=())
    assert report.ok and [site.missing for site in report.sites] == [(), ("true side",)]
    assert str(report).endswith("OK, with 1 of 2 edits unverified")


def test_without_the_search_both_stay_unverified(pair):
    assert len(rewriter.check(*pair, CALLS, targets=(), explore=False).unverified) == 2
