"""The names that release 0.1.0 gave the helpers still work, and new output does not use them."""

import collections
import re
from pathlib import Path

import pytest
import torch
from support.modules import import_file
from support.replay import assert_same

import rewriter
from rewriter import runtime
from rewriter.delivery.bundling import bundle
from rewriter.runtime.aliases import ALIASES
from rewriter.runtime.names import HOMES, is_emulated

HERE = Path(__file__).parent


def helpers_in(text):
    return collections.Counter(re.findall(r"\brt\.(\w+)", text))


@pytest.mark.parametrize("old", ALIASES)
def test_an_old_name_is_its_current_helper(old):
    current = ALIASES[old]
    assert old not in HOMES and current in HOMES
    assert getattr(runtime, old) is getattr(runtime, current)
    assert is_emulated(old) is is_emulated(current)


@pytest.mark.parametrize("old", ALIASES)
def test_a_bundle_of_an_old_name_defines_it(old):
    """`tests/delivery/test_bundling.py` shows that each such bundle has all that it needs."""
    bundled = bundle([old])
    assert {old, ALIASES[old]} <= bundled.names
    assert f"{old} = {ALIASES[old]}" in bundled.text.split("\n")


def test_a_bundle_of_the_old_names_imports(define):
    module = define(bundle(ALIASES).text)
    assert [old for old, current in ALIASES.items() if getattr(module, old) is not getattr(module, current)] == []


@pytest.mark.parametrize("target", [None, "export"])
def test_a_released_file_that_is_rewritten_again_keeps_its_helpers_and_its_numbers(define, target):
    released = (HERE / "v0_1_0/rewritten_models.py").read_text()
    text, findings = rewriter.rewrite_source(released, target=target)
    assert helpers_in(text) == helpers_in(released) and not [finding for finding in findings if finding.remains]
    stock, again = import_file(HERE / "inputs/released_models.py", "released_models"), define(text)
    calls, bad_calls = [(x,) for x in stock.calls()], [(torch.full((2, 3), 100.0),)]
    # Only `Shaped` has something left to edit. `test_released.py` traces the other classes.
    assert text.partition("class Shaped")[0] == released.partition("class Shaped")[0]
    assert_same(stock.build(), again.build(), calls, ["eager"], bad_calls=bad_calls)
    assert_same(stock.Shaped(), again.Shaped(), calls, ["eager", "export"])
