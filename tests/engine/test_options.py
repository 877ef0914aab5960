"""Options choose the tracers, the rules and the functions."""

import pytest

from rewriter import rewrite_source
from rewriter.engine.options import Options
from rewriter.engine.rule import Example
from rewriter.errors import UsageError

SOURCE = Example(
    "assert x.max() < 9\nreturn flip(x)", outside="def flip(x):\n    if x.sum() > 0:\n        x = -x\n    return x"
).source()


@pytest.mark.parametrize(
    ("options", "tracers"),
    [
        ({}, {"compile", "export", "onnx", "jax"}),
        ({"plain": True}, {"compile", "export", "onnx"}),
        ({"target": "fx"}, {"fx"}),
    ],
)
def test_the_tracers_that_a_rewrite_serves(options, tracers):
    assert Options.checked(**options).tracers == tracers


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({}, {"tensor-branch", "value-check"}),
        ({"only": "value-check"}, {"value-check"}),
        ({"only": "value_check, tensor-branch"}, {"tensor-branch", "value-check"}),
        ({"only": []}, set()),
        ({"skip": ["value-check"]}, {"tensor-branch"}),
        ({"skip": "flip"}, {"value-check"}),
        ({"skip": "Model.forward"}, {"tensor-branch"}),
        ({"skip": "Model"}, {"tensor-branch"}),
        ({"skip": "fli"}, {"tensor-branch", "value-check"}),
    ],
)
def test_only_and_skip_name_rules_functions_and_classes(options, rules):
    assert {f.rule for f in rewrite_source(SOURCE, **options).findings if f.status == "fixed"} == rules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"only": "tensor-brunch"}, "did you mean 'tensor-branch'"),
        ({"skip": "no-such-rule"}, "unknown rule 'no-such-rule'"),
        ({"skip": [len]}, "as strings"),
        ({"state": "drop"}, "not 'drop'"),
        ({"state": "fresh", "target": "fx"}, "does not serve the target fx"),
    ],
)
def test_a_wrong_option_is_a_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        rewrite_source(SOURCE, **options)
