"""Small models of every kind of blocker, rewritten at load time without example inputs."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from support.modules import case_names, load_case
from support.replay import assert_same, assert_same_gradients

import rewriter

# For each of a case's `bad_calls`, a part of the message with which a graph rejects it.
REJECTIONS = {
    "assert_placeholder_count": [""],  # Export states the check in its own words.
    "check_raising_helper": ["the input holds NaN", "x.max() > 50"],
    "checks_in_loop": ["torch.isnan(tensor).any()", "cannot normalise weights", "weights must be non-negative"],
    "checks_lengths": ["the mask and the lengths disagree", "0 < lengths.min()"],
    "raise_on_box_range": ["is outside a grid", "a span ends before it starts"],
    "tolist_prefix_mask": ["not in the list"],
}


def rejections(name, case):
    errors = [RuntimeError(message) for message in REJECTIONS.get(name, ())]
    return {"bad_calls": getattr(case, "bad_calls", list)(), "traced_errors": errors}


@pytest.mark.parametrize("name", case_names("fixable"))
def test_fixable_case_traces_with_the_same_numbers(name):
    case = load_case("fixable", name)
    torch.manual_seed(0)
    original, calls = case.build(), case.calls()
    rewritten = rewriter.rewrite(copy.deepcopy(original), strict=True)
    assert_same(original, rewritten, calls, dynamic=getattr(case, "DYNAMIC_SHAPES", False), **rejections(name, case))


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
    assert_same(original, rewritten, case.calls(), ("eager", "export"), **rejections(name, case))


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


@pytest.mark.parametrize(
    "name", ["if_else_gate", "for_break_early_exit", "while_fixed_point", "mask_all_ones_none", "lazy_calibration"]
)
def test_branches_loops_and_state_run_under_jax(name, jax_process):
    jax_process.call("under_jax.check_case", name)
