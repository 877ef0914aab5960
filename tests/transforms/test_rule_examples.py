"""What every rule's examples must show.

An example is traced by torch.compile and export, or by the other tracer that its rule is about.
`make test-examples` also gives ONNX and jax every example that is rewritten for them.
"""

import os
import re
from pathlib import Path

import pytest
from support.replay import alone, assert_same, assert_same_gradients, replay, tensors_in, traced
from support.rule_examples import calls, is_random, models

from rewriter import transforms
from rewriter.delivery.files import one_pass
from rewriter.engine.registry import all_rules
from rewriter.manual import manual, options_for
from rewriter.runtime.aliases import ALIASES
from rewriter.sources.module import SourceModule

RULES = all_rules().values()
# Its rule does not serve ONNX. docs/limits.md lists the exporter's fault.
BRANCHES_IN_LOOP_AND_BRANCH = all_rules()["boundless-loop"].fixes[1]


def examples(kind):
    found = [(rule, index, example) for rule in RULES for index, example in enumerate(getattr(rule, kind))]
    return [pytest.param(rule, example, id=f"{rule.name}-{index}") for rule, index, example in found]


def rewritten(rule, example, text=None):
    module = SourceModule(text or example.source(), "<example>")
    return one_pass(module, options_for(rule, example), look_elsewhere=False)


def is_general(rule):
    return not rule.blocks or bool({"compile", "export"} & set(rule.blocks))


def fixes_for(tracer):
    def is_wanted(rule, example):
        if rule.dialect != "torch" or tracer not in options_for(rule, example).tracers:
            return False
        return bool(os.environ.get("ALL_EXAMPLES")) if is_general(rule) else tracer in rule.blocks

    return [fix for fix in examples("fixes") if is_wanted(*fix.values)]


@pytest.mark.parametrize(("rule", "example"), examples("fixes"))
def test_a_fix_converges_runs_equal_and_traces(rule, example, define):
    text, findings = rewritten(rule, example)
    assert (rule.name, "fixed") in [(finding.rule, finding.status) for finding in findings]
    assert text != example.source()
    assert rewritten(rule, example, text).text == text
    assert not set(re.findall(r"\brt\.(\w+)", text)) & set(ALIASES), "new output calls a helper by its old name"
    if rule.dialect != "torch":
        return  # The tests for JAX sources run those.
    assert not [finding for finding in findings if finding.status != "fixed" and finding.blocks]
    pair = models(define, example.source(), text)
    served = [tracer for tracer in ("compile", "export") if tracer in options_for(rule, example).tracers]
    assert_same(*pair, calls(), ("eager", *served) if is_general(rule) else ("eager",), fresh=example.state == "fresh")
    assert_same_gradients(*pair, calls())


@pytest.mark.parametrize(("rule", "example"), fixes_for("fx"))
def test_a_fix_traces_under_fx(rule, example, define):
    assert_same(*models(define, example.source(), rewritten(rule, example).text), calls(), ["fx"])


@pytest.mark.parametrize(("rule", "example"), fixes_for("onnx"))
def test_a_fix_runs_under_onnx(rule, example, define):
    """An ONNX model keeps no state."""
    original, model = models(define, example.source(), rewritten(rule, example).text)
    if example is BRANCHES_IN_LOOP_AND_BRANCH:
        from onnx_ir.passes import PassError

        with pytest.raises(PassError, match="InlinePass"):
            traced("onnx", model, calls()[0])
    elif is_random(original):
        got, wanted = replay(traced("onnx", model, calls()[0]), calls()), alone(original, calls())
        assert [output.shape for output in tensors_in(got)] == [output.shape for output in tensors_in(wanted)]
    else:
        assert_same(original, model, calls(), ["onnx"], fresh=True)


@pytest.mark.parametrize(("rule", "example"), fixes_for("jax"))
def test_a_fix_runs_under_jax(rule, example, jax_process):
    jax_process.call("under_jax.check_example", example.source(), rewritten(rule, example).text)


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
    assert rule.name in transforms.ORDER, (
        f"add {rule.name} to ORDER in transforms/__init__.py, under {rule.stage.name}"
    )


def test_each_rule_has_its_place_in_the_order():
    assert list(transforms.ORDER) == [rule.name for rule in RULES]


def test_the_page_of_rules_is_current():
    assert Path(__file__).parents[2].joinpath("docs/rules.md").read_text() == manual(), "run `make docs`"
