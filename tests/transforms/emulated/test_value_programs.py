"""The rules for values and the proxies behind them, on many spellings of each kind."""

import re

import pytest
import torch
from support import formula_runs, value_runs
from support.value_programs import PROGRAMS, REJECTED, inputs

import rewriter

# These need control flow in the graph, which only a real tracer has.
BRANCHING = [
    *(name for name in PROGRAMS if name.startswith("loops-") and name != "loops-split_experts"),
    *(f"numbers-{name}" for name in ("any_all", "equal", "list_equality", "module_choice", "first_match")),
    "selections-emptiness",
]
TRACED = [
    ("onegraph", "slices-trimmed_attention"),
    ("onegraph", "slices-tensor_window"),
    ("onegraph", "arrays-masks"),
    ("onegraph", "numbers-module_choice"),
    ("onegraph", "loops-appends"),
    ("backward", "loops-unique_experts"),
    ("export", "numbers-max_with_key"),
    ("export", "loops-nonzero_experts"),
    ("onnx", "numbers-float64"),
]
TRACED_MESSAGES = {
    "missing_value": "not in the list",
    "list_index": "index out of range",
    "missing_key": "key is missing",
    "beyond_selection": "index out of range",
    "empty_maximum": "max of an empty tensor",
    "division": "division by zero",
    "domain": "math domain error",
    "mismatch": "sizes do not match",
    "split_sizes": "do not add up",
}
JAX_REFUSALS = {
    "returned": "Untraceable: .*depends on data",
    "changed_view": "Untraceable: .*shares memory",
    "changed_base": "RefusedError: .*changed in place",
    "written_base": "Untraceable: .*shares memory",
    "used_piece": "Untraceable: .*depends on data",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_eager_results_are_identical(name, tmp_path):
    original = value_runs.build(name, PROGRAMS[name], tmp_path)
    model = value_runs.rewritten(original, example=False)
    with torch.no_grad():
        for call in inputs():
            torch.testing.assert_close(model(*call), original(*call), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in BRANCHING])
def test_static_shapes_give_the_same_outputs_and_gradients(name, tmp_path):
    original = value_runs.build(name, PROGRAMS[name], tmp_path)
    model = value_runs.rewritten(original)

    def run(*call):
        with value_runs.pretend_to_trace():
            return model(*call)

    value_runs.assert_same(original, run)
    value_runs.assert_same_gradients(original, model, run)


@pytest.mark.parametrize("name", REJECTED)
def test_what_eager_rejects_is_rejected_in_the_graph(name, tmp_path):
    original = value_runs.build(name, REJECTED[name], tmp_path)
    model, call = value_runs.rewritten(original, example=False), inputs()[0]
    with pytest.raises((ValueError, LookupError, RuntimeError, ZeroDivisionError)) as raised:
        original(*call)
    with pytest.raises(raised.type):
        model(*call)
    with value_runs.pretend_to_trace(), pytest.raises(RuntimeError, match=TRACED_MESSAGES[name]) as raised:
        model(*call)
    assert raised.type is RuntimeError


@pytest.mark.parametrize(("tracer", "name"), TRACED)
def test_real_tracers(tracer, name, tmp_path):
    original = value_runs.build(name, PROGRAMS[name], tmp_path)
    model = value_runs.rewritten(original)
    run = value_runs.traced(tracer, model)
    value_runs.assert_same(original, run)
    if tracer == "backward":
        value_runs.assert_same_gradients(original, model, run)


@pytest.mark.parametrize(
    "name",
    [
        *BRANCHING,
        "numbers-decimal_ties",
        "numbers-whole_quotients",
        "numbers-float64",
        "numbers-exact_logarithms",
        "slices-trimmed_attention",
        "arrays-tables",
    ],
)
def test_jax(name, jax_process):
    jax_process.call("value_runs.check_under_jax", name)


@pytest.mark.parametrize("name", formula_runs.EQUAL)
def test_unbacked_sizes_under_jax(name, jax_process):
    assert jax_process.call("formula_runs.outcome", name) == "equal"


@pytest.mark.parametrize("name", formula_runs.REFUSED)
def test_what_jax_cannot_do_with_an_unbacked_size_is_refused(name, jax_process):
    assert re.match(JAX_REFUSALS[name], jax_process.call("formula_runs.outcome", name))


@pytest.mark.parametrize(
    "body",
    [
        "out = x.clone()\nrow = out[int(lengths[0]) % 3]\nrow += 1\nreturn out",
        "out = x.clone()\nout[int(lengths[0]) % 3][:2] = 0\nreturn out",
        "out = x.clone()\nhead = out[:, : int(lengths[0])]\nout += 1\nreturn head.sum(1)",
    ],
)
def test_a_view_that_is_changed_in_place_stays_a_view(body, tmp_path):
    original = value_runs.build("view", body, tmp_path)
    value_runs.assert_same(original, value_runs.traced("compile", value_runs.rewritten(original)))


def test_an_operation_without_a_padded_form_gets_the_real_size(tmp_path):
    body = (
        "rows = x[mask]\nfor _ in range(2):\n    rows = torch.cdist(rows, x[0])[:, :4] * len(rows)\nreturn rows.sum(0)"
    )
    original = value_runs.build("real", body, tmp_path)
    model = value_runs.rewritten(original)
    torch._dynamo.reset()
    value_runs.assert_same(original, torch.compile(model, backend="eager"))


def test_the_report_says_when_the_traced_form_does_more_work(tmp_path):
    model = value_runs.rewritten(value_runs.build("note", PROGRAMS["loops-unique_experts"], tmp_path))
    assert any("more work" in finding.note for finding in rewriter.report(model).findings)
