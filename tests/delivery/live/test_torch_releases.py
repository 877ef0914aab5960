"""On other releases of torch than the tested ones, a rewrite says what it cannot vouch for."""

import pickle
import warnings

import pytest
import torch

import rewriter
from rewriter.engine.rule import Example

RECURRENT = Example("return self.memory(x)[0]", "self.memory = nn.GRU(4, 2)")
BRANCH = Example("if x.sum() > 0:\n    x = self.dense(x)\nreturn x", "self.dense = nn.Linear(4, 4)")


def test_an_edit_that_needs_a_newer_torch_is_refused(define, monkeypatch):
    model = define(RECURRENT.source()).Model()
    monkeypatch.setattr(torch, "__version__", "2.8.0")
    with pytest.raises(rewriter.RefusedError, match="needs torch 2.12 or later"):
        rewriter.rewrite(model, strict=True)


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"target": "export"}, 0)])
def test_only_helpers_draw_a_warning_on_an_untested_torch(define, monkeypatch, options, count):
    model = define(BRANCH.source()).Model()
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rewriter.rewrite(model, **options)
    assert sum("private parts of torch" in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize(("saved_on", "loaded_on"), [("2.8.0", "2.13.0"), ("2.13.0", "2.8.0")])
def test_an_unpickled_model_is_rewritten_for_training_by_the_torch_that_runs_it(
    define, monkeypatch, saved_on, loaded_on
):
    example = Example("return self.memory(x)[0] if self.training else x", RECURRENT.init)
    monkeypatch.setattr(torch, "__version__", saved_on)
    pickled = pickle.dumps(rewriter.rewrite(define(example.source()).Model().eval(), strict=True))
    monkeypatch.setattr(torch, "__version__", loaded_on)
    model = pickle.loads(pickled)
    assert not rewriter.report(model).findings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.train()
    is_too_old = loaded_on == "2.8.0"
    findings = [(finding.rule, finding.status) for finding in rewriter.report(model).findings]
    assert findings == [("recurrent-layer", "refused" if is_too_old else "fixed")]
    assert any("needs torch 2.12 or later" in str(warning.message) for warning in caught) is is_too_old
