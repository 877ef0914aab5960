"""What every rule's examples must show."""

from pathlib import Path

import pytest
import torch
from support.replay import assert_same, assert_same_gradients

from rewriter import transforms
from rewriter.delivery.files import one_pass
from rewriter.engine.registry import all_rules
from rewriter.manual import manual, options_for
from rewriter.sources.module import SourceModule

RULES = all_rules().values()


def examples(kind):
    found = [(rule, index, example) for rule in RULES for index, example in enumerate(getattr(rule, kind))]
    return [pytest.param(rule, example, id=f"{rule.name}-{index}") for rule, index, example in found]


def rewritten(rule, example, text=None):
    module = SourceModule(text or example.source(), "<example>")
    return one_pass(module, options_for(rule, example), look_elsewhere=False)


def calls():
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    return [(x,), (-x * 3,), (x.abs() * 0.1,), (x * 2 + 1,)]


@pytest.mark.parametrize(("rule", "example"), examples("fixes"))
def test_a_fix_converges_runs_equal_and_traces(rule, example, define):
    text, findings = rewritten(rule, example)
    assert (rule.name, "fixed") in [(finding.rule, finding.status) for finding in findings]
    assert text != example.source()
    assert rewritten(rule, example, text).text == text
    if rule.dialect != "torch":
        return  # The tests for JAX sources run those.
    assert not [finding for finding in findings if finding.status != "fixed" and finding.blocks]
    models = []
    for source in (example.source(), text):
        torch.manual_seed(0)
        models.append(define(source).Model().eval())
    is_general = not rule.blocks or {"compile", "export"} & set(rule.blocks)
    served = [tracer for tracer in ("compile", "export") if tracer in options_for(rule, example).tracers]
    assert_same(*models, calls(), ("eager", *served) if is_general else ("eager",), fresh=example.state == "fresh")
    assert_same_gradients(*models, calls())


@pytest.mark.parametrize(("rule", "example"), examples("leaves"))
def test_what_a_rule_must_leave_alone(rule, example):
    assert rule.name not in [finding.rule for finding in rewritten(rule, example).findings]


@pytest.mark.parametrize(("rule", "example"), examples("refuses"))
def test_a_refusal_says_why_and_what_to_do(rule, example):
    refusals = [f for f in rewritten(rule, example).findings if (f.rule, f.status) == (rule.name, "refused")]
    assert refusals and all(refusal.reason and refusal.advice for refusal in refusals)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_explains_itself_by_examples(rule):
    assert rule.summary.endswith(".")
    assert (rule.fixes or rule.refuses) and rule.leaves


def test_each_rule_has_its_place_in_the_order():
    assert list(transforms.ORDER) == [rule.name for rule in RULES]


def test_the_page_of_rules_is_current():
    assert Path(__file__).parents[2].joinpath("docs/rules.md").read_text() == manual(), "run `make docs`"
