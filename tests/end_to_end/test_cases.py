"""Small models of every kind of blocker, rewritten at load time without example inputs."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from support.commands import run_module
from support.modules import case_names, load_case
from support.replay import assert_same, assert_same_gradients

import rewriter


@pytest.mark.parametrize("name", case_names("fixable"))
def test_fixable_case_traces_with_the_same_numbers(name):
    case = load_case("fixable", name)
    torch.manual_seed(0)
    original, calls = case.build(), case.calls()
    rewritten = rewriter.rewrite(copy.deepcopy(original), strict=True)
    bad_calls, dynamic = getattr(case, "bad_calls", list)(), getattr(case, "DYNAMIC_SHAPES", False)
    assert_same(original, rewritten, calls, bad_calls=bad_calls, dynamic=dynamic)


@pytest.mark.parametrize(
    "name",
    [
        "buffer_registered_on_first_call",
        "check_raising_helper",
        "last_position",
        "warn_once_and_clip",
    ],
)
def test_a_file_that_is_rewritten_for_export_alone_exports(name, define):
    case = load_case("fixable", name)
    text = rewriter.rewrite_source(Path(case.__file__).read_text(), target="export").text
    original, rewritten = case.build(), define(text).build()
    rewritten.load_state_dict(original.state_dict())
    assert_same(original, rewritten, case.calls(), ("eager", "export"), bad_calls=getattr(case, "bad_calls", list)())


@pytest.mark.parametrize(
    "name", ["trap_untaken_nan", "trap_rng_in_branch", "trap_one_sided_variable", "for_break_early_exit"]
)
def test_compiled_gradients_are_those_of_the_path_taken(name):
    case = load_case("fixable", name)
    original = case.build()
    assert_same_gradients(original, rewriter.rewrite(copy.deepcopy(original)), case.calls()[:2], compiled=True)


@pytest.mark.parametrize("name", case_names("unfixable"))
def test_unfixable_case_is_refused_and_runs_as_before(name):
    case = load_case("unfixable", name)
    torch.manual_seed(0)
    original = case.build()
    torch.manual_seed(0)
    model = case.build()
    with pytest.raises(rewriter.RefusedError, match=rf"{name}\.py:\d+"):
        rewriter.rewrite(model, strict=True)
    assert type(model) is type(original)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rewriter.rewrite(model)
    assert [warning.category for warning in caught] == [rewriter.RewriteWarning]
    refusals = rewriter.report(model).refusals
    assert refusals and all(r.path == case.__file__ and r.line and r.reason and r.advice for r in refusals)
    for call in case.calls():
        torch.testing.assert_close(model(*call), original(*call), rtol=0, atol=0)


def test_branches_loops_and_state_run_under_jax():
    names = ["if_else_gate", "for_break_early_exit", "while_fixed_point", "mask_all_ones_none", "lazy_calibration"]
    assert run_module("under_jax", *names).split() == names
